"""Tracks the caller's directory, path, variables and logging, for its workers to match."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpud._mirror import imports, ray_task
from gpud._system.origins import is_library

#: The daemon sets these for each worker, and together they say which GPUs it has.
_GRANT = b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER"
#: After `gpud.hide_gpus`: what CUDA_VISIBLE_DEVICES was, or ALL if it was not set.
HIDDEN, ALL = "GPUD_VISIBLE_DEVICES", "all"


def visible_gpus(env: Mapping[str, str]) -> str:
    """The GPUs that workers may use. CUDA_VISIBLE_DEVICES wins if set after `hide_gpus`."""
    own = env.get("CUDA_VISIBLE_DEVICES")
    return own or env.get(HIDDEN, ALL if own is None else own)


def _is_text(text: str) -> bool:
    """Whether gRPC can carry the text. What is not UTF-8 goes with the first call instead."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


def current_directory() -> str | None:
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
    """The variables that gRPC can carry, as text and as bytes."""
    pairs = [(pair, tuple(map(os.fsdecode, pair))) for pair in env if pair[0]]
    kept = [(pair, (k, v)) for pair, (k, v) in pairs if _is_text(k) and _is_text(v)]
    return dict(text for _, text in kept), dict(pair for pair, _ in kept)


def _has_rocm_torch() -> bool:
    """Whether torch was built for AMD's GPUs. It is not imported to find out."""
    if not os.path.exists("/dev/kfd") or (home := imports._home("torch")) is None:
        return False
    return os.path.exists(f"{home}/torch/lib/libtorch_hip.so")


class Environment:
    """The caller's environment, as one worker last heard of it."""

    def __init__(self) -> None:
        text, encoded = _decoded(tuple(os.environ._data.items()))  # type: ignore[attr-defined]
        env, self._env = dict(text), dict(encoded)
        cwd = current_directory()
        self._cwd: str | None = cwd if cwd and _is_text(cwd) else "/"
        self._path: list[str] = [
            each for each in sys.path if isinstance(each, str) and _is_text(each)
        ]
        self._logging: object = None
        #: The worker must also hear when one of these is as it was at first.
        self._sent_loggers: set[str] = set()
        self._is_new, self._inode = True, _inode()
        if HIDDEN in env:
            visible = visible_gpus(env)
            del env[HIDDEN], self._env[HIDDEN.encode()]
            env.pop("CUDA_VISIBLE_DEVICES", None)
            env.update({} if visible == ALL else {"CUDA_VISIBLE_DEVICES": visible})
        ray_task.confine(env)
        self.env = env
        #: The fields of a CreateLearnerRequest.
        self.request = {
            "env": env,
            "cwd": self._cwd,
            "python": imports.interpreter(self._path),
            "has_rocm": _has_rocm_torch(),
        }

    def changes(self) -> dict[str, Any]:
        """What has changed since `sent`. Sending only that keeps the worker's own changes."""
        changes: dict[str, Any] = {}
        # By inode too: a directory can be deleted and made again under the same name.
        if (cwd := current_directory()) is not None and (
            cwd != self._cwd or _inode() != self._inode
        ):
            changes["cwd"] = cwd
        if sys.path != self._path:
            changes["path"] = list(sys.path)
        # Compare the encoded variables, which takes microseconds. Decoding them takes far longer.
        env: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        if env != self._env:
            names = {name for name, _ in env.items() ^ self._env.items()} - {
                *_GRANT,
                HIDDEN.encode(),
                b"",
            }
            changes["env"] = {name: env.get(name) for name in names}
        if _logging_state() != self._logging:
            changes["loggers"] = _loggers(self._sent_loggers)
        if self._is_new:
            # For a worker that another client has started.
            changes["attach"] = cwd, dict(env), [each for each in sys.path if type(each) is str]
            changes["process"] = {
                "argv": sys.argv,
                "umask": umask(),
                "cpus": os.sched_getaffinity(0),
            }
        return changes

    def sent(self, changes: dict[str, Any]) -> None:
        self._cwd, self._inode = changes.get("cwd", self._cwd), _inode()
        self._path = changes.get("path", self._path)
        self._env = dict(os.environ._data)  # type: ignore[attr-defined]
        self._logging, self._is_new = _logging_state(), False
        self._sent_loggers.update(changes.get("loggers", ()))

    def forget(self) -> None:
        """Makes the next call send all of it, as to a worker that another client has started."""
        self._logging, self._is_new = None, True

    def take(self, changes: dict[str, Any]) -> None:
        """Makes here the changes that a call has made in the worker."""
        for name, value in changes.get("env", {}).items():
            if value is None:
                os.environb.pop(name, None)
                self._env.pop(name, None)
            else:
                os.environb[name] = self._env[name] = value
        # The call may have removed the directory since.
        with contextlib.suppress(KeyError, OSError):
            os.chdir(changes["cwd"])
            self._cwd, self._inode = current_directory(), _inode()


def umask() -> int | None:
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


def _loggers(sent: set[str]) -> dict[str, tuple[int, bool, bool]]:
    """The configured loggers, except libraries' with handlers, which a worker sets up itself."""
    found = {"root": (logging.root.level, bool(logging.root.handlers), True)}
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers or name in sent):
            module = sys.modules.get(name.partition(".")[0])
            is_own = not is_library(getattr(module, "__file__", None) or "")
            if is_own or not logger.handlers:
                found[name] = (logger.level, bool(logger.handlers), logger.propagate)
    return found


def portable_filters(filters: list[Any]) -> list[Any]:
    """Warning filters with each category as a name, so that a worker need not import its module."""
    return [(*each[:2], (each[2].__module__, each[2].__qualname__), *each[3:]) for each in filters]
