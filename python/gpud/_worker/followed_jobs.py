"""Shows a typed job's progress in the status, and keeps the outcome of one that is detached."""

from __future__ import annotations

from typing import Any

from gpud._runtime import board, outcomes, streams
from gpud._system.errors import DaemonError


class Follower:
    """Hears all that one job sends the daemon."""

    def __init__(self, order: dict[str, Any]) -> None:
        #: When it was submitted, if it is detached.
        self._submitted: int | None = order["request"].get("submitted")
        self.is_detached = self._submitted is not None
        title = order["kind"].partition(" ")[0]
        self._outcome: outcomes.Outcome = {"title": title, "cancelled": False}
        if self.is_detached:
            outcomes.begin(title)
        board.name(title)

    def check(self) -> None:
        if self._submitted is not None and board.is_cancelled(self._submitted):
            self._outcome["cancelled"] = True
            raise DaemonError("the training was cancelled", "train again to go on from there")

    def hear(self, message: dict[str, Any], is_heard: bool) -> None:
        """`is_heard` says whether whoever began the job is still listening."""
        if message["op"] == "progress":
            self._outcome["training"] = last = message["steps"][-1]
            board.show_step(last)
            for step in message["steps"] if self.is_detached else ():
                if step["steps_done"] != step["steps_total"]:
                    streams.note(_line_of(step))
                else:
                    self._outcome["last_line"] = _line_of(step)
        elif self.is_detached and message["op"] in ("done", "failed"):
            fault = {"fault": message["fault"]} if "fault" in message else {}
            is_refused = is_heard and "training" not in self._outcome
            outcomes.end(self._outcome | fault, is_seen=is_refused)


def _line_of(step: dict[str, Any]) -> str:
    """The end of an epoch, for a later wait."""
    if "epoch_loss" not in step:
        return ""
    line = f"epoch {step['epoch']}: loss {step['epoch_loss']:#.5g}"
    if validation := step.get("validation"):
        line += f"; validation loss {validation['loss']:#.5g}"
        if validation.get("accuracy") is not None:
            line += f", accuracy {validation['accuracy']:.2%}"
        line += "".join(f", {name} {n:#.5g}" for name, n in validation.get("metrics", {}).items())
    return f"{line}, the best so far\n" if step.get("wrote_best") else f"{line}\n"
