"""Takes the snapshots that a cell ends with while the notebook goes on: for a file, or recovery."""

from __future__ import annotations

import os
from typing import Any

from gpud._runtime import recovery
from gpud._snapshot import refusals
from gpud._system.errors import Error, without_hint
from gpud._system.units import format_bytes
from gpud._wire import faults
from gpud._worker.protection import Protection


def after_cell(protection: Protection, checkpoint: dict[str, Any] | None) -> dict[str, Any]:
    """The front's answer: the "lines" to show, and a checkpoint's "failure"."""
    answer: dict[str, Any] = {"lines": [], "failure": None, "is_saved": False}

    def note(is_saved: bool, complaint: str | None) -> None:
        answer["is_saved"] = is_saved
        answer["lines"] += [f"The notebook {complaint}."] if complaint else []

    protection.check_device()
    if checkpoint is not None:
        try:
            answer["lines"] += _write(protection, checkpoint)
        except Error as error:
            answer["failure"] = type(error).__name__, without_hint(error), _hint(error)
        except Exception as error:
            answer["failure"] = "DaemonError", f"no checkpoint: {faults.explain(error)}", ""
    if recovery.schedule is not None:
        with protection.telling(note):
            recovery.schedule.catch_up()
    return answer


def _write(protection: Protection, request: dict[str, Any]) -> list[str]:
    label = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
    written = protection.checkpoint(request | {"label": label}, lambda: None)
    lines = [f"Wrote {format_bytes(written['nbytes'])} to {written['path']}."]
    return lines + [f"It lacks: {refusals.listed(written['lacks'])}."] * bool(written["lacks"])


def _hint(error: Error) -> str:
    is_part = error.reason == "not picklable"
    return "delete that variable, or add --force to leave it out" if is_part else error.hint
