"""Starts a learner with its first call, which is pickled first so that a failure costs nothing."""

from __future__ import annotations

from typing import Any

from gpud import _adapters
from gpud._client.learner import Learner
from gpud._client.options import Options
from gpud._client.queueing import Ticket
from gpud._client.request import Request
from gpud._mirror.context import Context, Seeds
from gpud._system.datagrams import Fd
from gpud._system.errors import warn
from gpud._system.receipt import Receipt

_has_warned_of_cuda = False


class Launch:
    """A learner's start. It takes this thread's settings; with `seeds` it may run in another."""

    def __init__(
        self, options: Options, label: str, *message: Any, seeds: Seeds | None = None
    ) -> None:
        _warn_of_own_context()
        self._options, self._label = options, label
        self._context = Context(options.seeds or seeds)
        self._follows = self._context.reserve_generators()
        try:
            self._request = Request(self._context, None, "the worker", self._follows, *message)
        except BaseException:
            self._context.release_generators(self._follows)
            raise
        self.learner: Learner | None = None
        self.receipt: Receipt | None = None
        self._ticket = Ticket()

    @property
    def descriptors(self) -> int:
        """How many file descriptors the first call holds until it has been sent."""
        return sum(
            isinstance(each, Fd) for each in (self._request.payload, *self._request.preludes)
        )

    def start(self, **fields: object) -> Any:
        """Creates the learner and returns its first call's result. A failure destroys it."""
        request: dict[str, Any] = {
            **self._context.environment.request,
            **self._options.request,
            "label": self._label,
        }
        # A client that runs inside a worker has that worker's limit, which must not be passed on.
        request["env"].pop("GPUD_MEMORY_LIMIT", None)
        try:
            self.learner = learner = Learner(
                self._context, "create", ticket=self._ticket, request=request | fields
            )
            if self._ticket.is_withdrawn:
                learner.destroy()
            return learner.load(learner.exchange(self._request))
        except BaseException:
            self.receipt = None if self.learner is None else self.learner.destroy()
            raise
        finally:
            self._context.release_generators(self._follows)

    def run_once(self) -> Any:
        """Like `start`, but always destroys the learner afterwards."""
        try:
            return self.start(shares_name=True)
        finally:
            if self.learner is not None:
                self.receipt = self.learner.destroy()
                # The user may never read this receipt, so warn if the memory was not freed.
                if self.receipt.outcome == "not freed":
                    warn(f"after {self._label}: {self.receipt}")

    def cancel(self) -> None:
        """Withdraws the request or destroys the learner, from another thread."""
        self._ticket.withdraw()
        if self.learner is not None:
            self.learner.destroy()


def _warn_of_own_context() -> None:
    global _has_warned_of_cuda
    if not _has_warned_of_cuda and any(each.holds_a_context() for each in _adapters.active()):
        _has_warned_of_cuda = True
        warn(
            "this process has initialised CUDA itself, and no destroy can free that memory; "
            "call gpud.hide_gpus() at the top of the notebook, or build everything in the learner"
        )
