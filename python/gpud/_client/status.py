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
    """A place in the queue."""

    #: 1 for the request that is next.
    position: int
    #: What the request needs, and who holds that.
    reason: str


@dataclass(frozen=True)
class Parking:
    """One time that a learner was parked."""

    #: In seconds since the Unix epoch.
    time: float
    #: Who asked for it. None if the daemon did it because the learner was idle.
    by_uid: int | None
    message: str
    #: The size of the snapshot, which is in host memory unless `disk.offloaded`.
    snapshot_bytes: int
    #: What the end of its worker freed, once that is known.
    receipt: Receipt | None


@dataclass(frozen=True)
class Recovery:
    """How a learner that was made with `recover` is protected."""

    every_seconds: float
    #: When its snapshot was taken, in seconds since the Unix epoch.
    snapshot_time: float | None
    snapshot_bytes: int
    #: What that snapshot could not hold, such as a running thread.
    lacks: str | None
    #: Why the last attempt at a newer one failed.
    problem: str | None
    #: How often it has gone back to a snapshot.
    crashes: int


@dataclass(frozen=True)
class Work:
    """A call, a job or a command that a learner is running."""

    #: The method's or function's name, the kind of job, or the command.
    title: str
    seconds: float
    #: Whether it goes on without its client.
    submitted: bool
    #: Its last step of training, or the last state of a tqdm or fastprogress bar.
    progress: str | None
    last_line: str | None

    def __str__(self) -> str:
        shown = self.progress or self.last_line
        text = f"{self.title or 'a call'} for {datetime.timedelta(seconds=int(self.seconds))}"
        return _printable(f"{text}: {shown}" if shown else text)


@dataclass(frozen=True)
class LearnerInfo:
    id: str
    name: str | None
    #: What it was made from, such as the factory's name. Empty if it is another user's.
    label: str
    #: The Python worker's process id.
    pid: int | None
    #: "queued", "starting", "ready", "busy", "parking", "parked", "draining" or "ended". A later
    #: release may add others.
    state: str
    #: "cpu", or each "cuda:N" as the learner's creator numbers it. Empty while it holds none.
    devices: list[str]
    used_bytes: int | None
    #: Why its worker did not come from a fork server, if it did not.
    cold_reason: str | None
    #: Why it has ended, if it has.
    cause: str | None
    receipt: Receipt | None
    #: Its owner.
    uid: int
    #: Its reservation and limit on each device: the least, if they differ.
    limit_bytes: int | None
    exclusive: bool
    #: What it is waiting for, while it is queued or its claim of a GPU is.
    wait: Wait | None
    #: How often it has been parked, and the last of those times.
    parkings: int
    parking: Parking | None
    #: Why it was not parked, although it had been idle for long enough.
    not_parked_reason: str | None
    #: Why it is ending, while it finishes its work first.
    finishing: str | None = None
    recovery: Recovery | None = None
    #: What it is running. None if it is idle, or another user's.
    work: Work | None = None
    #: Set if it is kept, or if its snapshot has been moved to the disk.
    disk: Disk | None = None
    #: What it has lost by coming back from an older snapshot, until a use has been told of that.
    setback: str | None = None


@dataclass(frozen=True)
class UnmanagedProcess:
    """A process on a GPU that gpud did not start."""

    pid: int
    used_bytes: int | None
    command: str | None
    uid: int | None


@dataclass(frozen=True)
class Device:
    #: "cpu", or the GPU's UUID.
    id: str
    #: "cpu", or "cuda:N" as nvidia-smi numbers it.
    name: str
    model: str
    total_bytes: int | None
    used_bytes: int | None
    free_bytes: int | None
    #: Memory of ended learners that has not come back.
    unreclaimed_bytes: int
    unmanaged: list[UnmanagedProcess]
    error: str | None
    #: Memory that learners have reserved, whether or not they use it.
    reserved_bytes: int


@dataclass(frozen=True)
class HandleInfo:
    id: str
    nbytes: int
    label: str
    #: Set if it is kept.
    disk: Disk | None = None


@dataclass(frozen=True, repr=False)
class Status:
    devices: list[Device]
    learners: list[LearnerInfo]
    handles: list[HandleInfo]
    driver_version: str | None
    #: Why the driver cannot be read, if it is present but broken.
    driver_error: str | None
    #: Why the daemon admits no learners, if it does not.
    drain_reason: str | None
    #: The kept learners and handles that did not come back from the disk.
    lost: Sequence[Lost] = ()
    #: Why the daemon's directory on the disk, or a file in it, cannot be used.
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
