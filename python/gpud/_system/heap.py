"""Gives workers and fork servers a heap so high that no ordinary number looks like an address.

Debian's and Ubuntu's Python is not position-independent, so its heap begins at a few million. There
the `id` of a class, or a C pointer, cannot be told from a count or a seed. Only the interpreter's
own static objects stay low, and those have the same address in every process.

Nothing may ever have been on the low heap, since malloc would use that room again. So the process
starts again, and this runs as gpud's first import to make that cheap.
"""

import mmap
import os
import resource
import sys
from typing import Any, NoReturn

#: Counts, seeds of 32 bits and times in milliseconds are all below this.
LOWEST_ADDRESS = 1 << 44

_ENTRIES = ("; fork_server()", "; cold_worker()")
_DATA, _NO_LIMIT = resource.RLIMIT_DATA, resource.RLIM_INFINITY
_AT_BASE = 7
#: With smaller steps, the way up would take seconds.
_SMALLEST_STEP = 64 << 20


def _make_high() -> None:
    import ctypes

    libc = ctypes.CDLL(None)
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_ssize_t, [ctypes.c_ssize_t]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.getauxval.restype = ctypes.c_ulong
    loader = libc.getauxval(_AT_BASE)
    # Where even libraries are low, the machine has no high addresses.
    if libc.sbrk(0) >= LOWEST_ADDRESS or loader < LOWEST_ADDRESS:
        return
    if (limits := resource.getrlimit(_DATA)) == (_NO_LIMIT, _NO_LIMIT):
        if _stop_the_heap():
            _start_again()
    elif limits == (0, _NO_LIMIT):
        resource.setrlimit(_DATA, (_NO_LIMIT, _NO_LIMIT))
        if _move_the_heap(libc):
            return
    # The loader is position-independent, so a program that it starts has a high heap. It is the
    # last resort, since debuggers and profilers then take the process for the loader.
    if (path := _file_at(loader)) and not os.path.samefile(path, "/proc/self/exe"):
        _start_again(path)


def _stop_the_heap() -> bool:
    """Under a soft limit of 0, Linux refuses `brk` but allows `mmap`, which malloc then uses."""
    resource.setrlimit(_DATA, (0, _NO_LIMIT))
    try:
        mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE).close()
    except OSError:
        resource.setrlimit(_DATA, (_NO_LIMIT, _NO_LIMIT))
        return False
    return True


def _move_the_heap(libc: Any) -> bool:
    """Grows it in the largest steps that the kernel grants, and unmaps each step at once.

    To leave it stopped would not do. malloc never joins or returns what it has mapped instead.
    """
    step = LOWEST_ADDRESS
    while step >= _SMALLEST_STEP and libc.sbrk(0) < LOWEST_ADDRESS:
        if (start := libc.sbrk(step)) == -1:
            step //= 2
        else:
            libc.munmap(start, step)
    return step >= _SMALLEST_STEP


def _file_at(address: int) -> str | None:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        found = (line.split(maxsplit=5)[-1] for line in maps if line.startswith(f"{address:x}-"))
        return next(filter(os.path.exists, map(str.rstrip, found)), None)


def _start_again(*loader: str) -> NoReturn:
    # As it was before Python set the locale in it.
    with open("/proc/self/environ", "rb") as file:
        entries = [each.partition(b"=") for each in file.read().split(b"\0")]
    command = [*loader, sys.executable, *sys.orig_argv[1:]]
    os.execve(command[0], command, {name: value for name, _, value in entries if name})


if any(each.endswith(_ENTRIES) for each in sys.orig_argv):
    _make_high()
