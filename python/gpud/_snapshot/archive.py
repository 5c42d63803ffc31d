"""Writes and reads a snapshot: a header, an index in built-in types, and the pieces."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from gpud._snapshot import checksums, header, reopening
from gpud._system import filling, memfds, memory, whole_files
from gpud._system.datagrams import Fd
from gpud._system.memfds import Bytes

#: Device memory passes through the host in slices, and a cancellation is noticed between them.
SLICE_BYTES = 32 << 20

#: Pieces are aligned as torch's tensors are, so that a trial can use them where they lie.
_ALIGNMENT = 64
#: What one thread reads at a time.
_SHARE_BYTES = 4 << 20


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


class Form(NamedTuple):
    """How much a snapshot must hold, and where it goes."""

    #: Whether it must outlast the descriptors of its files. It then has checksums too.
    stands_alone: bool = False
    #: The file of a checkpoint, which must also outlast this machine. Otherwise it is a memfd.
    file: Fd | None = None
    #: What a checkpoint says of itself.
    facts: dict[str, Any] | None = None
    #: Whether a snapshot of a learner that goes on may leave out what it cannot hold.
    may_lose: bool = False
    is_for_recovery: bool = False


def write(
    facts: dict[str, Any],
    index: dict[str, Any],
    pieces: Sequence[Piece],
    form: Form,
    check: Callable[[], None],
) -> Fd:
    """The sealed memfd, or a duplicate of the form's file. `check` may raise between slices."""
    text = json.dumps(facts).encode()
    head = pickle.dumps((index, [piece.nbytes for piece in pieces]), 5)
    head += bytes(-(header.size(text) + len(head)) % _ALIGNMENT)
    end = header.size(text) + len(head) + sum(p.nbytes + -p.nbytes % _ALIGNMENT for p in pieces)
    blocks = checksums.blocks(0, end if form.stands_alone else 0)
    sums: list[checksums.Sums] = []

    def slices() -> Iterator[Bytes]:
        yield header.pack(text, len(head), end, len(blocks)) + head
        for piece in pieces:
            for part in (memoryview(each) for each in piece.content):
                yield from (part[at : at + SLICE_BYTES] for at in range(0, len(part), SLICE_BYTES))
            yield bytes(-piece.nbytes % _ALIGNMENT)
        yield b"".join(checksums.SUM.pack(sums[0].of(number)) for number in blocks)

    def copy(fd: Fd, data: memoryview, at: int) -> None:
        filling.write_at(fd, data, at)
        if blocks and at < end:
            sums[:] = sums or [checksums.Sums(fd, end)]
            size = checksums.BLOCK_BYTES
            sums[0].begin(range(at // size, (at + len(data)) // size))

    try:
        if form.file is None:
            return memfds.write(slices(), end, "gpud-snapshot", check, copy)
        return whole_files.fill(form.file, slices(), check, copy)
    finally:
        for each in sums:
            each.close()


class Reader:
    def __init__(
        self,
        fd: Fd,
        files: Sequence[Fd],
        check: Callable[[], None],
        is_trial: bool = False,
        name: str = "the snapshot",
    ) -> None:
        """Without `files`, those that the snapshot needs are found by its index."""
        self._fd, self._files, self.check, self.name = fd, dict(enumerate(files)), check, name
        self._readers: Executor | None = None
        self._given = set(self._files)
        #: A trial must change nothing outside its own process, and should take little memory.
        self.is_trial = is_trial
        self._header = found = header.read(fd.fileno(), name)
        self.format, start = found.format, found.index_at + found.index_bytes
        with contextlib.closing(checksums.Sums(fd, found.end)) as sums:
            self._verify(sums, 0, start)
        self.facts = {} if is_trial else header.facts(fd, found, name)
        self._whole = memory.map_file(fd.fileno(), found.end)
        self.index, self.sizes = pickle.loads(self._whole[found.index_at : start])
        self._offsets = [start]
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
        #: Logs that have grown since. They go on at their ends, so that nothing is overwritten.
        self.grown: list[int] = []

    @property
    def descriptors(self) -> list[Fd]:
        return [self._fd, *self._files.values()]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Verifies the pickle first, and the rest meanwhile. Damage outranks any other error."""
        end = self._header.end
        with contextlib.closing(checksums.Sums(self._fd, end)) as sums, checksums.threads() as pool:
            self._readers = pool
            self._verify(sums, self._offsets[self.index["first_buffer"]], end)
            sums.begin(range(self._header.sums))
            try:
                yield
            except Exception:
                self._verify(sums, 0, end)
                raise
            finally:
                self._readers = None
            self._verify(sums, 0, end)

    def _verify(self, sums: checksums.Sums, start: int, end: int) -> None:
        if not self.is_trial:
            header.verify(self._fd, self._header, self.name, sums, checksums.blocks(start, end))

    def peek(self, piece: int) -> memoryview:
        """A piece where it lies. Only a trial may keep this, since it keeps the whole snapshot."""
        data = self._whole[self._offsets[piece] :][: self.sizes[piece]]
        if len(data) < self.sizes[piece]:
            raise EOFError("the snapshot is cut short")
        return data

    def read_into(self, target: memoryview, piece: int, start: int = 0) -> None:
        at = self._offsets[piece] + start
        for low in range(0, len(target), SLICE_BYTES):
            self.check()
            part = target[low : low + SLICE_BYTES]
            # Most of the cost is in allocating the target's pages, which threads can share.
            if self._readers is not None and len(part) > _SHARE_BYTES:
                starts = range(0, len(part), _SHARE_BYTES)
                shares = (part[each : each + _SHARE_BYTES] for each in starts)
                list(self._readers.map(self._fill, shares, (at + low + each for each in starts)))
            else:
                self._fill(part, at + low)

    def _fill(self, target: memoryview, at: int) -> None:
        while target:
            if not (count := os.preadv(self._fd.fileno(), [target], at)):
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
        was = self.index.get("files", {}).get(number)
        if number in self._given and was and not reopening.is_same(self._files[number], was):
            # A daemon that died as it replaced a snapshot has left the other one's files.
            del self._files[number]
        self._given.discard(number)
        if number not in self._files:
            if was is None:
                raise OSError("an older release made the snapshot, which does not name its files")
            self._files[number] = reopening.find(was, was["inside"] and self._parts(*was["inside"]))
        return Fd(os.open(f"/proc/self/fd/{self._files[number].fileno()}", flags))

    def _parts(self, piece: int, ranges: list[tuple[int, int]]) -> Iterator[tuple[int, memoryview]]:
        data = self.peek(piece)
        memory.require(len(data))
        for low, high in ranges:
            yield low, data[: high - low]
            data = data[high - low :]


#: The snapshot that is being loaded, from which its tensors read their bytes.
restoring: Reader | None = None


def current() -> Reader:
    assert restoring is not None
    return restoring
