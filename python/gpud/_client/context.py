"""The caller's surroundings: described for a new worker, and followed from call to call."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from gpud._errors import InvalidRequest

#: What a fork server imports if it is installed, unless GPUD_PRELOAD lists other modules.
_PRELOAD = ("numpy", "torch")
#: The daemon sets this for each worker.
_VISIBLE = b"CUDA_VISIBLE_DEVICES"


def _is_text(text: str) -> bool:
    """gRPC cannot carry bytes that are not UTF-8, so those follow with the first call."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


class Context:
    """What one worker has been told."""

    def __init__(self) -> None:
        env = {k: v for k, v in os.environ.items() if k and _is_text(k) and _is_text(v)}
        cwd = _cwd()
        self._cwd: str | None = cwd if cwd and _is_text(cwd) else "/"
        self._path: list[str] = [
            each for each in sys.path if isinstance(each, str) and _is_text(each)
        ]
        self._env = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        self._logging: object = None
        self._is_new = True
        #: The fields of a CreateLearnerRequest.
        self.request = {"env": env, "cwd": self._cwd, "python": _python(self._path)}

    def changes(self) -> dict[str, Any]:
        """What differs from last time. Only changes are sent, so a worker keeps its own."""
        changes: dict[str, Any] = {}
        if (cwd := _cwd()) != self._cwd and cwd is not None:
            changes["cwd"] = cwd
        if sys.path != self._path:
            changes["path"] = list(sys.path)
        # The encoded copy: comparing it costs microseconds, and decoding it far more.
        env: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        if env != self._env:
            names = {name for name, _ in env.items() ^ self._env.items()} - {_VISIBLE, b""}
            changes["env"] = {name: env.get(name) for name in names}
        if _logging_state() != self._logging:
            changes["loggers"] = _loggers()
        if self._is_new:
            changes["process"] = {
                "argv": sys.argv,
                "umask": _umask(),
                "cpus": os.sched_getaffinity(0),
            }
        return changes

    def sent(self, changes: dict[str, Any]) -> None:
        self._cwd = changes.get("cwd", self._cwd)
        self._path = changes.get("path", self._path)
        self._env = dict(os.environ._data)  # type: ignore[attr-defined]
        self._logging, self._is_new = _logging_state(), False


def _python(path: list[str]) -> dict[str, object]:
    if not os.access(sys.executable or "", os.X_OK):
        raise InvalidRequest(
            f"the interpreter {sys.executable!r} is missing, so no worker can be started with it",
            "restore that environment, or restart Python from one that exists",
        )
    listed = os.environ.get("GPUD_PRELOAD")
    wanted = _PRELOAD if listed is None else listed.replace(",", " ").split()
    homes = {name: _home(name) for name in ("gpud", "cloudpickle", *wanted)}
    if listed is not None and (missing := [name for name in wanted if homes[name] is None]):
        raise InvalidRequest(
            f"GPUD_PRELOAD names {', '.join(missing)}, which cannot be imported",
            "list installed modules, separated by commas",
        )
    # Without the project's own directories, one fork server serves every script and notebook.
    absolute = dict.fromkeys(os.path.abspath(each) if _cwd() else each for each in path)
    libraries = [each for each in absolute if _is_library(each) or each in homes.values()]
    return {
        "executable": os.path.abspath(sys.executable),
        "flags": subprocess._args_from_interpreter_flags(),  # type: ignore[attr-defined]
        "library_path": libraries,
        "path": path,
        "preload": [name for name in wanted if homes[name] is not None],
    }


def _is_library(directory: str) -> bool:
    standard = os.path.dirname(os.__file__)
    return (
        "-packages" in directory
        or directory.startswith(standard)
        or directory.endswith("lib-dynload")
    )


def _home(module: str) -> str | None:
    """The entry of sys.path on which a module is found. Nothing is imported to find it."""
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return None
    if spec is None or not spec.has_location or spec.origin is None:
        return None if spec is None or spec.origin is None else ""
    directory = os.path.dirname(spec.origin)
    return os.path.dirname(directory) if spec.submodule_search_locations else directory


def _umask() -> int | None:
    # os.umask can only be read by setting it, which other threads would notice.
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().split(b"Umask:")[1].split()[0], 8)
    return None


def _logging_state() -> object:
    """Cheap to compare before each call, and different after most changes to logging."""
    root = logging.root
    return root.level, bool(root.handlers), len(root.manager.loggerDict)


def _loggers() -> dict[str, tuple[int, bool, bool]]:
    """The loggers that have been set up. Libraries give theirs handlers in the worker too."""
    found = {"root": (logging.root.level, bool(logging.root.handlers), True)}
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers):
            module = sys.modules.get(name.partition(".")[0])
            is_own = not _is_library(getattr(module, "__file__", None) or "")
            if is_own or not logger.handlers:
                found[name] = (logger.level, bool(logger.handlers), logger.propagate)
    return found
