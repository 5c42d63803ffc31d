"""Holds torch's allocator under the learner's memory limit, less what its CUDA context takes.

The daemon destroys a tree that holds more than its limit. An allocator that stops short of it
turns that into an ordinary out-of-memory exception.

The cap is set when the user's code initialises CUDA. It comes down as the context grows, and
torch's cache is emptied if need be. If tensors fill it by then, the learner stays a little over its
limit, and its next allocation fails. A GPU that is one of several and is not used gets no context,
and before torch 2.11 it has no cap until its first use has been measured.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gpud._system import driver, grant, import_hooks

#: A context grows as kernels, cuBLAS and cuDNN are loaded, so it is measured again and again.
_INTERVAL_SECONDS = 0.25
#: Room for the context to grow between two measurements.
_MARGIN_BYTES = 32 << 20
#: If the driver does not say what a process holds: the assumed size of a context, and its growth.
_ASSUMED_BYTES, _ASSUMED_GROWTH_BYTES = 640 << 20, 512 << 20
#: The size assumed for a context until the GPU has one to measure.
_EXPECTED_BYTES = 512 << 20


class Context(NamedTuple):
    """The memory that a process holds outside torch's allocator, for caps and sizing probes."""

    nbytes: int
    margin_bytes: int = _MARGIN_BYTES

    def allocator_bytes(self, limit: int) -> int:
        """What torch's allocator may take of `limit`."""
        room = max(0, limit - self.nbytes)
        # Under a small limit, the whole margin would leave nothing for tensors.
        return room - min(self.margin_bytes, room // 2)


class Cap:
    """The cap on torch's allocator for one GPU."""

    def __init__(self, ordinal: int, nbytes: int) -> None:
        self._cuda: Any = sys.modules["torch"].cuda
        self._ordinal, self._uuid = ordinal, grant.gpus()[ordinal].decode()
        self._device_bytes: int = self._cuda.get_device_properties(ordinal).total_memory
        self.limit = nbytes
        #: What the user's code has asked for, with `set_per_process_memory_fraction`.
        self.own_share = 1.0
        self._context = Context(_EXPECTED_BYTES)
        self._lock = threading.Lock()

    def adjust(self) -> None:
        """Measures the context and sets the cap again. It never creates a context."""
        torch: Any = sys.modules["torch"]
        with self._lock:
            if torch._C._cuda_hasPrimaryContext(self._ordinal):
                self._context = measure(self._ordinal) or self._context
            elif torch.__version__ < "2.11":  # which would create a context to set a cap
                return
            _original("set_per_process_memory_fraction")(
                self._allowed_bytes() / self._device_bytes, self._ordinal
            )
            if self._context.nbytes + _reserved(self._ordinal)[0] > self.limit:
                self._cuda.empty_cache()

    def memory(self) -> tuple[int, int]:
        """The bytes that are free within the limit, and the limit."""
        free, total = device_memory(self._ordinal)
        self.adjust()
        room = max(0, self._allowed_bytes() - _reserved(self._ordinal)[0])
        return min(free, room), min(total, self.limit)

    def _allowed_bytes(self) -> int:
        asked = int(self.own_share * self._device_bytes)
        return min(self._context.allocator_bytes(self.limit), asked)


_caps: dict[int, Cap] = {}
_nvml = functools.cache(driver.Nvml)


def install(when_capped: Callable[[], None]) -> None:
    if grant.gpus() and grant.limits():
        import_hooks.when_imported("torch", lambda: _install_in_torch(when_capped))


def hold_under(ordinal: int, nbytes: int) -> None:
    """Caps a GPU at `nbytes`, once CUDA is initialised. It never raises an existing cap."""
    if not _caps:
        threading.Thread(target=_watch, name="gpud-cap", daemon=True).start()
    cap = _caps.setdefault(ordinal, Cap(ordinal, nbytes))
    cap.limit = min(cap.limit, nbytes)
    cap.adjust()


def measure(ordinal: int) -> Context | None:
    """Measures a GPU's existing context. None if another thread has allocated meanwhile."""
    before = _reserved(ordinal)
    held = _nvml().held_bytes(grant.gpus()[ordinal].decode())
    if held is None:
        return Context(_ASSUMED_BYTES, _ASSUMED_GROWTH_BYTES)
    return Context(max(0, held - before[0])) if _reserved(ordinal) == before else None


def device_memory(ordinal: int) -> tuple[int, int]:
    """The whole device's free and total bytes. This makes a context."""
    free, total = _original("mem_get_info")(ordinal)
    return free, total


def _reserved(ordinal: int) -> tuple[int, int]:
    """The bytes that the allocator holds, and all that it has ever taken."""
    figures = sys.modules["torch"]._C._cuda_memoryStats(ordinal)["reserved_bytes"]["all"]
    return figures["current"], figures["allocated"]


@functools.cache
def _original(name: str) -> Any:
    """torch's own function. The first call, made before it is replaced, caches it."""
    return getattr(sys.modules["torch"].cuda, name)


def _install_in_torch(when_capped: Callable[[], None]) -> None:
    torch: Any = sys.modules["torch"]

    def cap_of(device: object) -> Cap | None:
        torch.cuda.init()
        return _caps.get(torch.cuda._get_device_index(device, optional=True))

    def mem_get_info(device: object = None) -> Any:
        cap = cap_of(device)
        return cap.memory() if cap else _original("mem_get_info")(device)

    def set_per_process_memory_fraction(fraction: float, device: object = None) -> None:
        cap = cap_of(device)
        if not (cap and isinstance(fraction, float) and 0 <= fraction <= 1):
            _original("set_per_process_memory_fraction")(fraction, device)
            return
        cap.own_share = fraction
        cap.adjust()

    for function in mem_get_info, set_per_process_memory_fraction:
        functools.update_wrapper(function, _original(function.__name__))
        for module in torch.cuda, torch.cuda.memory:
            setattr(module, function.__name__, function)
    if hasattr(getattr(torch, "accelerator", None), "get_memory_info"):
        torch.accelerator.get_memory_info = mem_get_info
    # torch runs this when the user's code initialises CUDA, ahead of its first allocation.
    torch.cuda._lazy_call(lambda: _begin(when_capped))


def _begin(when_capped: Callable[[], None]) -> None:
    limits = grant.limits()[: len(grant.gpus())]
    try:
        if len(limits) == 1:
            # The only GPU is about to be used. Make its context now, so that the cap is measured.
            device_memory(0)
        for ordinal, nbytes in enumerate(limits):
            hold_under(ordinal, nbytes)
        when_capped()
    except (RuntimeError, ValueError, AssertionError) as error:
        print(f"gpud: cannot hold torch under the memory limit: {error}", file=sys.stderr)


def _watch() -> None:
    while True:
        time.sleep(_INTERVAL_SECONDS)
        # If an error has ruined the context, the user's next call will report it.
        with contextlib.suppress(RuntimeError):
            for cap in list(_caps.values()):
                cap.adjust()
