"""Copies bytes into a memfd.

Most of the cost is the kernel's work for each page: to allocate it, to map it in a reader, and to
free it. Huge pages save nearly all of that, and threads share the rest.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator

from gpud._system import memory
from gpud._system.datagrams import Fd
from gpud._system.memory import HUGE_PAGE_BYTES, libc

#: Short enough that Ctrl-C is noticed, and that the threads end together.
_SLICE_BYTES = 8 << 20
_THREADED_FROM_BYTES = 32 << 20
_MOST_THREADS = 4
#: Since Linux 5.14 and 6.1. The second works even where shared memory gets no huge pages by itself.
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25
#: A huge page takes a tenth of this, unless the kernel must compact memory for it, or a virtual
#: machine must get it back from its host. Small pages are then quicker.
_SLOW_SECONDS, _MOST_SLOW_SLICES = 0.002, 2
#: Files that follow each other this closely reuse the same huge pages, which are slow only once.
_IN_A_ROW_SECONDS = 0.5

#: The pieces that make up one slice of a file, each with its place in the file.
_Slice = list[tuple[int, memoryview]]

#: When threads last finished a file.
_last_filled = -math.inf


def write_at(fd: Fd, left: memoryview, at: int) -> None:
    """Writes with `pwrite`, so a lack of memory is an error. A mapping would get SIGBUS."""
    while left:
        written = os.pwrite(fd.fileno(), left[:_SLICE_BYTES], at)
        left, at = left[written:], at + written


def write_with_threads(fd: Fd, parts: Iterable[memoryview], nbytes: int) -> None:
    """Fills an empty memfd with these parts, which have `nbytes` in all."""
    global _last_filled
    left = _slices(parts)
    if nbytes >= _THREADED_FROM_BYTES:
        os.ftruncate(fd.fileno(), nbytes)
        is_in_a_row = time.monotonic() - _last_filled < _IN_A_ROW_SECONDS
        _Team(left, math.inf if is_in_a_row else _MOST_SLOW_SLICES).work(fd)
        _last_filled = time.monotonic()
    # Whatever stopped a thread happens again here, where it is raised.
    for pieces in list(left.values()):
        _write(fd, pieces)


def _slices(parts: Iterable[memoryview]) -> dict[int, _Slice]:
    """The file's slices, by where they start."""
    slices: dict[int, _Slice] = {}
    at = 0
    for part in parts:
        while part:
            lead = at % _SLICE_BYTES
            piece, part = part[: _SLICE_BYTES - lead], part[_SLICE_BYTES - lead :]
            slices.setdefault(at - lead, []).append((at, piece))
            at += len(piece)
    return slices


def _write(fd: Fd, pieces: _Slice) -> None:
    for at, piece in pieces:
        write_at(fd, piece, at)


class _Team:
    """Threads that write slices, and remove each from `left` once it is whole.

    The caller only waits for them, so no Ctrl-C can leave a mapping behind.
    """

    def __init__(self, left: dict[int, _Slice], patience: float) -> None:
        self._left = left
        self._starts: Iterator[int] = iter(list(left))
        #: How many more slices may be slow to get huge pages, before the rest take small ones.
        self._patience = patience

    def work(self, fd: Fd) -> None:
        threads = []
        try:
            with contextlib.suppress(RuntimeError):
                for number in range(min(len(os.sched_getaffinity(0)), _MOST_THREADS)):
                    # Each gets its own descriptor, since a second Ctrl-C can leave it running.
                    own = Fd(os.dup(fd.fileno()))
                    thread = threading.Thread(target=self._take_slices, args=(own, number == 0))
                    thread.start()
                    threads.append(thread)
            for thread in threads:
                thread.join()
        finally:
            list(self._starts)
            for thread in threads:
                thread.join()

    def _take_slices(self, fd: Fd, is_first: bool) -> None:
        """Goes on until anything fails, as on a lack of memory or a kernel before 5.14."""
        with contextlib.suppress(OSError, MemoryError), contextlib.closing(fd):
            for start in self._starts:
                # Small pages fill faster by `pwrite`, but the kernel runs only one at a time.
                if is_first and self._patience <= 0:
                    _write(fd, self._left[start])
                else:
                    self._copy(fd, start, self._left[start])
                del self._left[start]

    def _copy(self, fd: Fd, start: int, pieces: _Slice) -> None:
        length = pieces[-1][0] + len(pieces[-1][1]) - start
        with memory.map_file(fd.fileno(), length, start, is_shared=True) as pages:
            address = memory.address(pages)
            if self._patience > 0 and length >= HUGE_PAGE_BYTES:
                self._make_huge(fd, start, address, length - length % HUGE_PAGE_BYTES)
            # This fails on a lack of memory, where the copy would get SIGBUS.
            if code := _advise(address, length, _MADV_POPULATE_WRITE):
                raise OSError(code, os.strerror(code))
            for at, piece in pieces:
                ctypes.memmove(address + at - start, memory.address(piece), len(piece))

    def _make_huge(self, fd: Fd, start: int, address: int, length: int) -> None:
        # The kernel collapses no stretch that is empty.
        for at in range(start, start + length, HUGE_PAGE_BYTES):
            os.pwrite(fd.fileno(), b"\0", at)
        began = time.thread_time()
        # A refusal can follow a long search through fragmented memory, so one is enough.
        if _advise(address, length, _MADV_COLLAPSE) not in (0, errno.EAGAIN):
            self._patience = 0
        elif time.thread_time() - began > _SLOW_SECONDS * length / HUGE_PAGE_BYTES:
            self._patience -= 1


def _advise(address: int, length: int, advice: int) -> int:
    """The error's number, or 0."""
    failed = libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)
    return (ctypes.get_errno() or errno.EINVAL) if failed else 0
