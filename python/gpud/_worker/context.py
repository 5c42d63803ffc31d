"""Applies the changes that `gpud._client.context` has noticed in the caller's process."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import sys
from collections.abc import Callable
from typing import Any


class _Forwarder(logging.Handler):
    """Stands for the handlers that one logger has in the client."""

    def __init__(self, logger: str, send: Callable[[object], None]) -> None:
        super().__init__()
        self._logger, self._send = logger, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record = copy.copy(record)
            record.msg, record.args = record.getMessage(), None
            if record.exc_info:
                record.exc_text = logging.Formatter().formatException(record.exc_info)
                record.exc_info = None
            plain = (str, int, float, type(None))
            fields = {k: v if isinstance(v, plain) else repr(v) for k, v in vars(record).items()}
            self._send((self._logger, fields))
        except Exception:
            self.handleError(record)


def apply(changes: dict[str, Any], send_log: Callable[[object], None]) -> None:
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
            logger.addHandler(_Forwarder(name, send_log))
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
