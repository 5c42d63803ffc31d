"""Makes torch report one GPU but never create a CUDA context, after `gpud.hide_gpus`.

Code that chooses a device here then chooses as it would locally, and its worker trains on the GPU.

CUDA_VISIBLE_DEVICES is empty, so nothing can make a context. A torch function mode turns "cuda"
into a mark, and torch's questions about the GPU are answered from NVML.
"""

from __future__ import annotations

import functools
import os
import struct
import sys
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from gpud._adapters.torch import marks, modes
from gpud._adapters.torch.devices import MarkedGenerator
from gpud._adapters.torch.settings import GENERATOR, state_bytes, state_tensor
from gpud._system import driver
from gpud._system.errors import InvalidRequest

_torch: Any = torch
_Generator: Any = torch._C.Generator
#: As long as the daemon waits for a driver that is starting.
_PATIENCE_SECONDS = 30
#: A GPU generator's state: its seed and its offset.
_STATE = struct.Struct("@Qq")
#: These see no GPU, since otherwise they would use CUDA even for tensors on the host.
_SEE_NO_GPU = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.optim", "triton")
#: Just ahead of torch's own loader for CUDA.
_LOADER_PRIORITY = 19


def install() -> None:
    """Patches torch, unless workers have no GPU, in which case torch's own answers are right."""
    if marks.takes_over_cuda or not _torch.backends.cuda.is_built() or _gpu() is None:
        return
    marks.takes_over_cuda = True
    modes.enter_for_good(marks.Placing)
    _place_in_new_threads()
    _torch.Generator = _AnyGenerator
    _load_onto_marks()
    # This check compares GPUs by a figure that only CUDA gives, and there is only one GPU.
    vars(sys.modules["torch.nn.parallel.data_parallel"])["_check_balance"] = _always(None)
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(("torch.cuda", "torch.accelerator"))
    ]
    for home, answers in ("torch.cuda", _OF_CUDA), ("torch.accelerator", _OF_ACCELERATOR):
        for name, answer in answers.items():
            if original := getattr(sys.modules.get(home), name, None):
                _replace(modules, original, answer)


def _replace(modules: list[types.ModuleType], original: Any, answer: Callable[..., Any]) -> None:
    # With the original's name, the replacement pickles as the original, which a worker then runs.
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return answer(*args, **kwargs)

    for module in modules:
        vars(module).update({k: replacement for k, v in vars(module).items() if v is original})


def _place_in_new_threads() -> None:
    """Enters `Placing` in each new thread: modes are per thread, and loaders pin in another."""
    thread: Any = threading.Thread
    begin = thread._bootstrap_inner

    def begin_placing(self: threading.Thread) -> None:
        modes.enter_for_good(marks.Placing)
        begin(self)

    thread._bootstrap_inner = begin_placing


def _gpu() -> driver.Gpu | None:
    """The first GPU that workers may use."""
    first = os.environ.get("GPUD_VISIBLE_DEVICES", "all").partition(",")[0].strip()
    for index, gpu in enumerate(driver.ask_nvml(driver.Nvml.gpus, _PATIENCE_SECONDS) or ()):
        if first in ("all", str(index)) or (first and gpu.uuid.startswith(first)):
            return gpu
    return None


def _is_available() -> bool:
    here = sys._getframe(1)
    askers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(here))
    passing_on = (__name__, "torch.cuda", "torch.accelerator")
    asker = next((name for name in askers if not name.startswith(passing_on)), "")
    return not asker.startswith(_SEE_NO_GPU)


@functools.cache
def _properties() -> Any:
    gpu = _gpu() or _refuse()
    major, minor = gpu.capability
    return types.SimpleNamespace(
        name=gpu.name, major=major, minor=minor, total_memory=gpu.total_bytes
    )


def _memory(*_: Any, **__: Any) -> tuple[int, int]:
    gpu = _gpu() or _refuse()
    return gpu.free_bytes, gpu.total_bytes


def _get_rng_state(*_: Any, **__: Any) -> torch.Tensor:
    state = GENERATOR.get()[1]
    if not isinstance(state, bytes):
        state = _STATE.pack((torch.initial_seed() if state is None else state) % (1 << 64), 0)
    return state_tensor(state)


def _set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    GENERATOR.set((GENERATOR.get()[0], state_bytes(new_state)))


def _initial_seed() -> int:
    return int(_STATE.unpack(state_bytes(_get_rng_state()))[0])


def _refuse() -> NoReturn:
    raise InvalidRequest(
        "this needs a CUDA context, and gpud.hide_gpus() keeps this process from having one",
        "run it in a worker, with gpud.apply(learn, function) or @gpud.isolated",
    )


def _always(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


#: A learner has one GPU unless it asks for more.
_OF_CUDA: dict[str, Callable[..., Any]] = {
    "is_available": _is_available,
    "device_count": _always(1),
    "current_device": _always(0),
    "is_current_stream_capturing": _always(False),
    **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), _always(0)),
    **dict.fromkeys(("set_device", "synchronize", "ipc_collect"), _always(None)),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_accumulated_memory_stats"), _always(None)),
    "get_device_properties": lambda *_, **__: _properties(),
    "mem_get_info": _memory,
    "get_rng_state": _get_rng_state,
    "set_rng_state": _set_rng_state,
    "initial_seed": _initial_seed,
    "_lazy_init": _refuse,
}
_OF_ACCELERATOR: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("current_device_index", "current_device_idx"), _always(0)),
    **dict.fromkeys(("set_device_index", "set_device_idx", "synchronize"), _always(None)),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_accumulated_memory_stats"), _always(None)),
    "get_memory_info": _memory,
}


class _OfAnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)


class _AnyGenerator(_Generator, metaclass=_OfAnyGenerator):  # type: ignore[misc]
    __module__, __qualname__ = "torch", "Generator"

    def __new__(cls, device: Any = "cpu") -> Any:
        if not (gpu := marks.gpu_named(device)):
            return _Generator(device)
        generator = MarkedGenerator()
        generator.gpu = gpu
        return generator


def _load_onto_marks() -> None:
    """Makes `torch.load` keep GPU storages on the host, and mark the tensors built on them."""

    def place(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        storage.loaded_for = marks.gpu_named(location)
        return storage

    def rebuild(original: Any, storage: Any, *rest: Any) -> Any:
        gpu = getattr(storage._untyped_storage, "loaded_for", None)
        return marks.mark(original(storage, *rest), gpu)

    _torch.serialization.register_package(_LOADER_PRIORITY, lambda _: None, place)
    for original in _torch._utils._rebuild_tensor, _torch._utils._rebuild_tensor_v3:
        _replace([torch._utils], original, functools.partial(rebuild, original))
