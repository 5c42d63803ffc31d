"""Words a crash, for clients and for the kernel's front."""

from __future__ import annotations

import time
from typing import Any


def last_words(end: dict[str, Any]) -> str:
    """Lines to add to a message."""
    tail = end.get("stderr_tail", "").strip()
    return tail and "\n  ".join(["\nthe last of its standard error:", *tail.splitlines()])


def snapshot_of(crash: dict[str, Any]) -> str:
    """Takes a `Crash`."""
    minutes, seconds = divmod(max(0, int(time.time() - crash["snapshot_time"])), 60)
    hours, minutes = divmod(minutes, 60)
    age = (
        f"{hours}h {minutes}m" if hours else f"{minutes}m {seconds}s" if minutes else f"{seconds}s"
    )
    lacks = f" and lacks {crash['lacks']}" if crash["lacks"] else ""
    return f"its last snapshot, which is {age} old{lacks}"
