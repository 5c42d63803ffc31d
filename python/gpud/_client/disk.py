"""What the disk has of kept learners and handles, and what did not come back from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpud._system.errors import DaemonError
from gpud._system.receipt import from_json


@dataclass(frozen=True)
class Disk:
    #: Whether it would come back after a power cut just as it is now.
    saved: bool
    #: When the bytes that would come back were written, in seconds since the Unix epoch.
    time: float | None
    #: Whether they are only on the disk, and take no host memory.
    offloaded: bool
    #: Why it cannot be written. The daemon keeps trying.
    error: str | None
    #: Whether that is a full disk or quota.
    is_full: bool


@dataclass(frozen=True)
class Lost:
    """A kept learner or handle that ended because it was not on disk when the machine went down."""

    id: str
    name: str | None
    uid: int
    #: When the loss was found, in seconds since the Unix epoch.
    time: float
    #: Empty if it was another user's.
    cause: str
    is_handle: bool


def parse_disk(message: dict[str, Any]) -> Disk | None:
    """From the message of a learner or a handle."""
    disk = message.get("disk")
    return from_json(Disk, disk) if disk else None


def check_room(title: str, facts: dict[str, Any]) -> None:
    """Raises if a learner that has just been parked does not fit on the disk."""
    if (disk := parse_disk(facts)) and disk.is_full:
        raise DaemonError(
            f"{title} is parked in host memory, but a reboot would lose it: {disk.error}",
            "make room, with `gpud rm` or `gpud destroy` for example; it is then written by itself",
            "storage full",
        )
