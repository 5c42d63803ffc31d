"""Keeps how submitted work has ended, until someone has waited for it and more is submitted.

It is all in `state.outcomes`, in built-in types, so that a snapshot holds it. An outcome has the
fields of the proto's `WorkResult`, and one of these:

- "fault": how a typed job failed.
- "failure": a Python call's pickled `Failure`.
- "result": a Python call's pickled result, and by key the objects that stay here.

A learner that has gone back to a snapshot has no outcome, but only words about the one "before".
"""

from __future__ import annotations

import contextlib
from typing import Any

from gpud._pickling.state import state
from gpud._runtime import board, streams
from gpud._system.errors import DaemonError
from gpud._wire import faults
from gpud._wire.job import Job

Outcome = dict[str, Any]

_MOST_FAILURES = 100
_SHOWN = ("title", "cancelled", "error", "value", "training", "call")


def begin(title: str) -> None:
    kept = state.outcomes
    if kept.get("is_collected", True):
        kept.update(failures=[], last=None, is_collected=False, output_from=streams.written() or 0)
    earlier, kept["last"] = kept["last"], None
    board.name(title)
    _show()
    # Before any output, since a wait leaves out what comes while no submitted work runs.
    board.show_submitted(True)
    if earlier:
        # A wait would have shown it as a part of the result.
        streams.note(earlier.get("last_line", ""))


def end(outcome: Outcome, is_seen: bool = False) -> None:
    kept = state.outcomes
    kept["last"] = outcome
    is_failure = not outcome["cancelled"] and ("fault" in outcome or "failure" in outcome)
    if is_seen:
        kept["is_collected"] = not kept["failures"]
    elif is_failure and len(kept["failures"]) < _MOST_FAILURES:
        if kept["failures"]:
            # A wait raises only the first.
            why = outcome.get("error") or outcome["fault"]["message"]
            streams.note(f"gpud: {outcome['title']} has failed too: {why}\n")
        kept["failures"].append(outcome)
    kept["output_until"] = streams.written() or 0
    _show()
    board.show_submitted(False)
    streams.discard_untaken()


def mark_as_seen(call: str) -> None:
    """The submitter has looked at this call's future."""
    if kept := state.outcomes:
        kept["failures"] = [each for each in kept["failures"] if each.get("call") != call]
        if not kept["failures"] and (kept["last"] or {}).get("call") == call:
            kept["is_collected"] = True
            _hand_over(kept["last"])
            _show()


def _hand_over(outcome: Outcome) -> None:
    """Objects that a client has proxies for must go when it drops those, with their memory."""
    if outcome.get("result") and outcome["result"][1]:
        outcome["result"] = None


def answer_wait(job: Job) -> None:
    """Runs the job "wait". The worker comes to it once it has done what was submitted before."""
    kept = state.outcomes

    def work() -> tuple[Outcome, None]:
        if kept and not _all():
            raise DaemonError(
                "the learner has gone back to a snapshot, and has lost any work since then"
                + kept.get("before", ""),
                "submit again what is missing",
            )
        if not (outcome := next(iter(_all()), None)):
            raise DaemonError(
                "nothing has been submitted to this learner",
                "submit work with gpud.submit, or with `gpud train --detach`",
            )
        kept["is_collected"] = True
        _show()
        if "fault" in outcome and not outcome["cancelled"]:
            raise _Failed(outcome["fault"])
        return {name: outcome[name] for name in _SHOWN if name in outcome}, None

    with contextlib.closing(job):
        job.run(work, lambda e: e.args[0] if isinstance(e, _Failed) else faults.describe(e))


class _Failed(Exception):
    """Carries a typed job's fault."""


def collect(_: object, call: str) -> tuple[bytes | None, Any] | None:
    """A call's "failure" and "result", for Python's `gpud.wait`. None if it is no longer kept."""
    found = next((each for each in _all() if each.get("call") == call), None)
    if found is None:
        return None
    failure, result = found.get("failure"), found.get("result")
    if failure is None and result is None:
        raise DaemonError(
            f"the result of {found['title']} has objects that stay in the learner, and proxies for "
            "those have been handed out already",
            "to reach such an object more than once, keep it in an attribute of the learner",
        )
    _hand_over(found)
    return failure, result


def _all() -> list[Outcome]:
    """The first is the one that a wait gets."""
    return list(filter(None, [*state.outcomes.get("failures", ()), state.outcomes.get("last")]))


def save_output() -> None:
    """Call it before a parking, since the keeper has the output and ends with this worker."""
    if _all():
        state.outcomes["output"] = streams.save(state.outcomes["output_from"])


def resume(went_back: bool) -> None:
    """Call it after a restore. If the learner `went_back`, its last work need not be the latest."""
    if went_back:
        before = _before_snapshot()
        state.outcomes = {"failures": [], "last": None, "is_collected": True, "before": before}
    if kept := state.outcomes:
        if output := kept.pop("output", None):
            streams.recall(output)
        else:
            kept["output_from"] = kept["output_until"] = 0
        _show()


def _before_snapshot() -> str:
    if not (outcome := next(iter(_all()), None)):
        return str(state.outcomes.get("before", ""))
    if outcome["cancelled"]:
        end = "was cancelled"
    elif failure := outcome.get("error") or outcome.get("fault", {}).get("message"):
        end = f"failed: {failure.splitlines()[-1]}"
    else:
        end = f"returned {outcome['value']}" if "value" in outcome else "finished"
    return f"; before that snapshot, {outcome['title']} {end}"


def _show() -> None:
    kept = state.outcomes
    board.show_outcome(not kept["is_collected"], kept["output_from"], kept.get("output_until", 0))
