"""What the disk has of kept learners and handles, and what did not come back from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpud._system.errors import DaemonError
from gpud._system.receipt import from_json


@dataclass(frozen=True)
class Disk:
    """What the disk has of a learner or a handle.

    Attributes:
        saved: Whether it would come back after a power cut just as it is now.
        time: When the bytes that would come back were written, in seconds since the Unix epoch.
        offloaded: Whether they are only on the disk, and take no host memory.
        error: Why it cannot be written. The daemon keeps trying.
        is_full: Whether that is a full disk or quota.

    What is written:
        - A kept learner is written when it is parked, and a kept handle when it is stored. The call
          waits a second at most, and a longer write goes on in the background. With `recover`, each
          snapshot is written too, at most one every 5 s.
        - A snapshot on disk takes no host memory, and no longer counts against
          `quota.handle_bytes`. A handle stays in memory beside its file.
        - A snapshot of 32 MiB or more that is not kept, such as a notebook's, moves to the disk
          after 3 s, and goes with its session. It stays in memory if the disk is not a local one,
          or if its owner would then hold over half of their quota or more than the disk has free.
        - With no room, a learner is parked in memory and its older file stays. `gpud status` warns
          of it, and the daemon writes it as soon as there is room. If the room runs out only after
          the call has returned, the status is the only warning.
        - A learner's file stays when it is brought back, and is first marked as out of date. If
          that mark cannot be written, the learner stays parked, and `gpud.fetch` and `gpud export`
          still reach it.
        - A destroy or a release waits up to 2 s for the record to leave the disk, and the removal
          then goes on. So what was destroyed can come back only if the disk hangs or fails until a
          power cut or a `gpud stop`.

    After a reboot:
        - A learner has the options and the environment that it was made with. Its bytes, or a
          handle's, are read at the first use.
        - It finds its open and mapped files as `gpud.restore` does. Its snapshot has copies of
          those that were deleted or in `/dev/shm`. Up to 1 GiB in all, smallest first, it also has
          those of up to 16 MiB, those both read and written, and those in `/tmp`, `/run` or
          `$TMPDIR`. If another file is missing or has changed, the error names it and the learner
          stays parked.
        - If it is back at an older snapshot, its first use raises `DaemonError` with the `reason`
          `"set back"`, or `WorkerDied` if it has `recover`.
        - A process that was using the learner before it was set back gets that error too. Its
          proxies raise the error until `gpud.attach` gives it a new one, since the snapshot may
          lack what it has sent. With `recover` they go on, unless the process has seen a newer
          snapshot than the disk had.
    """

    saved: bool
    time: float | None
    offloaded: bool
    error: str | None
    is_full: bool


@dataclass(frozen=True)
class Lost:
    """A kept learner or handle that ended because it was not on disk when the machine went down.

    The entry goes with `gpud destroy` or `gpud rm`, with a new kept learner of that name, or at a
    daemon's start after 30 days. A learner that was made while the disk took no write at all has
    none.

    If only the daemon and the process that holds its snapshots have died, a running worker goes on
    serving the clients that it has, and no daemon can adopt it. Save it from such a client.
    Destroying the entry ends the worker.

    Attributes:
        id, name, uid: What it was known by, and its owner.
        time: When the loss was found, in seconds since the Unix epoch.
        cause: What happened. Empty if it was another user's.
        is_handle: Whether it was a handle.
    """

    id: str
    name: str | None
    uid: int
    time: float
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
