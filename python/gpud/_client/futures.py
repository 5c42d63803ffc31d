"""Defines the future that `gpud.submit` returns."""

from __future__ import annotations

import concurrent.futures
import sys
import traceback
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from gpud._client.connection import Connection

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """A submitted call. It can be awaited, and `cancel` also stops a call that is running."""

    #: Here too, for `__del__` after an interrupted `__init__`.
    is_seen = True

    def __init__(self, connection: Connection, title: str) -> None:
        super().__init__()
        self._connection, self.title = connection, title
        #: The call's number on its connection.
        self.number = 0
        #: To the base class it stays pending, since that refuses to cancel what is running.
        self.has_begun = False
        self.is_seen = False
        #: Called when its result or its error is first asked for.
        self.on_seen: Callable[[], object] = tuple
        self.add_done_callback(Future._on_done)

    def running(self) -> bool:
        return self.has_begun and not self.done()

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        finally:
            self._see()
            # The traceback of the error that it raises must not keep it in a cycle.
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._see()
        return error

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        # Ctrl-C cancels the task that awaits, which must end only the wait.
        return asyncio.shield(asyncio.wrap_future(self)).__await__()

    def __repr__(self) -> str:
        state = "running" if self.has_begun else "queued"
        if self.done():
            state = "cancelled" if self.cancelled() else "raised" if self._error() else "finished"
        return f"<gpud call of {self.title}, {state}>"

    def __del__(self) -> None:
        if not self.is_seen and (error := self._error()) is not None and sys.stderr is not None:
            print(f"gpud: no one has asked why the submitted {self.title} failed:", file=sys.stderr)
            traceback.print_exception(error)

    def _error(self) -> BaseException | None:
        return super().exception() if self.done() and not self.cancelled() else None

    def _see(self) -> None:
        if self.done() and not self.is_seen:
            self.is_seen = True
            self.on_seen()

    def _on_done(self: Any) -> None:
        if self.cancelled():
            self._connection.cancel(self.number)
            # This wakes `concurrent.futures.wait` and `as_completed`.
            self.set_running_or_notify_cancel()
