"""Knows whether a learner lives, and ends it: by a destroy, a `with` block or a dropped proxy."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from typing import Any

from gpud._client import endings, flushing, idle_output, session
from gpud._client.connection import Connection, HungUp
from gpud._mirror.context import Context
from gpud._pickling.pickling import Pickler
from gpud._remote.protocols import ROOT
from gpud._system.errors import Error
from gpud._system.receipt import Receipt, own_receipt


class Lifetime:
    """The base of `Learner`, which connects to the worker and makes the calls."""

    id: str
    #: The daemon's latest description of the learner.
    facts: dict[str, Any]
    connection: Connection
    #: Whether it ends when its last proxy is dropped.
    _is_owned = False

    def __init__(self, context: Context, is_new: bool) -> None:
        self._session = session.current()
        self._context = context
        #: Whether its first call has succeeded. Until then it has nothing to lose.
        self.is_built = not is_new
        #: Whether it was reached through `gpud.attach`, so that a `with` block does not own it.
        self.is_borrowed = not is_new
        #: For each `with` block that it is in, whether that block ends it.
        self._blocks: list[bool] = []

    def _watch_for_drop(self, is_owned: bool) -> None:
        self._is_owned = is_owned
        drop = functools.partial(_drop, self._session, self.connection, self.id)
        self._finalizer = weakref.finalize(self, drop if is_owned else self.connection.hang_up)
        self._finalizer.atexit = False

    @property
    def outlives_this_process(self) -> bool:
        return not self._is_owned

    @property
    def title(self) -> str:
        return endings.title_of(self.facts)

    @property
    def has_ended(self) -> bool:
        return self.facts["receipt"] is not None

    def check_process(self) -> None:
        if self._session.pid != os.getpid():
            raise Error(
                f"{self.title} belongs to process {self._session.pid}, of which this is a fork",
                "create a learner in this process, or use gpud.fetch before forking",
            )

    def describe(self) -> dict[str, Any]:
        if not self.has_ended:
            self.ask("info")
        return self.facts

    def ask(self, op: str, **fields: object) -> None:
        """Sends the daemon a request about this learner, and updates `facts` from the answer."""
        try:
            facts = session.current().ask(op, id=self.id, **fields)
        except session.NotFound:
            facts = endings.forgotten(self.facts)
        if not self.has_ended:
            self.facts = facts

    def flush(self) -> None:
        if self._session.pid == os.getpid() and not self.has_ended:
            flushing.flush(self.connection)

    def destroy(self) -> Receipt:
        self.flush()
        self._settle("destroy")
        return own_receipt(self.facts["receipt"])

    def finish(self, is_brief: bool = False) -> Receipt | None:
        """Ends it as Python ends. Ctrl-C destroys it. If `is_brief`, it may still be finishing."""
        had_ended = self.has_ended
        try:
            self._finish_submitted()
            self._settle("finish", is_brief=is_brief)
        except KeyboardInterrupt:
            self.destroy()
            raise
        if not self.has_ended:
            endings.tell_of_finishing("the learner", self.id)
            return None
        if not had_ended:
            endings.tell_of_unfinished(self.facts)
        return own_receipt(self.facts["receipt"])

    def enter_block(self) -> None:
        self._blocks.append(not (self.is_borrowed or self.facts["kept"]))

    def leave_block(self) -> None:
        # A forked child leaves its parent's blocks when it exits.
        if self._blocks and self._blocks.pop() and self._session.pid == os.getpid():
            self.finish()

    def leave_running(self) -> None:
        """Lets a learner outlast this object, whose proxy the user has not been given."""
        self._is_owned = False
        self._finalizer.detach()
        self.connection.hang_up()
        found = f"gpud.attach({self.id!r}) finds it"
        print(f"gpud: the new {self.title} has been built; {found}", file=sys.stderr)

    def join_threads(self) -> None:
        """Has an idle worker wait for its threads, as the first step of its end."""
        from gpud._worker.finishing import join_threads

        self._finish_submitted()
        with contextlib.suppress(Error, HungUp):
            if self._is_owned and self.connection.is_ready and self.describe()["state"] == "ready":
                # Not as a `Request`, which would also send the globals that have changed.
                call = Pickler().pickle(("apply", ROOT, join_threads, (), {})).pack()
                self.connection.call([], call, lambda: None)

    def _finish_submitted(self) -> None:
        """Waits for its submitted calls and their callbacks, which a normal end must not lose."""
        while True:
            if (chain := self.connection.chain) and chain.thread is not threading.current_thread():
                chain.thread.join(endings.QUIET_SECONDS)
                if chain.thread.is_alive():
                    hint = "Ctrl-C gives them up, and with keep=True they would go on by themselves"
                    print(f"gpud: waiting for the calls of {self.title}; {hint}", file=sys.stderr)
                    chain.thread.join()
            # A callback may submit more.
            elif not (self.connection.callbacks and self.connection.callbacks.wait()):
                return

    def _settle(self, op: str, **fields: object) -> None:
        """Ends the learner, or waits for its end, and shows the last of its output."""
        if not self.has_ended:
            self.ask(op, **fields)
        self._finalizer.detach()
        idle_output.show(self.connection, most=4096)
        if self.has_ended and self.connection.lock.acquire(blocking=False):
            # A call that is under way on this thread or another still needs them.
            if not self.connection.in_call:
                self._context.side.close()
            self.connection.lock.release()

    def _give_up(self) -> None:
        if self.is_built:
            outcome = (
                f"so no longer waiting; {self.title} is kept, and its call has not stopped yet. "
                f"To give it up, call its destroy(), or run `gpud destroy {self.id}`"
            )
        else:
            outcome = f"so {self.title} was destroyed: {self.destroy()}"
        print(f"gpud: interrupted twice, {outcome}", file=sys.stderr)

    def why_lost(self, parkings: int) -> Error:
        """Why a worker has hung up in the middle of its work, after so many parkings."""
        if not self.has_ended:
            self.ask("wait", parkings=parkings)
        if self.has_ended:
            return self.why_ended()
        if crash := (self.facts.get("recovery") or {}).get("crash"):
            return endings.explain_crash(self.title, crash)
        return endings.explain_setback(self.title, self.facts)

    def why_ended(self) -> Error:
        self._settle("wait")
        return endings.explain(self.title, self.facts)


def _drop(own: session.Session, connection: Connection, id: str) -> None:
    """Lets a learner finish once its last proxy has gone."""
    connection.release(ROOT, 0)
    own.notify("finish", id, is_brief=True)
