"""Applies the changes that `gpud._client.context` has noticed in the caller's process."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import logging
import os
import pickle
import sys
import warnings
from typing import Any

from gpud import _adapters
from gpud._wire import edits, origins, randomness
from gpud._worker import libraries, notices
from gpud._worker.caller import Caller

#: The header of the notebook cell that is calling, if one is.
cell: dict[str, Any] | None = None


class _Forwarder(logging.Handler):
    """Stands for the handlers that one logger has in the client."""

    def __init__(self, logger: str) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record = copy.copy(record)
            record.msg, record.args = record.getMessage(), None
            if record.exc_info:
                record.exc_text = logging.Formatter().formatException(record.exc_info)
                record.exc_info = None
            plain = (str, int, float, type(None))
            fields = {k: v if isinstance(v, plain) else repr(v) for k, v in vars(record).items()}
            notices.send("log", (self._logger, fields))
        except Exception:
            self.handleError(record)


def apply(changes: dict[str, Any], caller: Caller) -> None:
    global cell
    _apply_surroundings(changes)
    cell = changes.get("cell", cell)
    caller.operations.home = changes.get("home", caller.operations.home)
    for module in changes.get("imports", ()):
        importlib.import_module(module)
    if "filters" in changes:
        _filter_warnings(changes["filters"])
    for module, pickled in changes.get("settings", {}).items():
        libraries.when_imported(module, functools.partial(_apply_settings, module, pickled))
    _apply_randomness(changes, caller)
    if "patch" in changes:
        changes["patch"].apply()
    origins.main().update(changes.get("globals", {}))
    caller.new_globals += changes.get("watch", ())
    for edit in changes.get("edits", ()):
        edits.apply(caller.operations.objects.get(edit.owner), edit)


def _apply_settings(module: str, pickled: bytes) -> None:
    _adapters.for_module(module).apply_settings(pickle.loads(pickled))


def _apply_randomness(changes: dict[str, Any], caller: Caller) -> None:
    def adopt(module: str, state: object) -> None:
        (caller.stream or randomness.Stream()).adopt(module, state)

    def seed(module: str, value: int) -> None:
        randomness.generators()[module].seed(value)

    if "follows" in changes:
        caller.stream = randomness.Stream() if changes["follows"] else None
    for key, action in (("states", adopt), ("seeds", seed)):
        for module, value in changes.get(key, {}).items():
            libraries.when_imported(module, functools.partial(action, module, value), "random")


def _filter_warnings(filters: list[Any]) -> None:
    known = []
    for action, message, (module, name), *rest in filters:
        if isinstance(category := getattr(sys.modules.get(module), "__dict__", {}).get(name), type):
            known.append((action, message, category, *rest))
    warnings.resetwarnings()
    warnings.filters.extend(known)  # type: ignore[attr-defined]


def _apply_surroundings(changes: dict[str, Any]) -> None:
    if "path" in changes:
        sys.path[:] = changes["path"]
    for name, value in changes.get("env", {}).items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
    for name, (level, has_handlers, propagate) in changes.get("loggers", {}).items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate = propagate
        logger.handlers = [each for each in logger.handlers if not isinstance(each, _Forwarder)]
        if has_handlers and not logger.handlers:
            logger.addHandler(_Forwarder(name))
    if "process" in changes:
        _become_like(**changes["process"])
    if "cwd" in changes:
        os.chdir(changes["cwd"])


def _become_like(argv: list[str], umask: int | None, cpus: set[int]) -> None:
    """A worker would otherwise have these from whichever client first started the daemon."""
    sys.argv[:] = argv
    if umask is not None:
        os.umask(umask)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
