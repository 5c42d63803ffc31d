"""Protects the user's files from code that runs a second time, such as a module's top level."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from gpud._system import origins

_open = io.open
_is_sparing = False
#: For each audit event that would lose a file, which of its arguments is that file.
_LOSSES = {"os.remove": 0, "os.rmdir": 0, "os.rename": 1, "os.truncate": 0, "shutil.rmtree": 0}


class WouldLose(BaseException):
    """It passes through `except Exception`, so that the import cannot go on."""


@contextlib.contextmanager
def sparing_files() -> Iterator[None]:
    """Meanwhile `open` does not empty or add to a file that exists, such as a log."""
    global _is_sparing
    _is_sparing, builtins.open, io.open = True, _spare, _spare
    try:
        yield
    finally:
        _is_sparing, builtins.open, io.open = False, _open, _open


def _spare(file: Any, mode: Any = "r", *arguments: Any, **keywords: Any) -> Any:
    is_written = _is_sparing and not isinstance(file, int) and not set(mode).isdisjoint("wxa")
    if is_written and os.path.isfile(file):
        file, mode = os.devnull, mode.replace("x", "w")
    return _open(file, mode, *arguments, **keywords)


def forbid_removals() -> None:
    """From now on, a module of the user's cannot remove an older file as it is imported."""
    start = time.time()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _LOSSES and (module := _users_import(sys._getframe(1))):
            with contextlib.suppress(OSError, TypeError):
                path = os.fsdecode(arguments[_LOSSES[event]])
                if "__pycache__" not in path and os.lstat(path).st_mtime < start:
                    raise WouldLose(f"importing {module} again would remove {path}")

    sys.addaudithook(audit)


def _users_import(frame: FrameType | None) -> str | None:
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame and origins.is_users(frame.f_globals) else None
