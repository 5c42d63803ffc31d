"""Implements torch's `Adapter`, including the checks for unsafe forks and fatal CUDA errors."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gpud._adapters import Adapter
from gpud._adapters.protocols import Generator, Pickler
from gpud._adapters.torch import (
    assignment,
    contents,
    crossing,
    devices,
    hidden,
    marks,
    settings,
    tensors,
)

_FROM_CUDA = re.compile(
    r"cuda|cublas|cudnn|cusolver|cusparse|cufft|nccl|device-side", re.IGNORECASE
)
#: torch defines these itself when it needs them, as when CUDA starts.
_OWN_OPERATORS = ("aten::", "prims::", "inductor::", "triton::")


def _version(tensor: torch.Tensor) -> object:
    with torch._C.DisableTorchFunction():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference():
            return id(tensor)
        return id(tensor), tensor._version, marks.gpu_of(tensor)


class Torch(Adapter):
    module = "torch"

    def is_data(self, cls: type) -> bool:
        if issubclass(cls, torch.Tensor):
            return not issubclass(cls, torch.nn.Parameter)
        return issubclass(cls, torch.dtype | torch.device | torch.layout | torch.memory_format)

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        if isinstance(obj, torch.device | torch._C.Generator):
            return devices.reduce(obj, pickler)
        return tensors.reduce(obj, pickler)

    def is_model(self, obj: Any) -> bool:
        return contents.is_model(obj)

    def is_optimizer(self, obj: Any) -> bool:
        return isinstance(obj, torch.optim.Optimizer)

    def expose_resets(self, obj: Any) -> None:
        for group in obj.param_groups:
            for weight in group["params"]:
                obj.state.setdefault(weight, {})

    def hidden_parts(self, obj: Any) -> Iterable[Any]:
        is_scripted = isinstance(obj, getattr(torch.jit, "ScriptModule", ()))
        return (*obj.parameters(), *obj.buffers()) if is_scripted else ()

    def summary(self, obj: Any, is_exact: bool) -> object:
        if not issubclass(type(obj), torch.Tensor):
            return None
        if is_exact:
            # Reading its values could take GPU memory, so it equals no other process's tensor.
            return os.getpid()
        with torch._C.DisableTorchFunction():
            shape = tuple(obj.shape) if tensors.is_dense(obj) else None
            return str(obj.dtype), str(obj.layout), shape

    def snapshot(self, obj: Any) -> object:
        return _version(obj) if isinstance(obj, torch.Tensor) else None

    def edit_since(self, obj: Any, snapshot: Any) -> str | None:
        return None if _version(obj) == snapshot else "overwrite"

    def overwrite(self, target: Any, source: Any) -> None:
        with torch.no_grad():
            target.copy_(source)

    def setters(self, value: Any) -> tuple[Callable[..., None], Callable[..., None]]:
        if isinstance(value, torch.Tensor):
            return assignment.set_attribute, assignment.set_item
        return super().setters(value)

    def settings(self) -> dict[str, Any]:
        return settings.read()

    def apply_settings(self, changed: dict[str, Any]) -> None:
        settings.apply(changed)

    def is_tracing(self) -> bool:
        return crossing.is_tracing()

    def check_untraced(self, obj: Any) -> None:
        if isinstance(obj, torch.Tensor):
            crossing.check_untraced(obj)

    def leave_blocks(self) -> contextlib.AbstractContextManager[object] | None:
        # A tensor that is made in inference mode can never be trained on, or changed outside it.
        return torch.inference_mode(False) if torch.is_inference_mode_enabled() else None

    def generator(self) -> Generator:
        return settings.GENERATOR

    def registered(self) -> Iterable[str]:
        names = getattr(torch.library, "_defs", ())
        return (f"the operator {name}" for name in names if not name.startswith(_OWN_OPERATORS))

    def hide_gpus(self) -> None:
        hidden.install()

    def holds_a_context(self) -> bool:
        return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call,unused-ignore]

    def preload(self) -> None:
        # The first optimiser imports the compiler's front end, which takes as long as torch itself.
        # Stepping an optimiser here would find its other imports, but would also query CUDA.
        for module in ("torch._dynamo", "torch.profiler._cupti_monitor"):
            with contextlib.suppress(ImportError):
                __import__(module)

    def fork_hazard(self) -> str | None:
        if torch.cuda._is_in_bad_fork():  # type: ignore[no-untyped-call,unused-ignore]
            return "an import initialised CUDA"
        # If an import has used OpenMP's threads, this hangs, and the caller's alarm ends it.
        torch.ones(1 << 18).sum()
        return None

    def reseed(self) -> None:
        # CUDA's generators seed themselves when they are made.
        torch.default_generator.seed()

    def context_is_ruined(self, message: str) -> bool:
        if not (_FROM_CUDA.search(message) and torch.cuda.is_initialized()):  # type: ignore[no-untyped-call,unused-ignore]
            return False
        try:
            # The errors that ruin a context are the ones that every later call repeats.
            torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False

    def release_cache(self) -> None:
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()


ADAPTER = Torch()
