"""PyTorch: forking safely, and telling an error from a ruined context."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Any

import torch

from gpud._adapters import Adapter, torch_settings, torch_tensors

if TYPE_CHECKING:
    from gpud._wire.pickling import Pickler

_FROM_CUDA = re.compile(
    r"cuda|cublas|cudnn|cusolver|cusparse|cufft|nccl|device-side", re.IGNORECASE
)


def _version(tensor: torch.Tensor) -> object:
    with torch._C.DisableTorchFunctionSubclass():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference():
            return id(tensor)
        return id(tensor), tensor._version


class Torch(Adapter):
    module = "torch"

    def is_data(self, cls: type) -> bool:
        if issubclass(cls, torch.Tensor):
            return not issubclass(cls, torch.nn.Parameter)
        return issubclass(cls, torch.dtype | torch.device | torch.layout | torch.memory_format)

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        if (
            isinstance(obj, torch.Generator)
            and obj.device.type != "cpu"
            and not pickler.keep_devices
        ):
            raise TypeError(
                "a generator on a GPU would create a context here; send its get_state()"
            )
        return torch_tensors.reduce(obj, pickler)

    def fingerprint(self, obj: Any, modes: bool) -> tuple[object, bool] | None:
        if isinstance(obj, torch.Tensor):
            return _version(obj), True
        if isinstance(obj, torch.nn.Module):
            weights = [(_version(each), modes and each.requires_grad) for each in obj.parameters()]
            return weights + [each.training for each in obj.modules() if modes], True
        return (obj, True) if isinstance(obj, torch.dtype | torch.device) else None

    def snapshot(self, obj: Any) -> object:
        return _version(obj) if isinstance(obj, torch.Tensor) else None

    def edit_since(self, obj: Any, snapshot: Any) -> str | None:
        return None if _version(obj) == snapshot else "overwrite"

    def overwrite(self, target: Any, source: Any) -> None:
        with torch.no_grad():
            target.copy_(source)

    def settings(self) -> dict[str, Any]:
        return torch_settings.read()

    def apply_settings(self, changed: dict[str, Any]) -> None:
        torch_settings.apply(changed)

    def generator(self) -> torch_settings.Generator:
        return torch_settings.GENERATOR

    def holds_a_context(self) -> bool:
        return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call,unused-ignore]

    def preload(self) -> None:
        # The first optimiser imports the compiler's front end, which takes as long as torch itself.
        # Stepping one here would find the rest, but would also ask about CUDA.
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
