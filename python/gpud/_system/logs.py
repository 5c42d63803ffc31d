"""Lets a client and its workers write to a file that each has opened, and overwrite nothing.

That is a log in a module's variables, in its own objects or in a `logging` handler. Each process
appends to it, even if its mode is "w", until that process calls its `seek`.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import os
import stat
import sys
import types
import weakref
from typing import Any


def share_all(module: types.ModuleType) -> None:
    """Shares the files in a module's variables, in its own objects and in logging's handlers."""
    values = list(vars(module).values())
    owners = [each for each in values if type(each).__module__ in (module.__name__, "tempfile")]
    owners += [each() for each in getattr(sys.modules.get("logging"), "_handlerList", ())]
    for owner in owners:
        with contextlib.suppress(AttributeError):
            values += object.__getattribute__(owner, "__dict__").values()
    for each in values:
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            share(each)


def share(file: Any) -> None:
    """A file that is being written at its end goes on at its end, until its owner seeks."""
    with contextlib.suppress(OSError, ValueError):
        fd = file.fileno()
        status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
        is_log = fd > 2 and stat.S_ISREG(status.st_mode) and file.writable()
        if is_log and not flags & os.O_APPEND and os.lseek(fd, 0, os.SEEK_CUR) == status.st_size:
            file.seek = functools.partial(_seek, weakref.ref(file))
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_APPEND)


def _seek(reference: Any, *where: int) -> Any:
    file = reference()
    file.flush()
    if vars(file).pop("seek", None):
        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_APPEND)
    return file.seek(*where)
