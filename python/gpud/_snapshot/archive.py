"""Writes and reads a snapshot's memfd: a header, an index in built-in types, and the pieces."""

from __future__ import annotations

import itertools
import os
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpud._system import memfds
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError
from gpud._system.memfds import Bytes

FORMAT = 1
#: Device memory passes through the host in slices, and a cancellation is noticed between them.
SLICE_BYTES = 32 << 20

_MAGIC = b"gpudpark"
_HEADER = struct.Struct("<8sQQ")


class Piece(NamedTuple):
    nbytes: int
    content: Iterable[Bytes]


def write(index: dict[str, Any], pieces: Sequence[Piece], check: Callable[[], None]) -> Fd:
    """The sealed memfd. `check` may raise between slices."""
    head = pickle.dumps((index, [piece.nbytes for piece in pieces]), 5)
    total = _HEADER.size + len(head) + sum(piece.nbytes for piece in pieces)
    parts = (memoryview(part) for piece in pieces for part in piece.content)
    slices = (
        part[at : at + SLICE_BYTES] for part in parts for at in range(0, len(part), SLICE_BYTES)
    )
    start = _HEADER.pack(_MAGIC, FORMAT, len(head)) + head
    return memfds.write(itertools.chain([start], slices), total, "gpud-snapshot", check)


class Reader:
    """Copies pieces out, so that nothing that is restored keeps the snapshot in memory."""

    def __init__(self, memfd: Fd, check: Callable[[], None]) -> None:
        self._fd, self._check = memfd, check
        header = os.pread(memfd.fileno(), _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        magic, version, length = _HEADER.unpack(header)
        if magic != _MAGIC or version != FORMAT:
            found = f"has format {version}" if magic == _MAGIC else "is not one of gpud's"
            raise DaemonError(
                f"the snapshot {found}, and this release reads format {FORMAT}",
                "install the release of gpud that parked the learner, and use it again",
            )
        self.index, self.sizes = pickle.loads(os.pread(memfd.fileno(), length, _HEADER.size))
        self._offsets = [_HEADER.size + length]
        for size in self.sizes:
            self._offsets.append(self._offsets[-1] + size)

    def read_into(self, target: memoryview, piece: int, start: int = 0) -> None:
        at = self._offsets[piece] + start
        while target:
            self._check()
            if not (count := os.preadv(self._fd.fileno(), [target[:SLICE_BYTES]], at)):
                raise EOFError("the snapshot is cut short")
            target, at = target[count:], at + count

    def read(self, pieces: Iterable[int]) -> Iterator[bytearray]:
        for piece in pieces:
            data = bytearray(self.sizes[piece])
            self.read_into(memoryview(data), piece)
            yield data


#: The snapshot that is being loaded, from which its tensors read their bytes.
restoring: Reader | None = None
