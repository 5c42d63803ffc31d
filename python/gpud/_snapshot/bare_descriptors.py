"""Keeps the number of a file that no object had open from naming another file after a restore.

Only native code or a plain `int` knows such a descriptor, so it is not restored. Its use must fail.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from gpud._runtime import cleanup
from gpud._system.datagrams import Fd

_OPEN = "/proc/self/fd"
#: What each number is given. It is a link, opened for its path, which allows no use at all.
_NOTHING = "/proc/self"


def find() -> list[int]:
    objects = cleanup.instances(lambda kind: issubclass(kind, io.FileIO | Fd))
    owned = {each.fileno() for each in objects if not getattr(each, "closed", False)}
    # An `mmap` has a descriptor that it does not tell.
    mapped = {line.split()[4] for line in Path("/proc/self/maps").read_bytes().splitlines()}
    found = []
    for number in set(map(int, os.listdir(_OPEN))) - owned - {0, 1, 2}:
        with contextlib.suppress(OSError):
            facts = os.fstat(number)
            is_file = stat.S_ISREG(facts.st_mode) and b"%d" % facts.st_ino not in mapped
            if is_file or stat.S_IFMT(facts.st_mode) in (stat.S_IFLNK, stat.S_IFIFO, stat.S_IFDIR):
                found.append(number)
    return found


def reserve(numbers: list[int], movable: Iterable[Fd]) -> None:
    """`movable` are the snapshot's own descriptors, which make way."""
    if not numbers:
        return
    nothing = Fd(os.open(_NOTHING, os.O_PATH | os.O_NOFOLLOW))
    for each in (nothing, *movable):
        if each.fileno() in numbers:
            each.replace(fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1))
    for number in numbers:
        if not os.path.lexists(f"{_OPEN}/{number}"):
            os.dup2(nothing.fileno(), number, inheritable=False)
