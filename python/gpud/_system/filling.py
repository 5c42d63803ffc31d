"""Copies bytes into a memfd. Most of the cost is allocating pages, which threads can share."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Iterator

from gpud._system.datagrams import Fd
from gpud._system.memory import libc

#: Short enough that Ctrl-C is noticed, and that the threads end together.
_SLICE_BYTES = 8 << 20
_SHARED_FROM_BYTES = 128 << 20
_MOST_HELPERS = 3
_MADV_POPULATE_WRITE = 23


def write_at(fd: Fd, left: memoryview, at: int) -> None:
    """Writes with `pwrite`, so a lack of memory is an error. A mapping would get SIGBUS."""
    while left:
        written = os.pwrite(fd.fileno(), left[:_SLICE_BYTES], at)
        left, at = left[written:], at + written


def write_with_threads(fd: Fd, data: memoryview, at: int) -> None:
    """Appends the data. The kernel runs one write at a time, so helpers use mappings."""
    count = min(len(os.sched_getaffinity(0)) - 1, _MOST_HELPERS)
    if len(data) < _SHARED_FROM_BYTES or not count:
        write_at(fd, data, at)
        return
    os.ftruncate(fd.fileno(), at + len(data))
    starts = range(0, len(data), _SLICE_BYTES)
    waiting, done = iter(starts), set[int]()
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):
            for _ in range(count):
                # Each thread gets its own descriptor, since a second Ctrl-C can leave it running.
                own = Fd(os.dup(fd.fileno()))
                helper = threading.Thread(target=_help, args=(own, data, at, waiting, done))
                helper.start()
                helpers.append(helper)
        for start in waiting:
            write_at(fd, data[start : start + _SLICE_BYTES], at + start)
            done.add(start)
    finally:
        list(waiting)
        for helper in helpers:
            helper.join()
    for start in set(starts) - done:
        write_at(fd, data[start : start + _SLICE_BYTES], at + start)


def _help(fd: Fd, data: memoryview, at: int, waiting: Iterator[int], done: set[int]) -> None:
    """Copies slices until anything fails, as on a lack of memory or a kernel before 5.14."""
    with contextlib.suppress(OSError, MemoryError), contextlib.closing(fd):
        for start in waiting:
            piece, lead = data[start : start + _SLICE_BYTES], (at + start) % mmap.PAGESIZE
            with mmap.mmap(fd.fileno(), lead + len(piece), offset=at + start - lead) as pages:
                address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
                if libc.madvise(address, ctypes.c_size_t(len(pages)), _MADV_POPULATE_WRITE):
                    return
                pages[lead:] = piece
            done.add(start)
