"""Passes what the browser sends to a worker's widget, such as a click, on to that worker."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from gpud._mirror import notebook
from gpud._remote.protocols import ROOT
from gpud._system.errors import LearnerDestroyed

if TYPE_CHECKING:
    from gpud._client.learner import Learner


def connect(learner: Learner, what: str, fields: dict[str, Any]) -> None:
    """Call it with each thing that a worker displays, once that has been shown."""
    if what == "comm_open" and (comm := notebook._comms.get(fields["comm_id"])) is not None:
        # A widget on the screen is no reason to keep a learner's memory.
        comm.on_msg(functools.partial(_pass_on, weakref.ref(learner), learner.title))


def _pass_on(reference: weakref.ref[Learner], title: str, message: dict[str, Any]) -> None:
    content, learner = message["content"], reference()
    is_gone = learner is None or learner.whereabouts in ("ended", "parked")
    # The browser sends these by itself, and they are not worth a worker or an error.
    if is_gone and _is_housekeeping(content["data"]):
        return
    if learner is None:
        raise LearnerDestroyed(f"this widget belongs to {title}, which has ended")
    plain = {"content": content, "buffers": list(map(bytes, message.get("buffers", ())))}
    learner.call("apply", ROOT, _receive, (plain,), {})


def _is_housekeeping(data: dict[str, Any]) -> bool:
    return data.get("method") == "request_state" or list(data.get("state", ())) == ["outputs"]


def _receive(_: object, message: dict[str, Any]) -> None:
    from gpud._worker.notebook import receive

    receive(message)
