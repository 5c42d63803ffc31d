"""Saves open files, and holds them while the learner is parked.

The daemon keeps a descriptor of each, so a file that is renamed, replaced or deleted meanwhile is
still the one that comes back. `reopening` finds them once those descriptors have gone.
"""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpud._pickling import layers
from gpud._snapshot import archive, bare_descriptors, reopening
from gpud._snapshot.archive import SLICE_BYTES, Form, Piece
from gpud._system.datagrams import Fd

#: `daemon/src/workers/snapshot.rs` has the same figure.
MOST_FILES = 240
#: A kept learner's snapshot is made in host memory, so it takes only this much from named files.
_MOST_COPIED_BYTES = 1 << 30

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_SYNC | os.O_NONBLOCK


class Held:
    """The files that one snapshot holds."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.fds: list[Fd] = []
        #: The numbers by which the learner has them open.
        self.descriptors: list[int] = []
        #: For each file, the ranges of bytes that the learner needs, and the ways it is open.
        self._needed: dict[int, list[tuple[int, int]]] = {}
        self._access: dict[int, set[int]] = {}
        self._numbers: dict[tuple[int, int], int] = {}

    def hold(self, path: str) -> int:
        fd = Fd(os.open(path, os.O_PATH))
        facts = os.fstat(fd.fileno())
        if (identity := (facts.st_dev, facts.st_ino)) not in self._numbers:
            if len(self.fds) == MOST_FILES:
                raise TypeError(f"a snapshot holds at most {MOST_FILES} files")
            self._numbers[identity] = len(self.fds)
            self.fds.append(fd)
        return self._numbers[identity]

    def use(self, number: int, access: int, ranges: list[tuple[int, int]] | None = None) -> None:
        """Notes how a file is open, and which of its bytes are needed if not all are."""
        self._access.setdefault(number, set()).add(access)
        if ranges is None or access != os.O_RDONLY:
            ranges = [(0, os.fstat(self.fds[number].fileno()).st_size)]
        self._needed.setdefault(number, []).extend(ranges)

    def describe(self, pieces: list[Piece]) -> dict[int, reopening.Described]:
        """The index's entry for each file in use. Those that go inside are added to `pieces`."""
        described, needed = {}, {}
        for number, access in self._access.items():
            described[number] = file = reopening.describe(self.fds[number])
            file |= {"is_written": access != {os.O_RDONLY}, "is_log": access == {os.O_WRONLY}}
            file["inside"] = None
            needed[number] = _merged(self._needed[number], file["size"])
        sizes = {number: sum(high - low for low, high in needed[number]) for number in needed}
        room = _MOST_COPIED_BYTES
        for number in sorted(described, key=sizes.__getitem__):
            file, ranges, nbytes = described[number], needed[number], sizes[number]
            if self._goes_inside(file, fits=nbytes <= room):
                room -= nbytes if file["path"] else 0
                file["inside"] = len(pieces), ranges
                pieces.append(Piece(nbytes, _contents(self.fds[number], ranges)))
        return described

    def _goes_inside(self, file: reopening.Described, fits: bool) -> bool:
        if not self.form.stands_alone or file["sum"] is None:
            return False
        if file["path"] is None:
            return True
        # The learner may go on from here, and will change what it both reads and writes.
        is_state = file["is_written"] and not file["is_log"]
        is_wanted = is_state or file["size"] <= reopening.SMALL_BYTES
        if self.form.file is not None:
            return bool(is_wanted)
        return fits and (is_wanted or _is_temporary(file["path"]))


def _is_temporary(path: str) -> bool:
    """Whether a reboot is likely to remove it."""
    folders = "/tmp", "/run", os.environ.get("TMPDIR") or "/tmp"
    return any(Path(path).is_relative_to(os.path.realpath(folder)) for folder in folders)


def _merged(ranges: list[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            low, high = merged[-1][0], max(high, merged.pop()[1])
        if low < min(high, size):
            merged.append((low, min(high, size)))
    return merged


def _contents(fd: Fd, ranges: list[tuple[int, int]]) -> Iterator[bytes]:
    with open(f"/proc/self/fd/{fd.fileno()}", "rb", buffering=0) as file:
        for low, high in ranges:
            for at in range(low, high, SLICE_BYTES):
                count = min(SLICE_BYTES, high - at)
                if len(data := os.pread(file.fileno(), count, at)) < count:
                    raise OSError(f"{os.readlink(file.name)} was cut short while it was saved")
                yield data


def raw(file: Any, held: Held) -> tuple[Any, ...]:
    fd = file.fileno()
    if fd <= 2:
        return layers.layer, (type(file), fd, (file.mode, False), None)
    kind = os.fstat(fd).st_mode
    if not (stat.S_ISREG(kind) or stat.S_ISCHR(kind)):
        raise TypeError("it is a pipe or a socket, which would close")
    if b"\nlock:" in Path(f"/proc/self/fdinfo/{fd}").read_bytes():
        raise TypeError(f"the lock on {file.name} would be released")
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS
    held.use(number := held.hold(f"/proc/self/fd/{fd}"), flags & os.O_ACCMODE)
    held.descriptors.append(fd)
    return _reopen, (type(file), number, flags, file.mode, layers.place_in(file), fd)


def _reopen(
    cls: Any, number: int, flags: int, mode: str, place: int | None, old: int | None = None
) -> Any:
    source = archive.current()
    fd = bare_descriptors.renumber(source.open(number, flags).detach(), old)
    was = source.index.get("files", {}).get(number)
    if was and was["is_log"] and place == was["size"] < os.fstat(fd).st_size:
        source.grown.append(fd)
    return layers.layer(cls, fd, (mode,), place)
