"""Sends memory that is a shared mapping of a file as that file, so that writes reach both sides."""

from __future__ import annotations

import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpud._adapters import Recipe
from gpud._adapters.protocols import Pickler
from gpud._system import memory, proc
from gpud._system.datagrams import Fd
from gpud._system.errors import TransferError

#: The bit of an entry in /proc/self/pagemap that says that the page is a file's.
_FILE_PAGE = 1 << 61


class Mapped(NamedTuple):
    start: int
    end: int
    path: bytes
    inode: int
    offset: int
    is_writable: bool


#: For each owner of memory, its mapping or None. Reading the process's mappings takes long.
_known: weakref.WeakKeyDictionary[Any, Mapped | None] = weakref.WeakKeyDictionary()


def find(owner: Any, address: int, nbytes: int, pickler: Pickler) -> tuple[Recipe, int] | None:
    """The `mmap` that `owner`'s bytes are in, and their place. None if they should be copied."""
    # A shared value is stored for later, and its writes stay private.
    if not (nbytes and pickler.maps_files):
        return None
    mapped = _known[owner] = _look_up(owner, address, nbytes, pickler)
    if mapped is None:
        return None
    if (key := (__name__, mapped)) not in pickler.scratch:
        pickler.scratch[key] = _recipe(mapped)
    return (pickler.scratch[key], address - mapped.start) if pickler.scratch[key] else None


def has(address: int) -> bool:
    """Whether `find` would send the memory there as a file."""
    mappings = _shared_mappings() if may_be_a_files(address) else ()
    return any(each.start <= address < each.end and _recipe(each) for each in mappings)


def note_private(owner: Any) -> None:
    _known[owner] = None


def _look_up(owner: Any, address: int, nbytes: int, pickler: Pickler) -> Mapped | None:
    # An `mmap` that has been resized may have moved.
    known = _known.get(owner, owner)
    if known is None or (known is not owner and known.start <= address <= known.end - nbytes):
        return known
    if __name__ not in pickler.scratch:
        if not may_be_a_files(address):
            return None
        pickler.scratch[__name__] = _shared_mappings()
    found: list[Mapped] = pickler.scratch[__name__]
    return next((each for each in found if each.start <= address <= each.end - nbytes), None)


def may_be_a_files(address: int) -> bool:
    # The kernel describes only a page that is in memory.
    memory.view(address, 1, None)[0]
    try:
        pagemap = Fd(os.open("/proc/self/pagemap", os.O_RDONLY))
        entry = os.pread(pagemap.fileno(), 8, address // mmap.PAGESIZE * 8)
    except OSError:  # some sandboxes have no pagemap
        return True
    flags = int.from_bytes(entry, "little")
    return bool(flags & _FILE_PAGE or not flags >> 63)


def _shared_mappings() -> list[Mapped]:
    found: list[Mapped] = []
    for each in proc.mappings():
        if each.inode and b"s" in each.access and not each.name.endswith(b" (deleted)"):
            new = Mapped(*each[:2], each.name, each.inode, each.offset, b"w" in each.access)
            # `madvise` splits a mapping.
            if found and found[-1].end == new.start and found[-1].inode == new.inode:
                last = found[-1]
                if last.start - last.offset == new.start - new.offset and last[-1] == new[-1]:
                    new = found.pop()._replace(end=new.end)
            found.append(new)
    return found


def _recipe(mapped: Mapped) -> Recipe | None:
    """None if no name leads to the file."""
    for path in _names(mapped):
        try:
            facts = os.stat(path)
        except OSError:
            continue
        if facts.st_ino == mapped.inode and stat.S_ISREG(facts.st_mode):
            length = min(mapped.end - mapped.start, facts.st_size - mapped.offset)
            return Recipe(_map, (path, mapped.inode, mapped.offset, length, mapped.is_writable))
    return None


def _names(mapped: Mapped) -> Iterator[bytes]:
    yield mapped.path
    # It may have been renamed since it was looked up.
    yield from (each.path for each in _shared_mappings() if each.start == mapped.start)


def _map(path: bytes, inode: int, offset: int, length: int, is_writable: bool) -> mmap.mmap:
    with open(path, "r+b" if is_writable else "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_ino != inode:
            name = os.fsdecode(path)
            raise TransferError(f"{name} has been replaced since it was mapped", "map it again")
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        return mmap.mmap(file.fileno(), length, access=access, offset=offset)


def reduce_mmap(mapped: mmap.mmap, pickler: Pickler) -> Any:
    with memoryview(mapped) as view:
        found = find(mapped, memory.address(view), len(view), pickler)
    if found is None or found[1]:
        raise TypeError("only a shared mapping of a file that has a name can be sent")
    path, inode, offset, _, is_writable = found[0].reduced[1]
    make = _map, (path, inode, offset, len(mapped), is_writable)
    return *make, mapped.tell(), None, None, mmap.mmap.seek
