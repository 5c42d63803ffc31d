"""Tells whether memory has been written to, without reading it where the kernel can say.

Linux 6.7 and later note each page that is written after userfaultfd has protected it. Elsewhere,
and where a sandbox forbids that call, the memory is read for a checksum.
"""

from __future__ import annotations

import array
import contextlib
import fcntl
import functools
import mmap
import os
import struct
import threading
import weakref
import zlib

from gpud._system import memory

#: Below this, a checksum costs less than protecting the pages.
_WATCHED_BYTES = 512 << 10
#: Up to this, a copy costs less than a checksum.
_COPIED_BYTES = 1 << 10

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API, _WP_UNPOPULATED, _WP_ASYNC = 1, 0xAA, 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_REGISTER_WP, _PROTECT = 2, 1
_PAGEMAP_SCAN, _MUST_BE_REGISTERED = 0xC0606610, 2
_WRITTEN, _OF_A_FILE = 2, 4
#: The last bytes of the page map's entries for a file's pages, and for those not yet touched.
_NOT_COPIES = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)


@functools.cache
def _kernel() -> tuple[int, int] | None:
    """This process's userfaultfd and page map."""
    if (call := _USERFAULTFD.get(os.uname().machine)) is None:
        return None
    if (faults := memory.libc.syscall(call, os.O_CLOEXEC | _USER_MODE_ONLY)) < 0:
        return None
    try:
        fcntl.ioctl(faults, _UFFDIO_API, struct.pack("3Q", _API, _WP_UNPOPULATED | _WP_ASYNC, 0))
        return faults, os.open("/proc/self/pagemap", os.O_RDONLY | os.O_CLOEXEC)
    except OSError:
        os.close(faults)
        return None


def are_tracked() -> bool:
    return _kernel() is not None


class _Pages:
    """Whole pages that nothing had written to when they were last looked at."""

    def __init__(self, start: int, end: int, kernel: tuple[int, int]) -> None:
        self.start, self.end = start, end
        self._faults, self._map = kernel
        #: A checksum of them, and the bytes before them with which it began.
        self.checksum: int | None = None
        self.head = b""

    def are_written(self) -> bool:
        try:
            return self._have(_WRITTEN)
        except OSError:  # they have been unmapped since
            return True

    def protect(self) -> None:
        span = self.start, self.end - self.start
        fcntl.ioctl(self._faults, _UFFDIO_REGISTER, struct.pack("4Q", *span, _REGISTER_WP, 0))
        if self._have(_OF_A_FILE) and _is_shared(self.start):
            raise OSError("another process can write to these pages")
        fcntl.ioctl(self._faults, _UFFDIO_WRITEPROTECT, struct.pack("3Q", *span, _PROTECT))

    def _have(self, kind: int) -> bool:
        found = array.array("Q", bytes(24))
        place = self.start, self.end, 0, found.buffer_info()[0], 1, 1
        question = array.array("Q", (96, _MUST_BE_REGISTERED, *place, 0, kind, 0, kind))
        return bool(fcntl.ioctl(self._map, _PAGEMAP_SCAN, question))


def _is_shared(address: int) -> bool:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, access, _ = line.split(b" ", 2)
            if address < int(span.partition(b"-")[2], 16):
                return access.endswith(b"s")
    return True


_clean: weakref.WeakValueDictionary[tuple[int, int], _Pages] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _watch(view: memoryview) -> tuple[_Pages, memoryview, memoryview, memoryview] | None:
    """The whole pages of a view, and the view split at their ends. A write makes new `_Pages`."""
    if len(view) < _WATCHED_BYTES or (kernel := _kernel()) is None:
        return None
    address = memory.address(view)
    start, end = address + -address % mmap.PAGESIZE, (address + len(view)) & -mmap.PAGESIZE
    with _lock:
        if (pages := _clean.get((start, end))) is None or pages.are_written():
            # Protecting these again would hide the write from others that share them.
            for key, other in list(_clean.items()):
                if other.start < end and start < other.end and other.are_written():
                    del _clean[key]
            pages = _Pages(start, end, kernel)
            try:
                pages.protect()
            except OSError:
                return None
            _clean[start, end] = pages
    first, last = start - address, end - address
    return pages, view[:first], view[first:last], view[last:]


def stamp(view: memoryview, is_watchable: bool = True) -> object:
    """A value that differs once the bytes do. It may also differ if they are written again."""
    if len(view) <= _COPIED_BYTES:
        return bytes(view)
    if not is_watchable or (watched := _watch(view)) is None:
        return zlib.crc32(view)
    pages, head, _, tail = watched
    return pages, zlib.crc32(head), zlib.crc32(tail)


def checksum(view: memoryview, keep: list[object] | None = None) -> int:
    """With `keep`, it is quick to take again while that lives and the bytes are not written."""
    if keep is None or (watched := _watch(view)) is None:
        return zlib.crc32(view)
    pages, head, middle, tail = watched
    keep.append(pages)
    if pages.checksum is None or pages.head != head:
        pages.head, pages.checksum = bytes(head), zlib.crc32(middle, zlib.crc32(head))
    return zlib.crc32(tail, pages.checksum)


#: By the address of a private mapping's bytes, the same bytes of its sealed file.
originals: weakref.WeakValueDictionary[int, memoryview] = weakref.WeakValueDictionary()


def is_as_mapped(address: int, nbytes: int) -> bool:
    """Whether a private mapping still shows its file. A page that is written becomes a copy."""
    first, last = address // mmap.PAGESIZE, (address + nbytes - 1) // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            entries = os.pread(pagemap.fileno(), size := (last + 1 - first) * 8, first * 8)
    except OSError:  # some sandboxes have no page map
        return False
    return len(entries) == size and not entries[7::8].translate(None, _NOT_COPIES)


def _after_fork() -> None:
    """A child's pages are not protected, and the descriptors still stand for its parent."""
    global _lock
    _lock = threading.RLock()
    for fd in (_kernel.cache_info().currsize and _kernel()) or ():
        with contextlib.suppress(OSError):
            os.close(fd)
    _kernel.cache_clear()
    _clean.clear()


os.register_at_fork(after_in_child=_after_fork)
