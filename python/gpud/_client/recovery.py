"""Notices that a learner has crashed and gone back to its snapshot, and catches its worker up."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from gpud._client import endings, idle_output
from gpud._client.marks import Marks
from gpud._system.errors import Error, warn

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

    def before_request(self, connection: Connection) -> None:
        if self._marks is not None:
            unfinished = 0 if connection.chain is None else len(connection.chain.futures())
            self._marks.add(connection.last_number, unfinished)

    def note_snapshot(self, last_call: int) -> None:
        if self._marks is not None:
            self._marks.note_snapshot(last_call)

    def before_call(self) -> None:
        self._news, self.is_saved = None, False

    def hear(self, is_saved: bool, complaint: str | None) -> None:
        self._news = is_saved, complaint

    def after_call(self, title: str) -> None:
        self.is_saved, complaint = self._news or (False, None)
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

    def meet(self, kept: tuple[Any, ...], connection: Connection) -> bool:
        """Takes what a restored worker has kept. Returns whether that is from before a crash."""
        has_gone_back, self.is_ahead = self.is_ahead, False
        if self._marks is not None:
            self.before_request(connection)
            self._marks.note_snapshot(kept[3])
        if self._marks is not None and has_gone_back:
            self._marks.rewind()
            self._context.side.rewind(*kept[:3])
        else:
            self._context.side.keep_only(*kept[:2])
        return has_gone_back
