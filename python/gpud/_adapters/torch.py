"""PyTorch: forking safely, and telling an error from a ruined context."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Any

import torch

from gpud._adapters import Adapter, torch_tensors

if TYPE_CHECKING:
    from gpud._wire.pickling import Pickler

_FROM_CUDA = re.compile(
    r"cuda|cublas|cudnn|cusolver|cusparse|cufft|nccl|device-side", re.IGNORECASE
)


class Torch(Adapter):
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
