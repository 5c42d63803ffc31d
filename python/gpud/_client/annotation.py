"""Adds to an out-of-memory error what holds the memory, and who else is on the device."""

from __future__ import annotations

import contextlib
import sys
import warnings
from typing import TYPE_CHECKING, Any

from gpud import _errors
from gpud._client import session
from gpud._memory.phrases import means_out_of_memory
from gpud._units import format_bytes

if TYPE_CHECKING:
    from gpud._client.learner import Learner

#: The attribute in which an error carries the worker's list of holders to the client.
HOLDERS = "_gpud_holders"
_MOST_OTHERS = 5


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    try:
        return means_out_of_memory(str(error))
    except Exception:
        return False


def out_of_memory_in(error: BaseException | None) -> BaseException | None:
    """The error itself, or the one that it was raised from."""
    for _ in range(8):
        if error is None or is_out_of_memory(error):
            return error
        error = error.__cause__
    return None


def is_about_the_host(error: BaseException) -> bool:
    """Even a learner on a GPU can run out of host memory."""
    is_pythons = isinstance(error, MemoryError) and not type(error).__module__.startswith("cupy")
    return is_pythons or "DefaultCPUAllocator" in str(error)


def annotate(error: BaseException, learner: Learner) -> None:
    """In the client. The error keeps its type and the start of its message, whatever goes wrong."""
    if (cause := out_of_memory_in(error)) is None:
        return
    parts = [vars(error).pop(HOLDERS, None)]
    with contextlib.suppress(Exception):
        mine = ["cpu"] if is_about_the_host(cause) else [d["id"] for d in learner.facts["devices"]]
        status = session.current().ask("status")
        parts += [_others(d, status, learner.id) for d in status["devices"] if d["id"] in mine]
    if text := "\n".join(filter(None, parts)):
        with contextlib.suppress(Exception):
            _append(error, text)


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
    company = "also on it:" if lines else "no other learner is on it"
    return "\n".join([f"{device['name']} has {free} free of {total}; {company}", *lines])


def _append(error: BaseException, text: str) -> None:
    """To the message if that is the one argument, which batch-size finders expect it to stay."""
    if error.args in ((), (str(error),)):
        before = error.args
        BaseException.__setattr__(error, "args", ("\n".join([*before, text]),))
        if text in str(error):
            return
        BaseException.__setattr__(error, "args", before)
    vars(error).setdefault("__notes__", []).append(text)


def warn_caller(message: str) -> None:
    """In a worker, between calls: no line of the user's is running, and nothing may be raised."""
    try:
        warnings.warn_explicit(message, _errors.Warning, "gpud", 0, "gpud")
    except _errors.Warning:
        print(f"gpud: {message}", file=sys.stderr)
