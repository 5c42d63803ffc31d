"""Keeps memory that is mapped from a file as a mapping of that file, with any pages that differ.

A copy would cost the snapshot its whole size, and come back as private memory.
"""

from __future__ import annotations

import bisect
import contextlib
import mmap
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpud._pickling.way import Way
from gpud._snapshot import archive
from gpud._snapshot.files import MOST_FILES, Held
from gpud._system import filling, memory, proc
from gpud._system.datagrams import Fd

_PAGE, _LARGE = mmap.PAGESIZE, 16 << 20
#: How many entries of /proc/self/pagemap to read at a time.
_PAGES_AT_ONCE = 1 << 16
#: Marks the top byte of an entry whose page is swapped out, or is present and not the file's.
_IS_PRIVATE = bytes(bool(top & 0x40 or top & 0xA0 == 0x80) for top in range(256))


class Stretch(NamedTuple):
    """Adjacent mappings of one file."""

    start: int
    end: int
    offset: int
    #: Whether writes reach the file.
    is_shared: bool
    is_writable: bool
    inode: int
    name: bytes

    @property
    def is_deleted(self) -> bool:
        return self.name.endswith(b" (deleted)")


class Mappings:
    """The mapped files of this process, as they are while one snapshot is taken."""

    def __init__(self, held: Held) -> None:
        self._held = held
        self._stretches: list[Stretch] = []
        for each in proc.mappings():
            if not each.inode:
                continue
            is_writable = b"w" in each.access
            facts = is_writable and b"s" in each.access, is_writable, each.inode, each.name
            new = Stretch(each.start, each.end, each.offset, *facts)
            last = self._stretches[-1] if self._stretches else None
            is_adjacent = last and last.end == new.start and last[3:] == new[3:]
            if last and is_adjacent and last.start - last.offset == new.start - new.offset:
                new = self._stretches.pop()._replace(end=new.end)
            self._stretches.append(new)
        self._copies: dict[Stretch, tuple[Fd, int]] = {}
        self._files: dict[Stretch, int | None] = {}

    def find(self, address: int, nbytes: int, is_mmap: bool = False) -> tuple[Stretch, int] | None:
        """The stretch that has these bytes and its file's number, if that file can be held."""
        at = bisect.bisect_right(self._stretches, address, key=lambda each: each.start) - 1
        if at < 0 or not nbytes or address + nbytes > (stretch := self._stretches[at]).end:
            return None
        is_passing = stretch.is_deleted or stretch.name.startswith(b"/dev/shm/torch_")
        if stretch.is_shared and is_passing and not is_mmap:
            # A loader's processes send each batch in such a file, and none of them is left.
            return None
        is_checkpoint = self._held.form.file is not None
        if is_checkpoint and stretch.is_writable and not (stretch.is_shared or is_mmap):
            # Such as weights or a handle: the learner's own data, which only began as a file's.
            return None
        if stretch not in self._files:
            self._files[stretch] = self._hold(stretch)
        if self._files[stretch] is None and stretch.is_deleted and not stretch.is_shared:
            return self._write_again(stretch, address, nbytes)
        number = self._files[stretch]
        return None if number is None else (stretch, number)

    def _write_again(
        self, stretch: Stretch, address: int, nbytes: int
    ) -> tuple[Stretch, int] | None:
        """Puts bytes whose file has been replaced in a file with no name, in the same folder."""
        folder = os.path.dirname(stretch.name)
        if stretch.end - stretch.start < _LARGE or stretch.name.startswith(b"/memfd:"):
            return None
        try:
            if stretch not in self._copies:
                file = Fd(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600))
                os.ftruncate(file.fileno(), stretch.offset + stretch.end - stretch.start)
                self._copies[stretch] = file, self._held.hold(f"/proc/self/fd/{file.fileno()}")
            file, number = self._copies[stretch]
            at = stretch.offset + address - stretch.start
            filling.write_at(file, memory.view(address, nbytes, None), at)
        except (OSError, TypeError):
            return None
        return stretch._replace(is_writable=False), number

    def _hold(self, stretch: Stretch) -> int | None:
        # Open files need the rest of the room more, since they cannot be copied.
        if not stretch.is_shared and len(self._held.fds) >= MOST_FILES * 3 // 4:
            return None
        for path in _paths(stretch):
            with contextlib.suppress(OSError):
                facts = os.stat(path)
                if facts.st_ino == stretch.inode and stat.S_ISREG(facts.st_mode):
                    try:
                        return self._held.hold(path)
                    except TypeError:
                        if stretch.is_shared:
                            raise
                        return None
        if stretch.is_shared and not stretch.is_deleted:
            raise TypeError(f"its writes go to {os.fsdecode(stretch.name)}, which cannot be found")
        return None

    def of_mmap(self, obj: mmap.mmap) -> Way:
        if obj.closed:
            return Way((_closed_mmap, ()))
        with memoryview(obj) as view:
            address, is_read_only = memory.address(view), view.readonly
        if (found := self.find(address, len(obj), is_mmap=True)) is None:
            return Way((_anonymous, (obj[:], obj.tell())))
        stretch, number = found
        access = mmap.ACCESS_WRITE if stretch.is_shared else mmap.ACCESS_COPY
        pages = changed_pages(stretch, address, address + len(obj))
        changed = [(at - address, obj[at - address : end - address]) for at, end in pages]
        offset = stretch.offset + address - stretch.start
        use(self._held, number, stretch, address, address + len(obj), pages)
        layout = offset, len(obj), mmap.ACCESS_READ if is_read_only else access
        return Way((_mmap, (number, *layout, changed, obj.tell())))


def use(
    held: Held, number: int, stretch: Stretch, start: int, end: int, changed: list[tuple[int, int]]
) -> None:
    """Notes that the file must supply what lies between these addresses and has not changed."""
    edges = [start, *(edge for pages in changed for edge in pages), end]
    edges = [stretch.offset + each - stretch.start for each in edges]
    access = os.O_RDWR if stretch.is_shared else os.O_RDONLY
    held.use(number, access, list(zip(edges[::2], edges[1::2], strict=True)))


def _paths(stretch: Stretch) -> Iterator[str]:
    yield os.fsdecode(stretch.name)
    # A file that has been deleted or replaced can still be reached through a descriptor.
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.fsencode(os.readlink(f"/proc/self/fd/{fd}")) == stretch.name:
                yield f"/proc/self/fd/{fd}"


def changed_pages(stretch: Stretch, start: int, end: int) -> list[tuple[int, int]]:
    """The ranges of addresses between these two that may no longer hold the file's bytes."""
    if stretch.is_shared or not stretch.is_writable:
        return []
    found = []
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for first in range(start // _PAGE, last := -(-end // _PAGE), _PAGES_AT_ONCE):
                count = min(_PAGES_AT_ONCE, last - first)
                marks = os.pread(pagemap.fileno(), 8 * count, 8 * first)[7::8]
                for run in re.finditer(b"\1+", marks.translate(_IS_PRIVATE).ljust(count, b"\1")):
                    low, high = ((first + each) * _PAGE for each in run.span())
                    found.append((max(low, start), min(high, end)))
    except OSError:  # some sandboxes have no pagemap
        return [(start, end)]
    return found


def _mmap(number: int, offset: int, length: int, access: int, changed: Any, place: int) -> Any:
    source = archive.current()
    if source.is_trial and access == mmap.ACCESS_WRITE:
        access = mmap.ACCESS_COPY
    file = source.open(number, os.O_RDWR if access == mmap.ACCESS_WRITE else os.O_RDONLY)
    mapped = mmap.mmap(file.fileno(), length, access=access, offset=offset)
    for at, data in changed:
        mapped[at : at + len(data)] = data
    mapped.seek(place)
    return mapped


def _anonymous(data: bytes, place: int) -> Any:
    mapped = mmap.mmap(-1, len(data))
    mapped[:] = data
    mapped.seek(place)
    return mapped


def _closed_mmap() -> Any:
    with mmap.mmap(-1, 1) as mapped:
        return mapped
