"""Makes, fills and seals memfds.

conda's Pythons are built against an old C library, so their `os` and `fcntl` lack all of this.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import resource
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from gpud._system import filling, memory
from gpud._system.datagrams import Fd
from gpud._system.errors import FILE_SIZE_LIMIT, HostMemoryError
from gpud._system.units import format_bytes

Bytes: TypeAlias = bytes | bytearray | memoryview

_CLOEXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
#: Against further seals, shrinking, growing and writing.
_EVERY_SEAL = 0b1111


def create(name: str) -> Fd:
    flags = _CLOEXEC | _ALLOW_SEALING
    if hasattr(os, "memfd_create"):
        return Fd(os.memfd_create(name, flags))
    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), flags)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return Fd(fd)


def write(
    parts: Iterable[Bytes],
    nbytes: int | None = None,
    name: str = "gpud",
    check: Callable[[], None] = lambda: None,
    copy: Callable[[Fd, memoryview, int], None] = filling.write_at,
) -> Fd:
    """A sealed memfd of these parts. Unlike /dev/shm, it has no size limit and no name to remove.

    `nbytes` is their total, if that is known. `check` may raise between parts.
    """
    memory.require(nbytes or 0)
    at = 0
    with writing(name, nbytes) as memfd:
        for part in parts:
            check()
            if nbytes is None:
                memory.require(len(part))
            copy(memfd, memoryview(part), at)
            at += len(part)
    return memfd


@contextlib.contextmanager
def writing(name: str = "gpud", nbytes: int | None = None) -> Iterator[Fd]:
    """A new memfd, which is sealed after the block, or closed if that raises."""
    memfd = create(name)
    try:
        yield memfd
        fcntl.fcntl(memfd, _ADD_SEALS, _EVERY_SEAL)
    except BaseException as error:
        written = os.fstat(memfd.fileno()).st_size
        # A traceback that the user keeps must not keep what was written so far.
        memfd.close()
        code = error.errno if isinstance(error, OSError) else None
        if code == errno.EFBIG:
            raise _over_the_file_size_limit(nbytes) from None
        if code in (errno.ENOMEM, errno.ENOSPC):
            raise memory.shortage(nbytes or written, os.strerror(code)) from None
        raise


def _over_the_file_size_limit(nbytes: int | None) -> HostMemoryError:
    limit = format_bytes(resource.getrlimit(resource.RLIMIT_FSIZE)[0])
    error = HostMemoryError(
        f"`ulimit -f` limits a file to {limit}, even one in memory, "
        f"and {format_bytes(nbytes) if nbytes else 'more'} is needed",
        "raise `ulimit -f` before you start the program",
        FILE_SIZE_LIMIT,
    )
    error.needed_bytes = nbytes or 0
    return error


def write_with_threads(parts: Sequence[Bytes], nbytes: int) -> Fd:
    memory.require(nbytes)
    try:
        with writing(nbytes=nbytes) as memfd:
            filling.write_with_threads(memfd, map(memoryview, parts), nbytes)
        return memfd
    except OSError as error:
        # Another thread forked while the memfd was mapped, which forbids the seal.
        if error.errno != errno.EBUSY:
            raise
    return write(parts, nbytes)
