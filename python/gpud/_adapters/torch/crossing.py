"""Makes a backward pass raise where it would have to go on in another process.

A graph stays in the process that built it, and is freed there. If a copy of its result were merely
detached, a loss with any other term would get a part of its gradient, and no error.
"""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any, NoReturn

import torch

from gpud._adapters.protocols import gpus_of_receiver
from gpud._system.errors import Error


class _Sent(threading.local):
    def __init__(self) -> None:
        #: The tensors that need gradients in the last call of this thread that had any, by id.
        self.tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.is_answered = False


_sent = _Sent()


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator,unused-ignore]
def refuse(*_: object) -> NoReturn:
    raise Error(
        "gradients do not flow between a learner and its caller, and this backward pass needs that",
        "run the whole step in the learner: "
        "gpud.apply(model, lambda model, x, y: loss_of(model(x), y).backward(), x, y). "
        "To take what crosses for a constant, write model(x).detach() or model(x.detach())",
    )


def refusing_hooks() -> Any:
    return collections.OrderedDict({-1: refuse})


class Crossed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxed: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        refuse()


def note_sent(tensor: torch.Tensor) -> None:
    if _sent.is_answered:
        _sent.tensors.clear()
        _sent.is_answered = False
    _sent.tensors[id(tensor)] = tensor


def computed(tensor: Any) -> Any:
    """Loads a tensor that had a graph in the process that sent it."""
    if torch.is_inference_mode_enabled():
        return tensor
    _sent.is_answered = True
    # `autograd.grad` skips the nodes that do not lead to its inputs, so lead to the call's.
    inputs = list(_sent.tensors.values()) if gpus_of_receiver() is None else []
    crossed: Any = Crossed
    with torch.enable_grad(), torch._C.DisableTorchFunction():  # type: ignore[no-untyped-call,unused-ignore]
        return crossed.apply([tensor], torch.empty(0, device="cpu", requires_grad=True), *inputs)
