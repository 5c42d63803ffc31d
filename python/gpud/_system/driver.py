"""Queries NVIDIA's driver without making a CUDA context. An unknown answer is None."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_UNKNOWN = (1 << 64) - 1
_MOST_PROCESSES = 1024


class Gpu(NamedTuple):
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int


class _Process(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


class _Memory(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        *((name, ctypes.c_ulonglong) for name in ("total", "reserved", "free", "used")),
    )


class Nvml:
    """The library behind nvidia-smi. Without it, or if it is broken, there are no GPUs."""

    def __init__(self) -> None:
        self._library: Any = None
        with contextlib.suppress(OSError):
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
        self._is_open = self._ask("Init_v2")

    def close(self) -> None:
        if self._is_open:
            self._ask("Shutdown")

    def gpus(self) -> list[Gpu]:
        """The GPUs, in nvidia-smi's order."""
        found = []
        for uuid, device in self._devices():
            name, major, minor = ctypes.create_string_buffer(96), ctypes.c_int(), ctypes.c_int()
            memory = _Memory(version=ctypes.sizeof(_Memory) | 2 << 24)
            self._ask("DeviceGetName", device, name, len(name))
            self._ask("DeviceGetCudaComputeCapability", device, *map(ctypes.byref, (major, minor)))
            self._ask("DeviceGetMemoryInfo_v2", device, ctypes.byref(memory))
            capability = major.value, minor.value
            found.append(Gpu(uuid, name.value.decode(), capability, memory.total, memory.free))
        return found

    def held_bytes(self, only: str | None = None) -> int | None:
        """The driver's figure for this process, on one GPU or all. The daemon uses it too."""
        # The driver may list a process under the thread that made its context.
        ids = set(map(int, os.listdir("/proc/self/task")))
        held = []
        for uuid, device in self._devices():
            count, found = ctypes.c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
            # Drivers 535.43 to 535.86 give _v3 longer records. Those of _v2 have never changed.
            question = "DeviceGetComputeRunningProcesses_v2", device, ctypes.byref(count), found
            if only in (None, uuid) and self._ask(*question):
                own = [p.used for p in found[: count.value] if p.pid in ids and p.used != _UNKNOWN]
                held += own[:1]
        return sum(held) or None

    def _devices(self) -> Iterator[tuple[str, ctypes.c_void_p]]:
        count, text = ctypes.c_uint(), ctypes.create_string_buffer(96)
        if self._is_open:
            self._ask("DeviceGetCount_v2", ctypes.byref(count))
        for index in range(count.value):
            device = ctypes.c_void_p()
            is_there = self._ask("DeviceGetHandleByIndex_v2", index, ctypes.byref(device))
            if is_there and self._ask("DeviceGetUUID", device, text, len(text)):
                yield text.value.decode(), device

    def _ask(self, name: str, *arguments: object) -> bool:
        function = getattr(self._library, f"nvml{name}", None)
        return function is not None and function(*arguments) == 0


def ask_nvml(question: Callable[[Nvml], T], seconds: float) -> T | None:
    """Runs `question` in a thread, since a stuck driver never returns. None on a timeout."""
    answers: list[T] = []

    def ask() -> None:
        with contextlib.closing(Nvml()) as nvml:
            answers.append(question(nvml))

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(seconds)
    return answers[0] if answers else None


def cuda_major() -> int | None:
    """The newest major release of CUDA that the driver runs. Asking does not initialise it."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def _loaded() -> Any:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    return None


def is_initialised() -> bool:
    """Whether the driver has read CUDA_VISIBLE_DEVICES, which it does once in a process."""
    cuda = _loaded()
    return cuda is not None and cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def has_context() -> bool:
    """Whether this process has a CUDA context, whichever library made it."""
    if (cuda := _loaded()) is None:
        return False
    count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    # Before CUDA is initialised this fails, and the count stays at zero.
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        cuda.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active:
            return True
    return False
