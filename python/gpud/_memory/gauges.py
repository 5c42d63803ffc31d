"""Measures how much memory a worker holds, and its peak since the last reading."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gpud._system import proc

#: torch's functions to read and to reset an allocator's statistics. Releases differ in the second.
_STATISTICS = (
    ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats"),
    ("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"),
)


class Reading(NamedTuple):
    level: int
    #: None where the kernel keeps no peak that can be reset.
    peak: int | None


_getrusage = resource.getrusage
#: The highest resident bytes that gpud has reset, by process, since a child has a peak of its own.
_hidden_peaks: dict[int, int] = {}


def getrusage(who: int, /) -> resource.struct_rusage:
    """Replaces `resource.getrusage`, to answer as if gpud had never reset the peak."""
    usage = _getrusage(who)
    if who == resource.RUSAGE_CHILDREN:
        return usage
    highest = max(usage.ru_maxrss, _hidden_peaks.get(os.getpid(), 0) >> 10)
    return resource.struct_rusage((*usage[:2], highest, *usage[3:]))


class Host:
    """The resident memory that no file backs, beyond what the worker began with."""

    def __init__(self, has_peaks: bool) -> None:
        self._inherited, self._was_reset, self._has_peaks = 0, False, has_peaks
        self._highest = 0
        with contextlib.suppress(OSError):
            self._inherited = self.take().level
        if has_peaks:
            resource.getrusage = getrusage

    def level(self) -> int:
        return self._read().level

    def _read(self) -> Reading:
        resident, highest, anonymous = proc.sizes("self/status", "VmRSS", "VmHWM", "RssAnon")
        self._highest = max(self._highest, highest)
        level = max((anonymous or resident) - self._inherited, 0)
        return Reading(level, level + max(highest - resident, 0) if self._was_reset else None)

    def take(self) -> Reading:
        """Reads the level and the peak, and resets the peak."""
        reading = self._read()
        if not self._has_peaks:
            return reading
        _hidden_peaks[os.getpid()] = self._highest
        try:
            fd = os.open("/proc/self/clear_refs", os.O_WRONLY)
            try:
                self._was_reset = bool(os.write(fd, b"5"))
            finally:
                os.close(fd)
        except OSError:
            self._was_reset = False
        return reading

    def capacity(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Cuda:
    """What torch's allocator has handed out, on all of the worker's GPUs together.

    The allocator has one peak, which must be reset to learn each call's. The user's code relies on
    it too, so torch's functions are wrapped to answer as if gpud had never reset it.
    """

    def __init__(self) -> None:
        self._torch: Any = None
        #: For each device, the peaks that gpud has reset, by statistic and pool.
        self._hidden: dict[int, dict[tuple[str, str], int]] = {}
        #: For each device, the peak that the user has reset since the last reading.
        self._lost: dict[int, int] = {}
        #: The allocator's reserved bytes at the last reading.
        self.reserved = 0

    def level(self) -> int:
        return sum(self._read(d)["allocated_bytes"]["all"]["current"] for d in self._devices())

    def take(self) -> Reading:
        """Reads the level and the peak, and resets the peak."""
        level = peak = reserved = 0
        for device in self._devices():
            statistics = self._read(device)
            hidden = self._hidden.setdefault(device, {})
            for key, figures in _peaks(statistics):
                hidden[key] = max(hidden.get(key, 0), figures["peak"])
            self._reset(device)
            allocated = statistics["allocated_bytes"]["all"]
            level += allocated["current"]
            peak += max(allocated["peak"], self._lost.pop(device, 0))
            reserved += statistics["reserved_bytes"]["all"]["current"]
        self.reserved = reserved
        return Reading(level, peak)

    def capacity(self) -> int:
        return sum(self._torch.cuda.get_device_properties(d).total_memory for d in self._devices())

    def _devices(self) -> range:
        """The GPUs' numbers. Empty until the user's code has initialised CUDA."""
        if self._torch is None:
            cuda = sys.modules.get("torch.cuda")
            if cuda is None or not cuda.is_initialized():
                return range(0)
            self._torch = sys.modules["torch"]
            native = self._torch._C
            self._read, self._reset = (getattr(native, name) for name in _STATISTICS[0])
            for read, reset in _STATISTICS:
                if hasattr(native, read) and hasattr(native, reset):
                    setattr(native, read, self._reading(getattr(native, read)))
                    setattr(native, reset, self._resetting(getattr(native, reset)))
        return range(self._torch.cuda.device_count())

    def _reading(self, read: Callable[[int], Any]) -> Callable[[int], Any]:
        def with_hidden_peaks(device: int) -> Any:
            statistics, hidden = read(device), self._hidden.get(device, {})
            for key, figures in _peaks(statistics):
                figures["peak"] = max(figures["peak"], hidden.get(key, 0))
            return statistics

        return with_hidden_peaks

    def _resetting(self, reset: Callable[[int], None]) -> Callable[[int], None]:
        def forget_hidden_peaks(device: int) -> None:
            peak = self._read(device)["allocated_bytes"]["all"]["peak"]
            reset(device)
            self._lost[device] = max(self._lost.get(device, 0), peak)
            self._hidden.pop(device, None)

        return forget_hidden_peaks


def _peaks(statistics: dict[str, Any]) -> list[tuple[tuple[str, str], dict[str, int]]]:
    return [
        ((name, pool), figures)
        for name, pools in statistics.items()
        if isinstance(pools, dict)
        for pool, figures in ([("", pools)] if "peak" in pools else pools.items())
        if isinstance(figures, dict) and "peak" in figures
    ]
