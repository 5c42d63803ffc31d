"""Notices that a learner has crashed and gone back to its snapshot, and catches its worker up.

A kept learner can come back from the disk at a snapshot that this client has no mark of. What the
worker lacks is then unknown, so the client is cut off, and `gpud.attach` makes a new one.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from gpud._client import endings, idle_output
from gpud._client.marks import Marks
from gpud._system.errors import DaemonError, Error, warn, without_hint

if TYPE_CHECKING:
    from gpud._client.connection import Connection
    from gpud._client.learner import Learner
    from gpud._mirror.context import Context


class Recovery:
    """What one client knows of its learner's snapshots and crashes."""

    def __init__(self, facts: dict[str, Any], context: Context) -> None:
        self._context = context
        recovery = facts.get("recovery")
        self.is_on = recovery is not None
        #: How many crashes this client knows of. It is told of one that no caller has been.
        self._crashes = 0
        if recovery and recovery["crash"]:
            self._crashes = recovery["crashes"] - (not recovery["crash"]["reported"])
        self._marks = Marks(context) if self.is_on else None
        #: Whether this client has told a crashed worker more than the next one knows.
        self.is_ahead = False
        #: What the worker has said of a snapshot at the end of the present call, if anything.
        self._news: tuple[bool, str | None] | None = None
        #: Whether the last call ended with a snapshot.
        self.is_saved = False
        self.is_cut_off = False
        self._has_called = False
        #: The least number that the present call can have.
        self._number = 0
        #: This client can catch up only a worker that has its calls up to this one.
        self._floor = 0

    def before_request(self, connection: Connection) -> None:
        self._number = connection.last_number + 1
        self._add_mark(connection)

    def _add_mark(self, connection: Connection) -> None:
        if self._marks is not None:
            unfinished = 0 if connection.chain is None else len(connection.chain.futures())
            self._marks.add(connection.last_number, unfinished)

    def note_snapshot(self, last_call: int) -> None:
        self._floor = max(self._floor, last_call)
        if self._marks is not None:
            self._marks.note_snapshot(last_call)

    def before_call(self) -> None:
        self._news, self.is_saved = None, False

    def hear(self, is_saved: bool, complaint: str | None) -> None:
        self._news = is_saved, complaint

    def after_call(self, title: str) -> None:
        self.is_saved, complaint = self._news or (False, None)
        self._has_called = True
        if self.is_saved:
            self._floor = self._number
        if complaint is not None:
            warn(f"{title} {complaint}")

    def check(self, learner: Learner) -> None:
        """Raises, once, if the learner's facts show a crash."""
        recovery = learner.facts.get("recovery")
        if not recovery or recovery["crashes"] <= self._crashes or learner.facts["end"]:
            return
        self._crashes, self.is_ahead = recovery["crashes"], True
        idle_output.show(learner.connection, most=4096)
        learner.connection.close()
        with contextlib.suppress(Error):
            learner.ask("acknowledge")
        raise endings.explain_crash(learner.title, recovery["crash"]) from None

    def hear_refusal(self, learner: Learner, error: DaemonError) -> None:
        """The daemon tells the first user of a setback to go on, which only a new client can."""
        if error.reason == "set back" and self._has_called:
            self.is_cut_off = True
            raise _cut_off(learner, without_hint(error)) from None

    def check_reach(self, learner: Learner) -> None:
        if self.is_cut_off:
            learner.connection.close()
            what = "has gone back to an earlier snapshot, and may lack what this process has sent"
            raise _cut_off(learner, f"{learner.title} {what}")

    def meet(self, kept: tuple[Any, ...], connection: Connection) -> bool:
        """Takes what a restored worker has kept. Returns whether that is from before a crash."""
        has_gone_back, self.is_ahead = self.is_ahead, False
        last_call, has_lost_work = kept[3:]
        if has_gone_back:
            self.is_cut_off = last_call < self._floor
        else:
            self.is_cut_off = has_lost_work or (self._has_called and not last_call)
        if self.is_cut_off:
            connection.hang_up()
            return True
        if self._marks is not None:
            self._add_mark(connection)
            self.note_snapshot(last_call)
        if self._marks is not None and has_gone_back:
            self._marks.rewind()
            self._context.side.rewind(*kept[:3])
        else:
            self._context.side.keep_only(*kept[:2])
        # A worker from a snapshot that is older than this client's first call has never met it.
        self._has_called = bool(last_call)
        return has_gone_back


def _cut_off(learner: Learner, message: str) -> DaemonError:
    attach = f"gpud.attach({learner.facts['name'] or learner.id!r})"
    hint = f"nothing has been retried; {attach} gives a new proxy, to go on from that snapshot"
    return DaemonError(message, hint, "set back")
