"""Pickles what is tied to a GPU and is no tensor: devices and generators."""

from __future__ import annotations

import zlib
from typing import Any

import torch

from gpud._adapters.protocols import Pickler, gpus_of_receiver
from gpud._adapters.torch import marks
from gpud._adapters.torch.settings import state_bytes, state_tensor
from gpud._adapters.torch.tensors import own_device

_Generator: Any = torch._C.Generator


class MarkedGenerator(_Generator):  # type: ignore[misc]
    """What `torch.Generator("cuda")` makes once GPUs are hidden. It draws on the host."""

    gpu = "cuda:0"


def reduce(obj: Any, pickler: Pickler) -> Any:
    if isinstance(obj, torch.device):
        is_hidden = obj.type == "cuda" and marks.takes_over_cuda and pickler.keep_devices
        gpu = str(obj) if is_hidden else marks.stands_for(obj)
        return (_device, (gpu,)) if gpu else NotImplemented
    if isinstance(obj, MarkedGenerator):
        return _generator, (obj.gpu, obj.initial_seed(), state_bytes(obj.get_state()))
    if obj.device.type != "cpu" and not pickler.keep_devices:
        raise TypeError("a generator on a GPU would create a context here; send its get_state()")
    return NotImplemented


def _device(gpu: str) -> torch.device:
    if gpus_of_receiver() is None:
        return marks.stand_in(gpu)
    return torch.device(own_device(gpu) or "cpu")


def _generator(gpu: str, seed: int, state: bytes) -> Any:
    if (device := own_device(gpu)) is None:
        generator = MarkedGenerator() if gpus_of_receiver() is None else _Generator()
        return generator.set_state(state_tensor(state))
    # A GPU cannot take a CPU's state. Reseed a used generator from it, so that draws do not repeat.
    is_used = state != state_bytes(_Generator().manual_seed(seed).get_state())
    return _Generator(device).manual_seed(zlib.crc32(state) if is_used else seed)


def _fill_and_flatten(layer: Any, state: dict[str, Any]) -> None:
    """Stored values name this. It restores an RNN, with its weights in one block for cuDNN."""
    layer.__setstate__(state)
    layer.flatten_parameters()
