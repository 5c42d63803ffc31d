"""Adds to an out-of-memory error what holds the memory, and who else is on the device."""

from __future__ import annotations

import contextlib
from typing import Any

from gpud._client import session
from gpud._system.out_of_memory import HOLDERS, is_about_the_host, out_of_memory_in
from gpud._system.units import format_bytes

_MOST_OTHERS = 5


def annotate(error: BaseException, learner: dict[str, Any]) -> None:
    """Extends an out-of-memory error. Its type and the start of its message never change."""
    if (cause := out_of_memory_in(error)) is None:
        return
    parts = [vars(error).pop(HOLDERS, None)]
    with contextlib.suppress(Exception):
        mine = ["cpu"] if is_about_the_host(cause) else [d["id"] for d in learner["devices"]]
        status = session.current().ask("status")
        parts += [_others(d, status, learner["id"]) for d in status["devices"] if d["id"] in mine]
        parts += _replaced(status, learner)
    if text := "\n".join(filter(None, parts)):
        with contextlib.suppress(Exception):
            append_to(error, text)


def hint_at_namesake(error: OSError, learner: dict[str, Any]) -> None:
    """Extends a factory's error, which may be about a name or an address that the old one holds."""
    with contextlib.suppress(Exception):
        for old in _namesakes(session.current().ask("status"), learner):
            append_to(
                error,
                f"the learner that this one replaces still exists; if it holds what this one "
                f"needs, first call its destroy(), or run `gpud destroy {old['id']}`",
            )


def _namesakes(status: dict[str, Any], own: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        each
        for each in status["learners"]
        if own["name"] is not None
        and (each["name"], each["session"]) == (own["name"], own["session"])
        and each["created"] < own["created"]
    ]


def _replaced(status: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """Says how to free the memory of a learner that `own` is to replace, if it still has any."""
    return [
        f"the learner that this one replaces could not be parked; to give it up and free its "
        f"memory, call its destroy(), or run `gpud destroy {each['id']}`"
        for each in _namesakes(status, own)
        if each["not_parked_reason"]
    ]


def _others(device: dict[str, Any], status: dict[str, Any], own_id: str) -> str:
    others = [
        (each["used_bytes"], f"learner {each['name'] or each['id']} ({each['label']})", each)
        for each in status["learners"]
        if each["id"] != own_id
        and each["pid"] is not None
        and each["state"] not in ("ended", "parked")
        and any(assigned["id"] == device["id"] for assigned in each["devices"])
    ]
    others += [
        (each["used_bytes"], f"{each['command'] or 'a process'}, not started by gpud", each)
        for each in device["unmanaged"]
    ]
    others.sort(key=lambda other: -(other[0] or 0))
    lines = [
        f"  {format_bytes(nbytes):>10}  {what}, pid {each['pid']}"
        + ("" if each["uid"] is None else f", uid {each['uid']}")
        + (f", on {len(each['devices'])} GPUs" if len(each.get("devices", ())) > 1 else "")
        for nbytes, what, each in others[:_MOST_OTHERS]
    ]
    if len(others) > _MOST_OTHERS:
        lines.append(f"  and {len(others) - _MOST_OTHERS} more, which `gpud status` lists")
    if device["unreclaimed_bytes"]:
        lines.append(f"  {format_bytes(device['unreclaimed_bytes']):>10}  ended learners")
    free, total = format_bytes(device["free_bytes"]), format_bytes(device["total_bytes"])
    heading = "also on it:" if lines else "no other learner is on it"
    return "\n".join([f"{device['name']} has {free} free of {total}; {heading}", *lines])


def append_to(error: BaseException, text: str) -> None:
    """Adds text to the message, else as a note. Batch-size finders expect just one argument."""
    if error.args in ((), (str(error),)):
        before = error.args
        BaseException.__setattr__(error, "args", ("\n".join([*before, text]),))
        if text in str(error):
            return
        BaseException.__setattr__(error, "args", before)
    vars(error).setdefault("__notes__", []).append(text)
