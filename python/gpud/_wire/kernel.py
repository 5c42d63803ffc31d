"""Holds what the kernel's front and its workers must agree on."""

from __future__ import annotations

from typing import Any

#: The number in the name of each of a worker's sockets. The front connects in this order, so the
#: welcome on the last means that the others are connected.
PORTS = {"stdin": 3, "control": 4, "shell": 1, "iopub": 2}


def is_quiet(content: dict[str, Any]) -> bool:
    """Whether a request to execute is code that a front end runs for itself."""
    return bool(content.get("silent") or not content.get("store_history", True))
