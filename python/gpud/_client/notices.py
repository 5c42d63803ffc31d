"""Acts on what a worker tells its caller besides output and results."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from gpud._mirror import notebook
from gpud._mirror.context import Context


def take(topic: str, value: Any, context: Context) -> None:
    if topic == "log":
        _log(*value)
    elif topic == "display":
        notebook.show(*value)
    elif topic == "random":
        for module, state in value.items():
            context.stream.adopt(module, state)
    elif topic == "views":
        context.copies.take_news(value)
    elif topic == "settings":
        context.take_settings(value)
    elif topic == "modules":
        context.patches.inbox.append(value)


def _log(logger: str, fields: dict[str, Any], written: Sequence[str] = ()) -> None:
    """The worker has `written` the record to these files itself."""
    record = logging.makeLogRecord(fields)
    for handler in logging.getLogger(logger).handlers:
        if record.levelno >= handler.level and getattr(handler, "baseFilename", "") not in written:
            handler.handle(record)
