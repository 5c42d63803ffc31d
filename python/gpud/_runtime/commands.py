"""Tells whether a module can notice that one of its commands has failed in a repeated run."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Commands:
    """Those whose result the user's code takes."""

    def __init__(self) -> None:
        self._outcomes: list[Any] = []

    def note(self, outcome: Any, callers: Iterator[FrameType]) -> None:
        """The outcome is a `Popen`, or the status that `os.system` gave."""
        if not _is_result_dropped(callers):
            self._outcomes.append(outcome)

    def has_any_failed(self) -> bool:
        return any(getattr(each, "returncode", each) for each in self._outcomes)


def _is_result_dropped(callers: Iterator[FrameType]) -> bool:
    """Whether the call is a statement by itself, and raises nothing if the command fails."""
    for frame in callers:
        module = str(frame.f_globals.get("__name__"))
        if module == "subprocess":
            if frame.f_code.co_name == "check_call" or frame.f_locals.get("check"):
                return False
        elif not module.startswith("gpud."):
            later = (e for e in dis.get_instructions(frame.f_code) if e.offset > frame.f_lasti)
            return next(later).opname == "POP_TOP"
    return False
