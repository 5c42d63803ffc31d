"""Defines the results of `gpud.status` and `gpud.info`. A figure that is unknown is None."""

from __future__ import annotations

import datetime
import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gpud._client.disk import Disk, Lost, parse_disk
from gpud._system.receipt import Receipt, from_json, parse_receipt
from gpud._system.units import format_bytes


@dataclass(frozen=True)
class Wait:
    """A place in the queue.

    Attributes:
        position: 1 for the request that is next.
        reason: What the request needs, and who holds that.
    """

    position: int
    reason: str


@dataclass(frozen=True)
class Parking:
    """One time that a learner was parked.

    Attributes:
        time: When, in seconds since the Unix epoch.
        by_uid: Who asked for it. None if the daemon did it because the learner was idle.
        message: The same in words.
        snapshot_bytes: The size of the snapshot, which is in host memory unless `disk.offloaded`.
        receipt: What the end of its worker freed, once that is known.
    """

    time: float
    by_uid: int | None
    message: str
    snapshot_bytes: int
    receipt: Receipt | None


@dataclass(frozen=True)
class Recovery:
    """How a learner that was made with `recover` is protected.

    Attributes:
        every_seconds: The value of `recover`.
        snapshot_time: When its snapshot was taken, in seconds since the Unix epoch.
        snapshot_bytes: The size of that snapshot.
        lacks: What the snapshot could not hold, such as a running thread.
        problem: Why the last attempt at a newer one failed.
        crashes: How often it has gone back to a snapshot.

    Taking snapshots:
        - A call returns only once the daemon holds its snapshot, so the snapshot survives a restart
          of the daemon. With `recover=0` every call takes one, which adds some tenths of a second.
          Reading an attribute takes none.
        - Snapshots are also taken between submitted calls, and between the steps of `gpud train`,
          where they take at most a fifth of the time.
        - A snapshot waits for a thread or child that the call has left at work: for a twentieth of
          `recover`, but at least 0.5 s and at most 60 s.
        - If the new learner cannot be saved, `gpud.learner` raises and names the part.
        - If a later snapshot fails, the call returns its result and warns. The older snapshot
          stays, and `gpud status` and a later `WorkerDied` give the reason. A call tries again
          after twenty times as long as the attempt took, or after `recover` if that is less.
        - A snapshot that lacks a daemon thread, a child process or random state is kept. The call
          warns, and a later `WorkerDied` says what is lacking.

    After a crash:
        - The running call raises `WorkerDied`. If none was running, the next one raises it and does
          not run. Each connected process is told in that way. If none was, the next one to attach
          is.
        - The learner, and what it has made its own, are as in the snapshot. The globals, arguments,
          modules and settings that you share with it are as you have them.
        - A proxy of an object in the snapshot works, even if you got it later. That covers the
          5,000 objects nearest to the learner's own. A proxy of a newer object, or of a generator
          that has started, raises `gpud.Error`.
        - With `seed`, random numbers go back too. Otherwise your process's generators go on.
        - Files that the learner has written are as the crash left them.
    """

    every_seconds: float
    snapshot_time: float | None
    snapshot_bytes: int
    lacks: str | None
    problem: str | None
    crashes: int


@dataclass(frozen=True)
class Work:
    """A call, a job or a command that a learner is running.

    Attributes:
        title: The method's or function's name, the kind of job, or the command.
        seconds: How long it has run.
        submitted: Whether it goes on without its client.
        progress: Its last step of training, or the last state of a tqdm or fastprogress bar, also
            of one that a notebook draws.
        last_line: Its last line of output. Only its owner sees this, and an admin sees the rest.
    """

    title: str
    seconds: float
    submitted: bool
    progress: str | None
    last_line: str | None

    def __str__(self) -> str:
        shown = self.progress or self.last_line
        text = f"{self.title or 'a call'} for {datetime.timedelta(seconds=int(self.seconds))}"
        return _printable(f"{text}: {shown}" if shown else text)


@dataclass(frozen=True)
class LearnerInfo:
    """A learner, as `gpud.info` and `gpud.status` describe it. A figure that is unknown is None.

    Attributes:
        id, name: What it is known by.
        label: What it was made from, such as the factory's name. Empty if it is another user's.
        uid: Its owner.
        pid: The Python worker's process id.
        state: `"queued"`, `"starting"`, `"ready"`, `"busy"`, `"parking"`, `"parked"`, `"draining"`
            or `"ended"`. A later release may add others.
        devices: `"cpu"`, or each `"cuda:N"` as its creator numbers it. Empty while it holds none.
        used_bytes: The memory that it uses there.
        limit_bytes: Its reservation and limit on each device: the least, if they differ.
        exclusive: Whether it has its GPUs to itself.
        cold_reason: Why its worker did not come from a fork server, if it did not.
        work: The `Work` that it is running. None if it is idle, or another user's.
        wait: Its `Wait`, while it is queued or its claim of a GPU is.
        parkings, parking: How often it has been parked, and the last `Parking`.
        not_parked_reason: Why it was not parked, although it had been idle for long enough.
        recovery: Its `Recovery`, if it was made with `recover`.
        disk: Its `Disk`, if it is kept or its snapshot has been moved to the disk.
        setback: What it has lost in a power cut or a shutdown, until a use has been told of that.
        finishing: Why it is ending, while it finishes its work first.
        cause, receipt: Why it has ended, and what that freed.
    """

    id: str
    name: str | None
    label: str
    pid: int | None
    state: str
    devices: list[str]
    used_bytes: int | None
    cold_reason: str | None
    cause: str | None
    receipt: Receipt | None
    uid: int
    limit_bytes: int | None
    exclusive: bool
    wait: Wait | None
    parkings: int
    parking: Parking | None
    not_parked_reason: str | None
    finishing: str | None = None
    recovery: Recovery | None = None
    work: Work | None = None
    disk: Disk | None = None
    setback: str | None = None


@dataclass(frozen=True)
class UnmanagedProcess:
    """A process on a GPU that gpud did not start.

    Attributes:
        pid, command, uid: Which process it is, and whose.
        used_bytes: What it holds on that GPU.
    """

    pid: int
    used_bytes: int | None
    command: str | None
    uid: int | None


@dataclass(frozen=True)
class Device:
    """A GPU, or the host's memory. A figure that is unknown is None.

    Attributes:
        id: `"cpu"`, or the GPU's UUID.
        name: `"cpu"`, or `"cuda:N"` as nvidia-smi numbers it.
        model: The name of the product.
        total_bytes, used_bytes, free_bytes: Its memory.
        reserved_bytes: Memory that learners have reserved, whether or not they use it.
        unreclaimed_bytes: Memory of ended learners that has not come back.
        unmanaged: An `UnmanagedProcess` for each process on it that gpud did not start.
        error: Why it cannot be used.
    """

    id: str
    name: str
    model: str
    total_bytes: int | None
    used_bytes: int | None
    free_bytes: int | None
    unreclaimed_bytes: int
    unmanaged: list[UnmanagedProcess]
    error: str | None
    reserved_bytes: int


@dataclass(frozen=True)
class HandleInfo:
    """A handle, as `gpud.status` describes it.

    Attributes:
        id, nbytes: As in a `Handle`.
        label: What it holds.
        disk: Its `Disk`, if it is kept.
    """

    id: str
    nbytes: int
    label: str
    disk: Disk | None = None


@dataclass(frozen=True, repr=False)
class Status:
    """The machine, as `gpud.status` describes it.

    Attributes:
        devices, learners, handles: Lists of `Device`, `LearnerInfo` and `HandleInfo`.
        driver_version: The version of NVIDIA's driver.
        driver_error: Why the driver cannot be read, if it is present but broken.
        drain_reason: Why the daemon admits no learners, if it does not.
        lost: A `Lost` for each kept learner or handle that did not come back from the disk.
        disk_warnings: Why the daemon's directory on the disk, or a file in it, cannot be used.
    """

    devices: list[Device]
    learners: list[LearnerInfo]
    handles: list[HandleInfo]
    driver_version: str | None
    driver_error: str | None
    drain_reason: str | None
    lost: Sequence[Lost] = ()
    disk_warnings: Sequence[str] = ()

    def _tables(self) -> list[list[Sequence[str]]]:
        devices = [
            (
                d.name,
                d.model,
                *map(format_bytes, (d.used_bytes, d.free_bytes, d.total_bytes)),
                format_bytes(d.reserved_bytes) if d.reserved_bytes else "",
            )
            for d in self.devices
        ]
        learners = [
            (
                e.id,
                e.name or (f"({e.label})" if e.label else "-"),
                e.state,
                ",".join(e.devices),
                format_bytes(e.used_bytes),
                str(e.pid or "-"),
                _claim(e),
            )
            for e in self.learners
        ]
        strangers = [
            (str(p.pid), d.name, format_bytes(p.used_bytes), p.command or "unknown")
            for d in self.devices
            for p in d.unmanaged
        ]
        handles = [(h.id, h.label, format_bytes(h.nbytes)) for h in self.handles]
        tables: list[list[Sequence[str]]] = [
            [("DEVICE", "MODEL", "USED", "FREE", "TOTAL", "RESERVED"), *devices],
            [("LEARNER", "NAME", "STATE", "DEVICE", "MEMORY", "PID", "LIMIT"), *learners],
            [("UNMANAGED", "DEVICE", "MEMORY", "COMMAND"), *strangers],
            [("HANDLE", "HOLDS", "SIZE"), *handles],
        ]
        return [_without_empty_columns(table) for table in tables if len(table) > 1]

    def _notes(self) -> Iterable[str]:
        if not self.learners:
            yield "no learners"
        for each in self.learners:
            title = each.name or each.id
            if each.work:
                yield f"{_printable(title)} is running {each.work}"
            if each.wait:
                yield f"{title} is number {each.wait.position} in the queue: {each.wait.reason}"
            if each.parking and each.state == "parked":
                amount = format_bytes(each.parking.snapshot_bytes)
                place = "disk" if each.disk and each.disk.offloaded else "host memory"
                yield f"{title} takes {amount} of {place}: {each.setback or each.parking.message}"
            if each.disk and each.disk.error:
                yield f"warning: a reboot would lose {title}: {each.disk.error}"
            if each.finishing:
                yield f"{each.id} is finishing its work, and then ends: {each.finishing}"
            if each.recovery and each.recovery.problem:
                yield f"warning: {title} has no new snapshot for recovery: {each.recovery.problem}"
            if each.not_parked_reason:
                yield f"warning: {title} is idle, but was not parked: {each.not_parked_reason}"
        for lost in self.lost:
            yield f"{lost.name or lost.id} has ended: {lost.cause or 'it was not saved'}"
        yield from (f"warning: {warning}" for warning in self.disk_warnings)
        if self.drain_reason is not None:
            yield f"warning: no learners are being admitted: {self.drain_reason}"
        if self.driver_error:
            yield f"warning: {self.driver_error}"
        for device in self.devices:
            if device.error and not self.driver_error:
                yield f"warning: {device.name} cannot be used: {device.error}"
            if device.unreclaimed_bytes:
                amount = format_bytes(device.unreclaimed_bytes)
                yield f"warning: ended learners have not given back {amount} on {device.name}"

    def __repr__(self) -> str:
        return "\n\n".join([*map(_align, self._tables()), *self._notes()])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        tables = [
            row(t[0], "th") + "".join(row(each, "td") for each in t[1:]) for t in self._tables()
        ]
        notes = [f"<p>{html.escape(note)}</p>" for note in self._notes()]
        return "".join([*(f"<table>{table}</table>" for table in tables), *notes])


def _claim(learner: LearnerInfo) -> str:
    limit = [] if learner.limit_bytes is None else [format_bytes(learner.limit_bytes)]
    return ", ".join(limit + ["exclusive"] * learner.exclusive)


def _without_empty_columns(table: list[Sequence[str]]) -> list[Sequence[str]]:
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _align(rows: list[Sequence[str]]) -> str:
    rows = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def parse_learner(message: dict[str, Any]) -> LearnerInfo:
    limits = [each["limit_bytes"] for each in message["devices"] if each["limit_bytes"] is not None]
    if parking := message["parking"]:
        receipt = parking["receipt"] and parse_receipt(parking["receipt"])
        parking = from_json(Parking, parking, receipt=receipt)
    return from_json(
        LearnerInfo,
        message,
        limit_bytes=min(limits, default=None),
        wait=message["wait"] and from_json(Wait, message["wait"]),
        parking=parking,
        recovery=message.get("recovery") and from_json(Recovery, message["recovery"]),
        work=message["work"] and from_json(Work, message["work"]),
        disk=parse_disk(message),
        devices=[device["name"] for device in message["devices"]],
        finishing=message["finishing"] and message["finishing"]["message"],
        cause=message["end"] and message["end"]["message"],
        receipt=message["receipt"] and parse_receipt(message["receipt"]),
    )


def parse_status(message: dict[str, Any]) -> Status:
    devices = [
        from_json(
            Device, each, unmanaged=[from_json(UnmanagedProcess, p) for p in each["unmanaged"]]
        )
        for each in message["devices"]
    ]
    # In a list of everyone's learners, a GPU has the machine's number and not each creator's.
    names = {device.id: device.name for device in devices}
    for learner in message["learners"]:
        for device in learner["devices"]:
            device["name"] = names.get(device["id"], device["name"])
    return from_json(
        Status,
        message,
        drain_reason=(message["daemon"] or {}).get("drain_reason"),
        devices=devices,
        learners=[parse_learner(each) for each in message["learners"]],
        handles=[from_json(HandleInfo, each, disk=parse_disk(each)) for each in message["handles"]],
        lost=[from_json(Lost, each) for each in message["lost"]],
    )
