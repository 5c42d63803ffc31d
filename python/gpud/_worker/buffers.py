"""Writes out what the learner's files have buffered, so that a destroy or a crash loses none of it.

A worker does that once it has been idle for a moment, or when a client asks. Only plain files are
flushed, since a flush would change what a compressed one holds.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import stat
import weakref
from typing import Any

from gpud._runtime import cleanup

IDLE_MS = 100
_LAYERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Buffers:
    def __init__(self) -> None:
        #: The descriptors at the last search, each with its inode, and the files that it found.
        self._searched: set[tuple[int, int]] = set()
        self._files: list[weakref.ref[Any]] = []

    def flush(self) -> None:
        if not (descriptors := _written_descriptors()):
            return
        # A search looks at every object, so it is repeated only if a file may be new.
        if descriptors != self._searched or not all(_is_plain(each()) for each in self._files):
            found = filter(_is_plain, cleanup.instances(lambda kind: kind in _LAYERS))
            self._searched, self._files = descriptors, list(map(weakref.ref, found))
        for file in filter(None, (each() for each in self._files)):
            # A file that cannot be written fails again when its owner uses it.
            with contextlib.suppress(Exception):
                file.flush()


def _written_descriptors() -> set[tuple[int, int]]:
    found = set()
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if inode := _inode_written_by(fd):
                    found.add((fd, inode))
    return found


def _inode_written_by(fd: int) -> int | None:
    """Only of a file that has a name, which a memfd has not."""
    facts = os.fstat(fd)
    is_named = stat.S_ISREG(facts.st_mode) and facts.st_nlink
    is_written = is_named and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    return facts.st_ino if is_written else None


def _is_plain(file: Any) -> bool:
    try:
        while type(file) in _LAYERS:
            file = file.buffer if type(file) is io.TextIOWrapper else file.raw
        return type(file) is io.FileIO and _inode_written_by(file.fileno()) is not None
    except (OSError, ValueError):  # it is closed or detached
        return False
