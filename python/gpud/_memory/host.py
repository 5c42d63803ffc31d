"""Finds the bytes of host tensors that do not count toward the worker's memory."""

from __future__ import annotations

import bisect
import ctypes
import mmap

from gpud._memory.storages import Span
from gpud._system import proc
from gpud._system.memory import libc

#: Smaller storages share their pages with other things.
_PAGED_BYTES = 256 << 10


def uncharged(spans: list[Span]) -> int:
    """The bytes that cost the learner nothing: those of handles and files, and unwritten ones."""
    files = [(each.start, each.end) for each in proc.mappings() if each.inode]
    starts, total = [start for start, _ in files], 0
    for span in spans:
        at = bisect.bisect_right(starts, span.address) - 1
        if at >= 0 and span.address < files[at][1]:
            total += span.nbytes
        elif span.nbytes >= _PAGED_BYTES:
            total += _untouched(span)
    return total


def _untouched(span: Span) -> int:
    start = span.address + -span.address % mmap.PAGESIZE
    pages = (span.address + span.nbytes - start) // mmap.PAGESIZE
    resident = ctypes.create_string_buffer(pages)
    failed = libc.mincore(ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE), resident)
    return 0 if failed else resident.raw.count(0) * mmap.PAGESIZE
