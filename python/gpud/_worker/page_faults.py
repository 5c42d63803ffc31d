"""Lets a spare worker take, while it waits, the page faults that its start would otherwise take.

A fork shares the server's pages until it writes to them, and maps libraries anew as it runs them.
All of a server's workers need much the same pages. So the first to answer a call notes which it
has, and later ones ask the kernel for those ahead. That changes no byte of their memory.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import select
import socket

from gpud._system import memory, proc

#: From the last byte of a page's entry in /proc/self/pagemap to its mark. That byte has 128 if the
#: page is there, 32 if it is a file's, and 1 if no other process maps it.
_IF_WRITTEN = bytes(byte & 0b10100001 == 0b10000001 for byte in range(256))
_IF_MAPPED = bytes(byte >> 7 for byte in range(256))
#: A little more than the start of a learner copies, and that of a notebook. A worker that is past
#: this was busy with something of its own, and others must not be charged for those pages.
LEARNER_BYTES, NOTEBOOK_BYTES = 24 << 20, 56 << 20

#: The server's private mappings: the address, the number of pages, and whether they can be written.
_spans: list[tuple[int, int, bool]] = []
#: Shared with workers until one has filled it: a byte that says so, and a mark for each page.
_marks: mmap.mmap | None = None
#: The arguments of each `madvise`.
_advice: list[tuple[int, int, int]] = []


def prepare() -> None:
    """In a fork server that has finished its imports."""
    global _marks
    if memory.advise(0, 0, memory.MADV_POPULATE_WRITE) != 0:
        return
    with contextlib.suppress(OSError):
        for start, end, access, _, inode, _ in proc.mappings():
            if access == b"rw-p" or (inode and access in (b"r--p", b"r-xp")):
                _spans.append((start, (end - start) // mmap.PAGESIZE, access == b"rw-p"))
        _marks = mmap.mmap(-1, 1 + sum(pages for _, pages, _ in _spans))


def learn() -> None:
    """In the server, before each fork: reads the marks, once a worker has left them."""
    global _marks
    if _marks is None or not _marks[0]:
        return
    with _marks:
        _marks.seek(1)
        for start, pages, is_writable in _spans:
            how = memory.MADV_POPULATE_WRITE if is_writable else memory.MADV_POPULATE_READ
            for first, end in (run.span() for run in re.finditer(b"\1+", _marks.read(pages))):
                _advice.append((start + first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE, how))
    _marks = None


def note(most_bytes: int = LEARNER_BYTES) -> None:
    """In a worker, at the end of a call. Only the first counts."""
    global _marks
    if _marks is None:
        return
    marks, _marks = _marks, None
    with marks, contextlib.suppress(OSError):
        if not marks[0] and (found := _read_marks(most_bytes)):
            marks[1:] = found
            marks[0] = 1


def _read_marks(most_bytes: int) -> bytes | None:
    found, written = [], 0
    with open("/proc/self/pagemap", "rb", 0) as pagemap:
        for start, pages, is_writable in _spans:
            entries = os.pread(pagemap.fileno(), 8 * pages, 8 * start // mmap.PAGESIZE)
            marks = entries[7::8].translate(_IF_WRITTEN if is_writable else _IF_MAPPED)
            found.append(marks.ljust(pages, b"\0"))
            written += marks.count(1) * mmap.PAGESIZE * is_writable
    return b"".join(found) if written <= most_bytes else None


def are_known() -> bool:
    return bool(_advice)


def take(unless_called: socket.socket) -> None:
    """In a spare worker. It stops as soon as a message arrives."""
    calling = select.poll()
    calling.register(unless_called, select.POLLIN)
    for count, arguments in enumerate(_advice):
        if count % 64 == 0 and calling.poll(0):
            return
        memory.advise(*arguments)
