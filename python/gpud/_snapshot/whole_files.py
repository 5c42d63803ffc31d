"""Writes a file so that it is whole or absent, and an older one survives any failure."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable

from gpud._system.datagrams import Fd
from gpud._system.memfds import Bytes
from gpud._system.memory import libc

_SYNC_FILE_RANGE_WRITE = 2


def fill(
    file: Fd,
    parts: Iterable[Bytes],
    check: Callable[[], None],
    copy: Callable[[Fd, memoryview, int], None],
) -> Fd:
    """Makes these parts the file's contents, and returns a duplicate of it."""
    os.ftruncate(file.fileno(), at := 0)
    for part in parts:
        check()
        copy(file, memoryview(part), at)
        if part:
            # The disk begins now, so the final `fsync` has little left to wait for.
            place = ctypes.c_int64(at), ctypes.c_int64(len(part))
            libc.sync_file_range(file.fileno(), *place, _SYNC_FILE_RANGE_WRITE)
        at += len(part)
    return Fd(os.dup(file.fileno()))
