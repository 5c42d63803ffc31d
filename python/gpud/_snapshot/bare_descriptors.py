"""Keeps a descriptor's number from naming another file after a restore.

A file object gets its number back. A descriptor that only native code or a plain `int` knows is not
restored, so its use must fail.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import io
import os
import stat
from collections.abc import Iterable

from gpud._runtime import cleanup
from gpud._system import proc
from gpud._system.datagrams import Fd

_OPEN = "/proc/self/fd"
#: What each number is given. It is a link, opened for its path, which allows no use at all.
_NOTHING = "/proc/self"
#: The numbers that have been given it, and that a file may yet take back.
_reserved: set[int] = set()
#: The numbers that the restore itself was using.
_busy: list[int] = []


def find() -> list[int]:
    objects = cleanup.instances(lambda kind: issubclass(kind, io.FileIO | Fd))
    owned = {each.fileno() for each in objects if not getattr(each, "closed", False)}
    facts = {}
    for number in set(map(int, os.listdir(_OPEN))) - owned - {0, 1, 2}:
        with contextlib.suppress(OSError):
            facts[number] = os.fstat(number)
    # Each `mmap` has a descriptor that it does not tell. Only one more shows a bare number.
    spare = collections.Counter(each.st_ino for each in facts.values())
    spare.subtract(each.inode for each in proc.mappings())
    return [
        number
        for number, each in facts.items()
        if stat.S_IFMT(each.st_mode) in (stat.S_IFLNK, stat.S_IFIFO, stat.S_IFDIR)
        or (stat.S_ISREG(each.st_mode) and spare[each.st_ino] > 0)
    ]


def reserve(numbers: list[int], movable: Iterable[Fd]) -> None:
    """`movable` are the snapshot's own descriptors, which make way."""
    if not numbers:
        return
    nothing = Fd(os.open(_NOTHING, os.O_PATH | os.O_NOFOLLOW))
    for each in (nothing, *movable):
        if each.fileno() in numbers:
            each.replace(fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1))
    for number in numbers:
        if os.path.lexists(f"{_OPEN}/{number}"):
            _busy.append(number)
        else:
            os.dup2(nothing.fileno(), number, inheritable=False)
            _reserved.add(number)


def reserve_the_rest() -> None:
    """Call it once the restore has closed its channel, and before a client connects."""
    reserve(_busy.copy(), ())
    _busy.clear()


def renumber(fd: int, number: int | None) -> int:
    """Moves a restored file's descriptor to its old number, if that has been kept for it."""
    if number is None or number not in _reserved:
        return fd
    _reserved.remove(number)
    os.dup2(fd, number, inheritable=False)
    os.close(fd)
    return number
