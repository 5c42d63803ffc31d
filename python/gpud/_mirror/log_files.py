"""Lets a submitted call write to its client's log files, which then go on when the client has gone.

The worker writes from the start, since records on their way to a client that exits are lost.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import logging
import os
from typing import Any

from gpud._pickling import old_names
from gpud._pickling.pickling import dumps

#: By logger: each file's path, and its handler's pickled settings.
LogFiles = dict[str, list[tuple[str, bytes]]]

#: Any other class may do anything with a record.
_MODULES = ("logging", "logging.handlers")
_SETTINGS = ("level", "formatter", "filters", "encoding", "errors", "terminator")
_OF_ONE_PROCESS = ("/dev/std", "/dev/fd/", "/dev/tty", "/proc/")


def describe() -> LogFiles:
    """In the client. A handler that is left out gets its records there, as long as that lives."""
    found: LogFiles = {}
    for name, logger in {**logging.root.manager.loggerDict, "root": logging.root}.items():
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.FileHandler) and type(handler).__module__ in _MODULES:
                with contextlib.suppress(Exception):
                    settings = dumps({key: getattr(handler, key) for key in _SETTINGS})
                    found.setdefault(name, []).append((_share(handler), settings))
    return found


def _share(handler: Any) -> str:
    """Readies its file for a second writer, and returns the path."""
    path: str = handler.baseFilename
    if path.startswith(_OF_ONE_PROCESS):
        raise OSError(f"{path} is another file in the worker")
    # In mode "w" it would empty the file when it first logs, and write over the worker's lines.
    with handler.lock:
        if handler.stream is None and not handler._closed:
            handler.stream = handler._open()
        flags = fcntl.fcntl(handler.stream, fcntl.F_GETFL)
        fcntl.fcntl(handler.stream, fcntl.F_SETFL, flags | os.O_APPEND)
    return path


def write(files: list[tuple[str, bytes]], record: logging.LogRecord) -> list[str]:
    """In the worker. Returns the paths that the client need not write to."""
    written = []
    for path, settings in files:
        with contextlib.suppress(Exception):
            handler = _load(settings)
            if record.levelno >= handler.level and handler.filter(record):
                line = handler.format(record) + handler.terminator
                # Opened each time, since the client may rotate it.
                with open(path, "a", encoding=handler.encoding, errors=handler.errors) as file:
                    file.write(line)
            written.append(path)
    return written


@functools.lru_cache(maxsize=32)
def _load(settings: bytes) -> Any:
    handler = logging.Handler()
    vars(handler).update(old_names.loads(settings))
    return handler
