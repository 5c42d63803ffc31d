"""Gives workers and fork servers a heap so high that no ordinary number looks like an address.

Debian's and Ubuntu's Python is not position-independent, so its heap begins at a few million. There
the `id` of a class, or a C pointer, cannot be told from a count or a seed. Only the interpreter's
own static objects stay low, and those have the same address in every process.

Nothing may ever have been on the low heap, since malloc would use that room again. So the process
starts again with its heap stopped, and this runs as gpud's first import to make that cheap.
If the kernel does not allow all this, the heap stays low.
"""

import ctypes
import mmap
import os
import resource
import struct
import sys

#: Counts, seeds of 32 bits and times in milliseconds are all below this.
LOWEST_ADDRESS = 1 << 44

_ENTRIES = ("; fork_server()", "; cold_worker()")
#: Tells the process that has started again which soft limit on data to put back.
_OWN_LIMIT = "_GPUD_DATA_LIMIT"
_PR_SET_MM, _PR_SET_MM_MAP = 35, 14


def _make_high() -> None:
    # Unlike a `CDLL`, it lets no other thread run.
    libc = ctypes.PyDLL(None)
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if _OWN_LIMIT in os.environ:
        _move(libc, LOWEST_ADDRESS + libc.sbrk(0), (int(os.environ.pop(_OWN_LIMIT)), hard))
    # Where even a mapped object is low, the machine has no high addresses.
    elif libc.sbrk(0) < LOWEST_ADDRESS <= id(libc):
        # Under a soft limit of 0, Linux refuses `brk` but allows `mmap`, which malloc then uses.
        resource.setrlimit(resource.RLIMIT_DATA, (0, hard))
        _start_again(soft)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _start_again(own_limit: int) -> None:
    """Returns if it cannot, or if this kernel would refuse the new process all memory."""
    try:
        mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE).close()
        # As it was before Python set the locale in it.
        with open("/proc/self/environ", "rb") as file:
            entries = [each.partition(b"=") for each in file.read().split(b"\0")]
        environment = {name: value for name, _, value in entries if name}
        environment[_OWN_LIMIT.encode()] = b"%d" % own_limit
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    except OSError:
        return


def _move(libc: ctypes.PyDLL, start: int, limits: tuple[int, int]) -> None:
    """Makes the empty heap begin there, and lets it grow within these limits.

    To grow it that far would not do, since a limit on data counts the heap from its beginning.
    """
    with open("/proc/self/stat", "rb") as file:
        # By their numbers in proc(5).
        stat = dict(enumerate(file.read().rpartition(b")")[2].split(), 3))
    code_and_data = [int(stat[each]) for each in (26, 27, 45, 46)]
    stack = [int(stat[each]) for each in (28, 48, 49, 50, 51)]
    # A `prctl_mm_map` that keeps the auxiliary vector and the executable.
    layout = struct.pack("=12QIi", *code_and_data, start, start, *stack, 0, 0, -1)
    prctl, brk, word = libc.prctl, libc.brk, ctypes.c_size_t
    # This leaves malloc spare room, so that it does not touch the heap until libc knows its place.
    bytes(64 << 10)
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    if prctl(_PR_SET_MM, word(_PR_SET_MM_MAP), layout, word(len(layout)), word(0)) == 0:
        brk(word(start))


if any(each.endswith(_ENTRIES) for each in sys.orig_argv):
    _make_high()
