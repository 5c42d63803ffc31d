"""Keeps a worker's import of the caller's module from making that module's learners again."""

from __future__ import annotations

import sys
from typing import Any

from gpud._links.absent import Absent

_HINT = 'use it in a function, or under `if __name__ == "__main__":`'


class _CallersLearner(Absent):
    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_gpud_"):
            self._gpud_refuse()
        super().__setattr__(name, value)


def stand_in() -> Any:
    """During such an import, what takes a learner's place. Its use raises."""
    runs: Any = sys.modules.get("gpud._runtime.second_run")
    if not (runs and (run := runs.current()) and run.module):
        return None
    why = f"a worker has imported {run.module} again, and leaves its learners and calls to you"
    return _CallersLearner(why, _HINT)


def refuse_a_worker() -> None:
    if (found := stand_in()) is not None:
        found._gpud_refuse()
