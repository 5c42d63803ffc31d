"""Decides when a learner that was made with `recover` needs a new snapshot."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

#: Training between two snapshots lasts at least this many times as long as the last one took.
_LEAST_WORK = 4
#: Waiting for other threads, and trying again after a failure, may each take this share of time.
_WASTE = 1 / 20
_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 0.5, 60


class Schedule:
    def __init__(self, every: float, take: Callable[[bool], bool]) -> None:
        """`take` says whether it has made a snapshot. It raises only if this is the first."""
        self._every, self._take = every, take
        # A restored worker does not know how old its snapshot is.
        self._last, self._cost = -math.inf, 0.0
        #: How long after the last attempt the next is due.
        self._pause = every
        #: How long a snapshot waits for a thread or child that is still at work.
        self.patience = min(max(every * _WASTE, _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS)
        #: Whether the learner may have changed since the last snapshot.
        self.is_behind = False

    @property
    def is_due(self) -> bool:
        return self.is_behind and time.monotonic() - self._last >= self._pause

    def catch_up(self, is_first: bool = False) -> None:
        """Call it at the end of a call."""
        if is_first or self.is_due:
            began = time.monotonic()
            is_saved = self._take(is_first)
            self._last = time.monotonic()
            self._cost, self.is_behind = self._last - began, False
            self._pause = self._every if is_saved else min(self._every, self._cost / _WASTE)

    def after_step(self, paused: Callable[[], AbstractContextManager[object]]) -> None:
        """Inside `paused`, the learner is as it would be if its call ended here."""
        self.is_behind = True
        if self.is_due and time.monotonic() - self._last >= _LEAST_WORK * self._cost:
            with paused():
                self.catch_up()


#: None unless the learner was made with `recover`.
schedule: Schedule | None = None
