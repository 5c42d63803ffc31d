"""Turns the daemon's record of how a learner ended into the error that its next use raises."""

from __future__ import annotations

from typing import Any

from gpud._system.errors import (
    Error,
    LearnerDestroyed,
    MemoryLimitExceeded,
    NotAdmitted,
    WorkerDied,
)
from gpud._system.receipt import own_receipt


def explain(title: str, facts: dict[str, Any]) -> Error:
    end = facts["end"]
    message = f"{title} has ended: {end['message']}"
    if end["cause"] == "not admitted":
        return NotAdmitted(message, "gpud.status() shows who holds the memory")
    if end["cause"] not in ("died", "device fault", "memory limit"):
        return LearnerDestroyed(message, "create a new one with gpud.learner")
    if tail := end["stderr_tail"].strip():
        message += "\nthe last of its standard error:\n" + "\n".join(
            f"  {line}" for line in tail.splitlines()
        )
    error = WorkerDied(message, "this session is unharmed; create a new one with gpud.learner")
    if end["cause"] == "memory limit":
        error = MemoryLimitExceeded(message, "create it again with a larger memory=, or use less")
        error.used_bytes, error.limit_bytes = end["used_bytes"], end["limit_bytes"]
    error.cause, error.stderr = end["message"], end["stderr_tail"]
    error.exit_code, error.signal = end["exit_code"], end["signal"]
    error.out_of_memory, error.receipt = end["out_of_memory"], own_receipt(facts["receipt"])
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
