"""Starts a learner with its first call, which is pickled first so that a failure costs nothing."""

from __future__ import annotations

import os
from typing import Any

from gpud import _adapters
from gpud._client import annotation, endings, second_import, session, warming
from gpud._client.learner import Learner
from gpud._client.options import Options
from gpud._client.queueing import Ticket
from gpud._client.request import Request
from gpud._links import client_side
from gpud._links.client_side import Sharing
from gpud._mirror.context import Context, Seeds
from gpud._system import grant
from gpud._system.datagrams import Fd
from gpud._system.errors import warn
from gpud._system.receipt import Receipt

_has_warned_of_cuda = False


class Launch:
    """A learner's start. It takes this thread's settings; with `seeds` it may run in another."""

    def __init__(
        self,
        options: Options,
        label: str,
        *message: Any,
        seeds: Seeds | None = None,
        sharing: Sharing = Sharing.LASTING,
    ) -> None:
        second_import.refuse_a_worker()
        warming.stop()
        _warn_of_own_context()
        self._options, self._label = options, label
        self._context = Context(options.seeds or seeds, sharing)
        self._follows = self._context.reserve_generators()
        try:
            # Another task's changes must not arrive half-way through the pickling.
            with client_side.turn:
                self._request = Request(self._context, None, "the worker", self._follows, *message)
        except BaseException:
            self._context.release_generators(self._follows)
            raise
        self.learner: Learner | None = None
        self.receipt: Receipt | None = None
        self._ticket, self._pid = Ticket(), os.getpid()
        #: Names the learner even if an interrupt loses the daemon's answer.
        self._request_id = os.urandom(16).hex()

    @property
    def descriptors(self) -> int:
        """How many file descriptors the first call holds until it has been sent."""
        return sum(
            isinstance(each, Fd) for each in (self._request.payload, *self._request.preludes)
        )

    def create(self, keep: bool, replace: bool) -> Any:
        """Creates the learner and returns its proxy. Only then does it replace another."""
        # The daemon ends a provisional learner with this process, even if it is to be kept.
        is_provisional = self._options.request["name"] is not None
        try:
            proxy = self._start(keep=keep, replace=replace, provisional=is_provisional)
        except OSError as error:
            if is_provisional and self.learner is not None:
                annotation.hint_at_namesake(error, self.learner.facts)
            raise
        assert self.learner is not None
        self.learner.is_built = True
        if is_provisional:
            for id in session.current().ask("confirm", id=self.learner.id):
                endings.tell_of_replaced(session.current().ask("info", id=id))
        return proxy

    def discard(self, replaces: bool = False) -> None:
        """Ends a failed `create`'s learner, unless it is built and is kept or replaces one."""
        if self.learner is None:
            session.current().notify("destroy", self._request_id)
        elif self.learner.is_built and (replaces or self.learner.facts["kept"]):
            # The one that it replaces may have gone already.
            session.current().notify("confirm", self.learner.id)
            self.learner.leave_running()
        else:
            self.learner.finish(is_brief=True)

    def run_once(self) -> Any:
        """Returns the first call's result, and ends the learner once that has been loaded."""
        try:
            return self._start(shares_name=True)
        finally:
            if self.learner is None:
                self.discard()
            else:
                self.receipt = self.learner.finish()
            # The user may never read this receipt, so warn if the memory was not freed.
            if self.receipt is not None and self.receipt.outcome == "not freed":
                warn(f"after {self._label}: {self.receipt}")

    def cancel(self) -> None:
        """Withdraws the request or destroys the learner, from another thread."""
        if self._pid != os.getpid():
            return
        self._ticket.withdraw()
        if self.learner is not None:
            self.learner.destroy()

    def _start(self, **fields: object) -> Any:
        try:
            fields |= {"label": self._label, "request_id": self._request_id}
            self.learner = learner = request_learner(
                self._context, self._options, fields, self._ticket
            )
            if self._ticket.is_withdrawn:
                learner.destroy()
            warn_of_logout(learner)
            return learner.load(learner.exchange(self._request))
        finally:
            self._context.release_generators(self._follows)


def request_learner(
    context: Context, options: Options, fields: dict[str, Any], ticket: Ticket | None = None
) -> Learner:
    """Asks the daemon for a learner with this process's interpreter and environment."""
    warming.stop()
    request: dict[str, Any] = {**context.environment.request, **options.request, **fields}
    # A client inside a worker has that worker's limit, which must not be passed on.
    request["env"].pop("GPUD_MEMORY_LIMIT", None)
    return Learner(context, "create", ticket=ticket, request=request)


def warn_of_logout(learner: Learner) -> None:
    if warning := learner.facts.get("logout_warning"):
        warn(warning)


def _warn_of_own_context() -> None:
    global _has_warned_of_cuda
    # A worker's context, such as the gpud kernel's, goes when it is parked or destroyed.
    if _has_warned_of_cuda or grant.is_in_a_learner():
        return
    if any(each.holds_a_context() for each in _adapters.active()):
        _has_warned_of_cuda = True
        warn(
            "this process has initialised CUDA itself, and no destroy can free that memory; "
            "call gpud.hide_gpus() at the top of the notebook, or build everything in the learner"
        )
