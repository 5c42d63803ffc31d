"""Notices that a learner has crashed and gone back to its snapshot, and catches its worker up."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from gpud._client import endings, idle_output
from gpud._system.errors import Error, warn

if TYPE_CHECKING:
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
        #: What the worker had been told by the last snapshot that this client has heard of.
        self._mark = context.mark() if self.is_on else None
        #: Whether this client has told a crashed worker more than the next one knows.
        self.is_ahead = False
        #: What the worker has said of a snapshot at the end of the present call, if anything.
        self._news: tuple[bool, str | None] | None = None
        #: Whether the last call ended with a snapshot.
        self.is_saved = False

    def before_call(self) -> None:
        self._news, self.is_saved = None, False

    def hear(self, is_saved: bool, complaint: str | None) -> None:
        self._news = is_saved, complaint

    def after_call(self, title: str) -> None:
        self.is_saved, complaint = self._news or (False, None)
        if self.is_saved:
            self._mark = self._context.mark()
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

    def meet(self, kept: tuple[Any, ...]) -> bool:
        """Takes what a restored worker has kept. Returns whether that is from before a crash."""
        has_gone_back, self.is_ahead = self.is_ahead, False
        if has_gone_back:
            self._context.rewind(self._mark)
            self._context.side.rewind(*kept)
        else:
            self._context.side.keep_only(*kept[:2])
        return has_gone_back
