"""Saves open files, and holds them while the learner is parked.

The daemon keeps a descriptor of each, so a file that is renamed, replaced or deleted meanwhile is
still the one that comes back.
"""

from __future__ import annotations

import fcntl
import os
import stat
from pathlib import Path
from typing import Any

from gpud._pickling import layers
from gpud._snapshot import archive
from gpud._system.datagrams import Fd

#: `daemon/src/workers/snapshot.rs` has the same figure.
MOST_FILES = 240

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_SYNC | os.O_NONBLOCK


class Held:
    """The files that one snapshot holds."""

    def __init__(self) -> None:
        self.fds: list[Fd] = []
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
    number = held.hold(f"/proc/self/fd/{fd}")
    return _reopen, (type(file), number, flags, file.mode, layers.place_in(file))


def _reopen(cls: Any, number: int, flags: int, mode: str, place: int | None) -> Any:
    return layers.layer(cls, archive.current().open(number, flags).detach(), (mode,), place)
