"""Turns the daemon's record of how a learner ended into an error, or into a line for the user."""

from __future__ import annotations

import sys
import time
from typing import Any

from gpud._system import crashes
from gpud._system.errors import (
    Error,
    LearnerDestroyed,
    MemoryLimitExceeded,
    NotAdmitted,
    WorkerDied,
)
from gpud._system.receipt import own_receipt

#: How long a wait for submitted calls lasts before the user is told of it.
QUIET_SECONDS = 3


def title_of(facts: dict[str, Any]) -> str:
    name = facts["name"]
    return f"learner {name!r}" if name else f"learner {facts['id']} ({facts['label']})"


def tell_of_finishing(what: str, id: str) -> None:
    hint = f"`gpud destroy {id}` ends it now"
    print(f"gpud: {what} {id} is still finishing its work; {hint}", file=sys.stderr)


def tell_of_waiting(title: str, call: str) -> None:
    hint = "Ctrl-C stops only the wait"
    print(
        f"gpud: waiting for {title}, which is running the submitted {call}; {hint}", file=sys.stderr
    )


def tell_of_replaced(facts: dict[str, Any]) -> None:
    if facts["end"] is None:
        tell_of_finishing("the replaced learner", facts["id"])
    else:
        tell_of_unfinished(facts)


def tell_of_unfinished(facts: dict[str, Any]) -> None:
    """Says what a normal end had to kill or skip, if anything."""
    if unfinished := (facts["end"] or {}).get("unfinished"):
        print(f"gpud: {title_of(facts)} has ended: {unfinished}", file=sys.stderr)


def explain(title: str, facts: dict[str, Any]) -> Error:
    end = facts["end"]
    message = f"{title} has ended: {end['message']}"
    if end["cause"] == "not admitted":
        return NotAdmitted(message, "gpud.status() shows who holds the memory")
    if end["cause"] not in ("died", "device fault", "memory limit"):
        return LearnerDestroyed(message, "create a new one with gpud.learner")
    hint = "this session is unharmed; create a new one with gpud.learner"
    if end["cause"] == "memory limit":
        hint = "create it again with a larger memory=, or use less"
    error = _died(message, hint, end)
    error.receipt = own_receipt(facts["receipt"])
    return error


def explain_crash(title: str, crash: dict[str, Any]) -> WorkerDied:
    """For a learner that is back at its snapshot."""
    end, age = crash["end"], max(0.0, time.time() - crash["snapshot_time"])
    error = _died(
        f"{title} crashed: {end['message']}\nit is back at {crashes.snapshot_of(crash)}",
        "nothing has been retried; the next call goes on from that snapshot",
        end,
    )
    error.snapshot_age = age
    return error


def explain_setback(title: str, facts: dict[str, Any]) -> WorkerDied:
    """For a kept learner that has come back from the disk, after dying with its daemon."""
    cause = facts.get("setback") or facts["parking"]["message"]
    error = WorkerDied(f"{title} lost its worker: {cause}", "nothing has been retried")
    error.cause = cause
    return error


def _died(message: str, hint: str, end: dict[str, Any]) -> WorkerDied:
    message += crashes.last_words(end)
    error = WorkerDied(message, hint)
    if end["cause"] == "memory limit":
        error = MemoryLimitExceeded(message, hint)
        error.used_bytes, error.limit_bytes = end["used_bytes"], end["limit_bytes"]
    error.cause, error.stderr = end["message"], end["stderr_tail"]
    error.exit_code, error.signal = end["exit_code"], end["signal"]
    error.out_of_memory = end["out_of_memory"]
    return error


def forgotten(facts: dict[str, Any]) -> dict[str, Any]:
    """The facts to use for a learner that the daemon no longer knows."""
    reason = "the daemon has no record of it: it was stopped, or the learner ended long ago"
    figures = dict.fromkeys(("freed_bytes", "residual_bytes", "processes"))
    receipt: dict[str, Any] = {
        "outcome": "unknown",
        "reason": reason,
        "seconds": 0.0,
        "devices": [],
        **figures,
    }
    end = {"cause": "stopped", "message": reason}
    return {**facts, "state": "ended", "used_bytes": None, "end": end, "receipt": receipt}
