"""The caller's surroundings: described for a new worker, and followed from call to call."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from pathlib import Path
from typing import Any

from gpud._client import imports, ray_task
from gpud._wire.origins import is_library

#: The daemon sets this for each worker.
_VISIBLE = b"CUDA_VISIBLE_DEVICES"
#: After `gpud.hide_gpus`: what CUDA_VISIBLE_DEVICES was, or ALL if it was not set.
HIDDEN, ALL = "GPUD_VISIBLE_DEVICES", "all"


def _is_text(text: str) -> bool:
    """gRPC cannot carry bytes that are not UTF-8, so those follow with the first call."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _inode() -> int | None:
    try:
        return os.stat(".").st_ino
    except OSError:
        return None


@functools.lru_cache(maxsize=1)
def _decoded(env: tuple[tuple[bytes, bytes], ...]) -> tuple[dict[str, str], dict[bytes, bytes]]:
    """The variables that gRPC can carry, as text and as they were."""
    pairs = [(pair, tuple(map(os.fsdecode, pair))) for pair in env if pair[0]]
    kept = [(pair, (k, v)) for pair, (k, v) in pairs if _is_text(k) and _is_text(v)]
    return dict(text for _, text in kept), dict(pair for pair, _ in kept)


class Surroundings:
    """What one worker has been told."""

    def __init__(self) -> None:
        text, encoded = _decoded(tuple(os.environ._data.items()))  # type: ignore[attr-defined]
        env, self._env = dict(text), dict(encoded)
        cwd = _cwd()
        self._cwd: str | None = cwd if cwd and _is_text(cwd) else "/"
        self._path: list[str] = [
            each for each in sys.path if isinstance(each, str) and _is_text(each)
        ]
        self._logging: object = None
        self._is_new, self._inode = True, _inode()
        if (visible := env.pop(HIDDEN, None)) is not None:
            del self._env[HIDDEN.encode()]
            env.pop("CUDA_VISIBLE_DEVICES", None)
            env.update({} if visible == ALL else {"CUDA_VISIBLE_DEVICES": visible})
        ray_task.confine(env)
        self.env = env
        #: The fields of a CreateLearnerRequest.
        self.request = {"env": env, "cwd": self._cwd, "python": imports.interpreter(self._path)}

    def changes(self) -> dict[str, Any]:
        """What differs from last time. Only changes are sent, so a worker keeps its own."""
        changes: dict[str, Any] = {}
        # By inode too: a directory can be deleted and made again under the same name.
        if (cwd := _cwd()) is not None and (cwd != self._cwd or _inode() != self._inode):
            changes["cwd"] = cwd
        if sys.path != self._path:
            changes["path"] = list(sys.path)
        # The encoded copy: comparing it costs microseconds, and decoding it far more.
        env: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        if env != self._env:
            names = {name for name, _ in env.items() ^ self._env.items()} - {
                _VISIBLE,
                HIDDEN.encode(),
                b"",
            }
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
        self._cwd, self._inode = changes.get("cwd", self._cwd), _inode()
        self._path = changes.get("path", self._path)
        self._env = dict(os.environ._data)  # type: ignore[attr-defined]
        self._logging, self._is_new = _logging_state(), False


def _umask() -> int | None:
    # os.umask can only be read by setting it, which other threads would notice.
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().split(b"Umask:")[1].split()[0], 8)
    return None


def _logging_state() -> object:
    """Cheap to compare before each call, and different after most changes to logging."""
    root = logging.root
    # Every setLevel, on any logger, empties this cache.
    levels = root._cache.setdefault(__name__, object())  # type: ignore[attr-defined]
    return levels, bool(root.handlers), len(root.manager.loggerDict)


def _loggers() -> dict[str, tuple[int, bool, bool]]:
    """The loggers that have been set up. Libraries give theirs handlers in the worker too."""
    found = {"root": (logging.root.level, bool(logging.root.handlers), True)}
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers):
            module = sys.modules.get(name.partition(".")[0])
            is_own = not is_library(getattr(module, "__file__", None) or "")
            if is_own or not logger.handlers:
                found[name] = (logger.level, bool(logger.handlers), logger.propagate)
    return found
