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
from gpud._system.memory import HUGE_PAGE_BYTES

#: Short enough that Ctrl-C is noticed, and that the threads end together.
_SLICE_BYTES = 8 << 20
_THREADED_FROM_BYTES = 32 << 20
#: Small pages cost more through a mapping than by `pwrite`, so threads gain on them only from here.
_SMALL_PAGES_THREADED_FROM_BYTES = 128 << 20
_MOST_THREADS = 4
#: A shorter piece is copied sooner than the GIL is handed over.
_UNLOCKED_FROM_BYTES = 256 << 10
#: About what a huge page saves over small ones. Getting one takes a fifth of this, or several times
#: this if the kernel must compact memory, or a virtual machine must get it back from its host.
_SAVED_SECONDS = 0.001
#: What a file may lose to slow huge pages, before the rest of it takes small ones.
_STAKE_SECONDS = 0.001
#: With this much saved, a whole slice's huge pages are asked for in one call, which costs less.
_AMPLE_SECONDS = 0.008

#: The pieces that make up one slice of a file, each with its place in the file.
_Slice = list[tuple[int, memoryview]]


def write_at(fd: Fd, left: memoryview, at: int) -> None:
    """Writes with `pwrite`, so a lack of memory is an error. A mapping would get SIGBUS."""
    while left:
        written = os.pwrite(fd.fileno(), left[:_SLICE_BYTES], at)
        left, at = left[written:], at + written


def write_with_threads(fd: Fd, parts: Iterable[memoryview], nbytes: int) -> None:
    """Fills an empty memfd with these parts, which have `nbytes` in all."""
    left = _slices(parts)
    if nbytes >= _THREADED_FROM_BYTES:
        os.ftruncate(fd.fileno(), nbytes)
        _Team(left).work(fd)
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

    def __init__(self, left: dict[int, _Slice]) -> None:
        self._left = left
        self._starts: Iterator[int] = iter(list(left))
        self._is_large = len(left) * _SLICE_BYTES >= _SMALL_PAGES_THREADED_FROM_BYTES
        #: The stake, plus the seconds that huge pages have saved. They are taken while it lasts.
        self._credit = _STAKE_SECONDS

    def work(self, fd: Fd) -> None:
        threads = []
        try:
            with contextlib.suppress(RuntimeError, OSError):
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
                # The kernel runs only one `pwrite` at a time, so other threads need a mapping.
                maps_small_pages = self._is_large and not is_first
                pieces = self._left[start]
                if not self._copy(fd, start, pieces, maps_small_pages):
                    _write(fd, pieces)
                del self._left[start]
                if self._credit <= 0 and not (is_first or self._is_large):
                    break

    def _copy(self, fd: Fd, start: int, pieces: _Slice, maps_small_pages: bool) -> bool:
        """Writes a slice through a mapping. False if it leaves the slice to `pwrite`."""
        if self._credit <= 0 and not maps_small_pages:
            return False
        length = pieces[-1][0] + len(pieces[-1][1]) - start
        with memory.map_file(fd.fileno(), length, start, is_shared=True) as pages:
            address = memory.address(pages)
            self._make_huge(fd, start, address, length - length % HUGE_PAGE_BYTES)
            if self._credit <= 0 and not maps_small_pages:
                return False
            # This fails on a lack of memory, where the copy would get SIGBUS.
            if code := memory.advise(address, length, memory.MADV_POPULATE_WRITE):
                raise OSError(code, os.strerror(code))
            for at, piece in pieces:
                if len(piece) < _UNLOCKED_FROM_BYTES:
                    pages[at - start : at - start + len(piece)] = piece
                else:
                    ctypes.memmove(address + at - start, memory.address(piece), len(piece))
        return True

    def _make_huge(self, fd: Fd, start: int, address: int, length: int) -> None:
        done = 0
        while done < length and self._credit > 0:
            step = length - done if self._credit > _AMPLE_SECONDS else HUGE_PAGE_BYTES
            places = range(start + done, start + done + step, HUGE_PAGE_BYTES)
            # The kernel collapses no stretch that is empty.
            for at in places:
                os.pwrite(fd.fileno(), b"\0", at)
            began = time.thread_time()
            # This works even where shared memory gets no huge pages by itself.
            # A refusal can follow a long search through fragmented memory, so one is enough.
            if memory.advise(address + done, step, memory.MADV_COLLAPSE) not in (0, errno.EAGAIN):
                self._credit = -math.inf
            gain = len(places) * _SAVED_SECONDS - (time.thread_time() - began)
            self._credit += gain
            done += step
