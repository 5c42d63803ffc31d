"""Keeps the top level of a user's module from emptying or removing files a second time.

The caller's import has done that, and what is in those files now is the work of the program.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from gpud._system import origins, sources

_WRITING = {"open", "write_text", "write_bytes", "basicConfig", "FileHandler", "copy", "copytree"}
_REMOVING = {"rmtree", "remove", "unlink", "rmdir", "mkdir", "makedirs"}
_HOMES: dict[str, tuple[types.ModuleType, ...]] = {
    "open": (builtins, io),
    "rmtree": (shutil,),
    **dict.fromkeys(("remove", "unlink", "rmdir", "mkdir"), (os,)),
}
_ORIGINALS = {name: getattr(homes[0], name) for name, homes in _HOMES.items()}


class _Import(threading.local):
    #: The paths that this import has made itself. None outside an import.
    made: set[str] | None = None
    #: The files that lead nowhere for now, with their real paths.
    muted: list[tuple[Any, str]]


_import = _Import()


@contextlib.contextmanager
def files(code: types.CodeType) -> Iterator[None]:
    """Runs around a module's code. Only the functions that it may use are replaced meanwhile."""
    names = {name for each in sources.nested(code) for name in each.co_names}
    wanted = [name for name in _HOMES if names & (_WRITING if name == "open" else _REMOVING)]
    with contextlib.ExitStack() as undo:
        if wanted and _import.made is None:
            _import.made, _import.muted = set(), []
            undo.callback(_end)
        for name in wanted:
            for home in _HOMES[name]:
                undo.callback(setattr, home, name, getattr(home, name))
                setattr(home, name, functools.partial(_spare, name))
        yield


def _end() -> None:
    """What is written from now on is new, and is added to the real file."""
    _import.made = None
    for file, path in _import.muted:
        with contextlib.suppress(OSError, ValueError), _ORIGINALS["open"](path, "ab") as real:
            file.flush()
            os.dup2(real.fileno(), file.fileno(), inheritable=False)
    _import.muted = []


def _spare(name: str, *arguments: Any, **keywords: Any) -> Any:
    original, made = _ORIGINALS[name], _import.made
    is_named = bool(arguments) and isinstance(arguments[0], str | bytes | os.PathLike)
    if made is None or not is_named or keywords.get("dir_fd") or not _is_users_call():
        return original(*arguments, **keywords)
    path = os.path.abspath(os.fsdecode(arguments[0]))
    mode = (*arguments[1:], keywords.get("mode", "r"))[0]
    if name == "open" and set(mode).isdisjoint("wxa"):
        return original(*arguments, **keywords)
    if path in made or not os.path.lexists(path):
        made.add(path)
        return original(*arguments, **keywords)
    if name != "open":
        return None
    if "+" in mode or not os.path.isfile(path):
        return original(*arguments, **keywords)
    keywords.pop("mode", None)
    file = original(os.devnull, mode.replace("x", "w"), *arguments[2:], **keywords)
    raw = getattr(file, "buffer", file)
    getattr(raw, "raw", raw).name = os.fspath(arguments[0])
    _import.muted.append((file, path))
    return file


def _is_users_call() -> bool:
    """A library that is being imported may need its lock files and caches."""
    frame: Any = sys._getframe(2)
    while frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_helper = package in ("os", "pathlib", "shutil", "logging", "gpud")
        if not is_helper:
            break
        frame = frame.f_back
    return origins.is_users(frame.f_globals)
