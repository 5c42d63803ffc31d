"""Writes and reads a snapshot's memfd: a header, an index in built-in types, and the pieces."""

from __future__ import annotations

import os
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpud._system import memfds, memory
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError
from gpud._system.memfds import Bytes

FORMAT = 2
#: Device memory passes through the host in slices, and a cancellation is noticed between them.
SLICE_BYTES = 32 << 20

_MAGIC = b"gpudpark"
_HEADER = struct.Struct("<8sQQ")
#: Pieces are aligned as torch's tensors are, so that a trial can use them where they lie.
_ALIGNMENT = 64


class Piece(NamedTuple):
    nbytes: int
    content: Iterable[Bytes]


class Location(NamedTuple):
    """Where the bytes of a tensor's storage or of an array are."""

    piece: int
    offset: int
    nbytes: int
    #: Whether the piece is just these bytes, which nothing else uses.
    is_alone: bool


def write(index: dict[str, Any], pieces: Sequence[Piece], check: Callable[[], None]) -> Fd:
    """The sealed memfd. `check` may raise between slices."""
    head = pickle.dumps((index, [piece.nbytes for piece in pieces]), 5)
    head += bytes(-(_HEADER.size + len(head)) % _ALIGNMENT)
    total = _HEADER.size + len(head) + sum(piece.nbytes for piece in pieces)

    def slices() -> Iterator[Bytes]:
        yield _HEADER.pack(_MAGIC, FORMAT, len(head)) + head
        for piece in pieces:
            for part in (memoryview(each) for each in piece.content):
                yield from (part[at : at + SLICE_BYTES] for at in range(0, len(part), SLICE_BYTES))
            if piece is not pieces[-1] and (gap := -piece.nbytes % _ALIGNMENT):
                yield bytes(gap)

    return memfds.write(slices(), total, "gpud-snapshot", check)


class Reader:
    def __init__(
        self, memfd: Fd, files: Sequence[Fd], check: Callable[[], None], is_trial: bool = False
    ) -> None:
        self._fd, self._files, self.check = memfd, files, check
        #: A trial must change nothing outside its own process, and should take little memory.
        self.is_trial = is_trial
        header = os.pread(memfd.fileno(), _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        magic, self.format, length = _HEADER.unpack(header)
        if magic != _MAGIC or not 1 <= self.format <= FORMAT:
            found = f"has format {self.format}" if magic == _MAGIC else "is not one of gpud's"
            raise DaemonError(
                f"the snapshot {found}, and this release reads formats 1 to {FORMAT}",
                "install the release of gpud that parked the learner, and use it again",
            )
        self._whole = memory.map_file(memfd.fileno(), os.fstat(memfd.fileno()).st_size)
        self.index, self.sizes = pickle.loads(self._whole[_HEADER.size : _HEADER.size + length])
        self._offsets = [_HEADER.size + length]
        for size in self.sizes:
            gap = -size % _ALIGNMENT if self.format > 1 else 0
            self._offsets.append(self._offsets[-1] + size + gap)
        if self.format == 1:
            count = len(self.index["storages"])
            spans = {n: (n, 0, self.sizes[n], True) for n in range(count)}
            self.index |= {"spans": spans, "mapped": {}, "first_buffer": count}
        self.spans = {number: Location(*each) for number, each in self.index["spans"].items()}
        #: The memory of each piece that several objects share, once it has been restored.
        self.shared: dict[int, memoryview] = {}
        #: The object of each step that has been loaded.
        self.objects: list[Any] = []

    @property
    def descriptors(self) -> list[Fd]:
        return [self._fd, *self._files]

    def peek(self, piece: int) -> memoryview:
        """A piece where it lies. Only a trial may keep this, since it keeps the whole snapshot."""
        data = self._whole[self._offsets[piece] :][: self.sizes[piece]]
        if len(data) < self.sizes[piece]:
            raise EOFError("the snapshot is cut short")
        return data

    def read_into(self, target: memoryview, piece: int, start: int = 0) -> None:
        at = self._offsets[piece] + start
        while target:
            self.check()
            if not (count := os.preadv(self._fd.fileno(), [target[:SLICE_BYTES]], at)):
                raise EOFError("the snapshot is cut short")
            target, at = target[count:], at + count

    def read(self, piece: int) -> Bytes:
        if self.is_trial:
            return self.peek(piece)
        memory.require(self.sizes[piece])
        data = bytearray(self.sizes[piece])
        self.read_into(memoryview(data), piece)
        return data

    def open(self, number: int, flags: int) -> Fd:
        """Opens one of the files that the snapshot holds."""
        return Fd(os.open(f"/proc/self/fd/{self._files[number].fileno()}", flags))


#: The snapshot that is being loaded, from which its tensors read their bytes.
restoring: Reader | None = None


def current() -> Reader:
    assert restoring is not None
    return restoring
