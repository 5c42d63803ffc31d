"""Remembers what a worker had been told after each call at which it may have a snapshot.

A parking, another client or a queued call can take one that this client hears of only later. After
a crash it must send exactly what that snapshot lacks: more would undo the learner's own work.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gpud._links.exchanged import Exchanged
from gpud._mirror.context import Context


class _Mark(NamedTuple):
    #: It covers the calls with numbers up to this, and no later one.
    last_call: int
    told: Any
    #: What has been sent and what has come back, from here to the next mark.
    exchanged: tuple[Exchanged, Exchanged]


class Marks:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: The first is that of the newest snapshot that is known of.
        self._marks: list[_Mark] = []
        #: The last call whose own mark has been dropped.
        self._dropped = 0
        self.add(0, 0)

    def add(self, last_call: int, unfinished: int) -> None:
        """Call it before the next call is pickled. So many submitted calls have not ended."""
        if self._marks and self._marks[-1].last_call == last_call:
            return
        self._context.side.exchanged = exchanged = Exchanged(), Exchanged()
        self._marks.append(_Mark(last_call, self._context.mark(), exchanged))
        # A worker tells of a snapshot as it begins the next call. One more may have been given up.
        while len(self._marks) > unfinished + 3:
            self._dropped = self._merge(1).last_call

    def note_snapshot(self, last_call: int) -> None:
        """The learner's snapshot is from after that call of this client's, and before its next."""
        while last_call > max(self._dropped, self._marks[0].last_call) and len(self._marks) > 1:
            del self._marks[0]

    def rewind(self) -> None:
        """Has the next call send all that the snapshot lacks."""
        while len(self._marks) > 1:
            self._merge(1)
        self._context.side.exchanged = self._marks[0].exchanged
        self._context.rewind(self._marks[0].told)

    def _merge(self, at: int) -> _Mark:
        mark = self._marks.pop(at)
        for earlier, later in zip(self._marks[at - 1].exchanged, mark.exchanged, strict=True):
            earlier.add(later)
        return mark
