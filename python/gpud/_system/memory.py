"""Checks how much host memory is free, and makes views of memory that own no descriptor."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpud._system import proc
from gpud._system.errors import HostMemoryError
from gpud._system.units import format_bytes

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

#: Since Linux 5.14 and 6.1. Python's `mmap` has no names for them.
MADV_POPULATE_READ, MADV_POPULATE_WRITE, MADV_COLLAPSE = 22, 23, 25
#: With pages of 4 KiB.
HUGE_PAGE_BYTES = 2 << 20
_MAP_NORESERVE = 0x4000
#: The size of CPython's `Py_buffer`, and its `PyBUF_FULL_RO`.
_BUFFER_WORDS, _ANY_LAYOUT = 10, 0x11C
#: `require` does not check smaller sizes, since reading the free memory is slow.
_CHECKED_BYTES = 16 << 20
#: More than a process takes between two of `watching`'s readings.
_MARGIN_BYTES, _WATCH_SECONDS = 32 << 20, 0.01
#: Pickle may hold a text's UTF-8, which can be twice its size, and a copy of that.
_MOST_COPIES = 4


class _Region(ctypes.Array[ctypes.c_ubyte]):
    """Any stretch of memory. One type serves all lengths, since making a type is slow."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 56
    owner: object


class _Mapping:
    def __init__(self, address: int, length: int, keeps: object) -> None:
        self.keeps = keeps
        self.unmap = lambda munmap=libc.munmap: munmap(address, length)

    def __del__(self) -> None:
        self.unmap()  # type: ignore[no-untyped-call]


def view(address: int, length: int, owner: object) -> memoryview:
    """A view of the bytes at `address`, which keeps `owner` alive."""
    region = _Region.from_address(address)
    region.owner = owner
    return memoryview(region).cast("B")[:length]


def address(view: memoryview) -> int:
    """Where a view begins. ctypes itself would tell that only of a writable one."""
    buffer = (ctypes.c_size_t * _BUFFER_WORDS)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), buffer, _ANY_LAYOUT)
    found: int = buffer[0]
    ctypes.pythonapi.PyBuffer_Release(buffer)
    return found


def advise(address: int, length: int, advice: int) -> int:
    """Calls `madvise`. Returns the error's number, or 0."""
    return (ctypes.get_errno() or errno.EINVAL) if libc.madvise(address, length, advice) else 0


def is_mapped(address: int) -> bool:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return bool(libc.mincore(page, ctypes.c_size_t(1), ctypes.create_string_buffer(1)) == 0)


def fields_of(obj: object, cls: type) -> memoryview:
    """A live view of the C fields that `cls` gives an object, without its reference count."""
    return view(id(obj) + object.__basicsize__, cls.__basicsize__ - object.__basicsize__, obj)


def map_file(
    fd: int, length: int, offset: int = 0, is_shared: bool = False, keeps: object = None
) -> memoryview:
    """Maps a file, or zeros if `fd` is -1. Writes stay in this process unless it is shared.

    `keeps` lives as long as the mapping.
    The mmap module would keep a descriptor for each mapping, and a list of results would run out.
    """
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE | _MAP_NORESERVE
    flags |= mmap.MAP_ANONYMOUS if fd < 0 else 0
    # Another thread may take the aligned room first.
    for retries in reversed(range(4)):
        hint = _aligned_room(length) if fd >= 0 and length >= HUGE_PAGE_BYTES else None
        if (start := libc.mmap(hint, length, access, flags, fd, offset)) == -1:
            raise shortage(length, os.strerror(ctypes.get_errno()))
        if hint is None or start % HUGE_PAGE_BYTES == 0 or not retries:
            break
        libc.munmap(start, length)
    return view(start, length, _Mapping(start, length, keeps))


def _aligned_room(length: int) -> int | None:
    """A free address at which a memfd's huge pages can be mapped whole."""
    length += HUGE_PAGE_BYTES
    if (start := libc.mmap(None, length, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)) == -1:
        return None
    libc.munmap(start, length)
    return int(start + -start % HUGE_PAGE_BYTES)


def require(nbytes: int) -> None:
    """Refuses to start a write that could only end with the OOM killer."""
    if nbytes >= _CHECKED_BYTES and nbytes > min(headrooms(), default=nbytes):
        raise shortage(nbytes)


@contextlib.contextmanager
def watching(check: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """For work that cannot know its needs: it raises once memory is nearly gone.

    The work must often call what this gives in place of `check`. A single step, such as pickle's
    copy of a text, may take all that is left. So the process is also limited to that, which makes
    such an allocation fail where the OOM killer would come. The limit also counts addresses that
    are only reserved, and holds for all threads, so it is set only while a copy might not fit.
    """
    due, limits = 0.0, resource.getrlimit(resource.RLIMIT_DATA)
    imposed: set[int] = set()

    def check_both() -> None:
        nonlocal due
        check()
        if time.monotonic() > due and (free := min(headrooms(), default=None)) is not None:
            if free < _MARGIN_BYTES:
                raise _stopped(free)
            used, *held = proc.sizes("self/status", "VmData", "RssAnon", "VmSwap")
            most = used + free - _MARGIN_BYTES // 4
            is_lower = limits[0] == resource.RLIM_INFINITY or most < limits[0]
            if is_lower and free < _MOST_COPIES * sum(held):
                imposed.add(most)
                resource.setrlimit(resource.RLIMIT_DATA, (most, limits[1]))
            elif imposed:
                resource.setrlimit(resource.RLIMIT_DATA, limits)
            due = time.monotonic() + _WATCH_SECONDS

    try:
        check_both()
        yield check_both
    except MemoryError as error:
        if isinstance(error, HostMemoryError):
            raise
        raise _stopped(min(headrooms(), default=None)) from None
    finally:
        if imposed:
            resource.setrlimit(resource.RLIMIT_DATA, limits)
            _lift_below(os.getpid(), imposed, limits)


def _lift_below(pid: int, imposed: set[int], limits: tuple[int, int]) -> None:
    """A process that was started under one of those limits would keep it for life."""
    with contextlib.suppress(OSError):
        for listed in list(Path(f"/proc/{pid}/task").glob("*/children")):
            with contextlib.suppress(OSError):
                for child in map(int, listed.read_text().split()):
                    with contextlib.suppress(OSError):
                        if resource.prlimit(child, resource.RLIMIT_DATA)[0] in imposed:
                            resource.prlimit(child, resource.RLIMIT_DATA, limits)
                    _lift_below(child, imposed, limits)


def _stopped(free: int | None) -> HostMemoryError:
    message = f"not enough host memory: it stopped with {format_bytes(free)} left"
    return HostMemoryError(message, "free some host memory")


def offer_to_oom_killer() -> None:
    """Has the kernel end this process before any other, if memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def shortage(nbytes: int, reason: str = "not enough host memory") -> HostMemoryError:
    free = min(headrooms(), default=None)
    error = HostMemoryError(
        f"{reason}: {format_bytes(nbytes)} is needed, and {format_bytes(free)} is free",
        "release handles that you no longer need, or send the data in parts",
    )
    error.needed_bytes, error.free_bytes = nbytes, free
    return error


def headrooms() -> Iterator[int]:
    """What the machine has free, then what each memory cgroup above this process allows."""
    try:
        available, swap = proc.sizes("meminfo", "MemAvailable", "SwapFree")
        if available:
            yield available + swap
        memberships = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers:
            root, limit, usage, prefix = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit, usage = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            prefix = "total_"
        else:
            continue
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            group = Path("/sys/fs/cgroup", root, level)
            try:
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # The kernel drops cached files before it kills.
                yield room + int(stat[prefix + "inactive_file"]) + int(stat[prefix + "active_file"])
            except (OSError, ValueError, KeyError):
                continue
