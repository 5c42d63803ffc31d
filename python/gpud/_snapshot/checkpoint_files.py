"""Opens a checkpoint, and says what it is. Nothing here loads a pickle, so a client can use it."""

from __future__ import annotations

import os
from typing import Any

from gpud._snapshot import header
from gpud._system.datagrams import Fd
from gpud._system.errors import InvalidRequest

_HOW_TO_RESTORE = {
    "learner": "use gpud.restore, or `gpud restore`",
    "notebook": 'write `%gpud restore FILE` in the kernel "Python (gpud)"',
}


def full_path(path: str) -> str:
    try:
        path.encode()
        if not path or "\0" in path:
            raise ValueError
        # Not `abspath`, which gets `..` after a link wrong.
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    except (ValueError, OSError):
        hint = "give one in UTF-8, in a folder that exists"
        raise InvalidRequest(f"{path!r} cannot be a checkpoint's path", hint) from None


def open_for_reading(path: str) -> Fd:
    try:
        # A named pipe would otherwise wait for a writer.
        return Fd(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}", "check the path") from None


def facts_of(path: str, kind: str) -> dict[str, Any]:
    """Refuses what is not a checkpoint of a "learner", or of a "notebook"."""
    fd = open_for_reading(path)
    return check_kind(header.facts(fd, header.read(fd.fileno(), path), path), kind, path)


def check_kind(facts: dict[str, Any], kind: str, path: str) -> dict[str, Any]:
    if (found := facts.get("kind")) not in _HOW_TO_RESTORE:
        message = f"{path} is the snapshot of a parked learner, and not a checkpoint"
        raise InvalidRequest(message, "have `gpud checkpoint` write one")
    if found != kind:
        raise InvalidRequest(f"{path} is the checkpoint of a {found}", _HOW_TO_RESTORE[found])
    return facts
