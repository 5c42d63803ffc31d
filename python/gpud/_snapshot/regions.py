"""Saves the bytes of tensors and arrays. Those that share memory share it afterwards."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpud._adapters import Recipe
from gpud._snapshot import archive, mappings
from gpud._snapshot.archive import Piece
from gpud._snapshot.files import Held
from gpud._snapshot.mappings import Mappings, Stretch
from gpud._system import memory
from gpud._system.memfds import Bytes

Content = Callable[[], Iterable[Bytes]]

_LARGE = 16 << 20
_ZEROS = bytes(64 << 10)


class Span(Recipe):
    """The bytes of one storage or array. It is saved as a call of `load` with its number."""

    def __init__(
        self, load: Any, number: int, owner: Any, address: int, nbytes: int, content: Content | None
    ) -> None:
        super().__init__(load, (number,))
        self.number, self.owner, self.address, self.nbytes = number, owner, address, nbytes
        #: Reads memory that is not the host's.
        self.content = content
        #: The stretch that it is in and that file's number, if it is mapped from a file.
        self.file: tuple[Stretch, int] | None = None


class Regions:
    def __init__(self, mapped: Mappings) -> None:
        self._mapped, self._count = mapped, 0

    def add(
        self, load: Any, owner: Any, address: int, nbytes: int, content: Content | None = None
    ) -> Span:
        self._count += 1
        span = Span(load, self._count, owner, address, nbytes, content)
        span.file = None if content else self._mapped.find(address, nbytes)
        return span


def lay_out(spans: Iterable[Span], held: Held) -> tuple[dict[str, Any], list[Piece]]:
    """The entries of the archive's index that say where these spans are, and its pieces."""
    located: dict[int, tuple[int, int, int, bool]] = {}
    mapped: dict[int, tuple[Any, ...]] = {}
    pieces: list[Piece] = []
    for group in _groups(spans):
        first, end = group[0], max(each.address + each.nbytes for each in group)
        start, ranges = first.address, [(first.address, end)]
        if first.file:
            stretch, number = first.file
            start, ranges = stretch.start, mappings.changed_pages(stretch, start, end)
            mappings.use(held, number, stretch, first.address, end, ranges)
            changed = [(low - start, high - start) for low, high in ranges]
            mapped[len(pieces)] = number, stretch.offset, end - start, stretch.is_shared, changed
        elif not first.content and (written := _mostly_zeros(start, end)) is not None:
            ranges = written
            changed = [(low - start, high - start) for low, high in ranges]
            mapped[len(pieces)] = None, 0, end - start, False, changed
        is_alone = len(group) == 1 and len(pieces) not in mapped
        for each in group:
            located[each.number] = len(pieces), each.address - start, each.nbytes, is_alone
        content = first.content() if first.content else _contents(ranges, group)
        pieces.append(Piece(sum(high - low for low, high in ranges), content))
    return {"spans": located, "mapped": mapped}, pieces


def _mostly_zeros(start: int, end: int) -> list[tuple[int, int]] | None:
    """The ranges that are not zero, if the rest is much. Memory that was never written is free."""
    if end - start < _LARGE:
        return None
    ranges: list[tuple[int, int]] = []
    for low in range(start, end, len(_ZEROS)):
        high = min(low + len(_ZEROS), end)
        if memory.libc.memcmp(ctypes.c_void_p(low), _ZEROS, ctypes.c_size_t(high - low)):
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == low else low, high))
    return ranges if end - start - sum(high - low for low, high in ranges) >= _LARGE // 2 else None


def _contents(ranges: list[tuple[int, int]], owner: object) -> Iterator[memoryview]:
    return (memory.view(low, high - low, owner) for low, high in ranges if high > low)


def _groups(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Spans go together if they overlap, or are in one mapping of a file."""
    group: list[Span] = []
    end = 0
    for span in sorted(spans, key=lambda each: each.address):
        if span.content or not span.nbytes:
            yield [span]
            continue
        if group and span.address >= end and not (span.file and span.file == group[0].file):
            yield group
            group = []
        group.append(span)
        end = max(end, span.address + span.nbytes)
    if group:
        yield group


def view(number: int) -> memoryview:
    """A span's restored bytes, within the memory that it shares."""
    source = archive.current()
    piece, offset, nbytes, _ = source.spans[number]
    if piece not in source.shared:
        mapped = source.index["mapped"].get(piece)
        source.shared[piece] = _map(piece, *mapped) if mapped else memoryview(source.read(piece))
    return source.shared[piece][offset : offset + nbytes]


def whole(number: int) -> bytearray:
    """A span that was a bytearray, which arrays and tensors may be views of."""
    data = view(number)
    return data.obj if type(data.obj) is bytearray else bytearray(data)


def _map(
    piece: int, number: int | None, offset: int, length: int, is_shared: bool, changed: Any
) -> memoryview:
    source = archive.current()
    if number is None:
        whole = memory.map_file(-1, length)
    else:
        whole = _map_file(number, offset, length, is_shared and not source.is_trial)
    at = 0
    for low, high in changed:
        source.read_into(whole[low:high], piece, at)
        at += high - low
    return whole


def _map_file(number: int, offset: int, length: int, is_shared: bool) -> memoryview:
    file = archive.current().open(number, os.O_RDWR if is_shared else os.O_RDONLY)
    if os.fstat(file.fileno()).st_size < offset + length:
        name = os.readlink(f"/proc/self/fd/{file.fileno()}")
        raise OSError(f"{name} has been cut short, and the learner has data mapped from it")
    # The descriptor is kept for the next snapshot, since the file may have no name any more.
    return memory.map_file(file.fileno(), length, offset, is_shared, keeps=file)
