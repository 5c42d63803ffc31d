"""Moves a fork server's memory into huge pages.

A fork copies an entry of the page table for every page, and an exit frees them again. After
importing torch that is some 90,000 entries, twice for each worker. A write in a worker still
copies only 4 KiB.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Iterator

from gpud._system import memory, proc

_HUGE = memory.HUGE_PAGE_BYTES
_PAGES = _HUGE // mmap.PAGESIZE


def _anonymous_stretches() -> Iterator[int]:
    """The address of each aligned stretch of private memory that could be one huge page."""
    for start, end, access, _, _, name in proc.mappings():
        if access == b"rw-p" and name in (b"", b"[heap]"):
            yield from range(start + -start % _HUGE, end - _HUGE + 1, _HUGE)


def collapse() -> None:
    """Asks the kernel for huge pages. Where it cannot give them, nothing changes."""
    resident, length = ctypes.create_string_buffer(_PAGES), ctypes.c_size_t(_HUGE)
    with contextlib.suppress(OSError):
        for address in _anonymous_stretches():
            is_mapped = memory.libc.mincore(ctypes.c_void_p(address), length, resident) == 0
            # A stretch that is mostly untouched, such as a thread's stack, would grow.
            if is_mapped and resident.raw.count(0) <= _PAGES // 8:
                # Unlike MADV_HUGEPAGE, this leaves no advice behind for a worker to inherit.
                memory.advise(address, _HUGE, memory.MADV_COLLAPSE)
