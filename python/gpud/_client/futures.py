"""Defines the future that `gpud.submit` returns."""

from __future__ import annotations

import concurrent.futures
import contextlib
import sys
import traceback
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from gpud._client.callbacks import Callbacks
from gpud._client.connection import Connection

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """A call from `gpud.submit`. It works with `concurrent.futures.as_completed` and `await`.

    Ctrl-C or a timeout in `result` or `await` ends only the wait, also under `asyncio.wait_for`.

    `cancel()` keeps a queued call from running, and raises `KeyboardInterrupt` in a running one.
    The learner keeps what that had done, and the next call waits until it has stopped.

    Callbacks run one at a time in a thread of gpud's, and may call the learner or wait for other
    futures. Your exit waits for those of calls that have ended. A future that fails, and whose
    result no one asks for, prints its error when it is dropped.
    """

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
        self._callbacks = connection.callbacks = connection.callbacks or Callbacks()
        super().add_done_callback(Future._on_done)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            self._callbacks.add(self, fn)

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
        return self._awaited().__await__()

    async def _awaited(self) -> T:
        """`wrap_future` would cancel the call or take its error, for a task that has given up."""
        import asyncio

        loop, is_done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            # The loop may have been closed.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(is_done.set)

        super().add_done_callback(wake)
        await is_done.wait()
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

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
        self._callbacks.wake()
        if self.cancelled():
            self._connection.cancel(self.number)
            # This wakes `concurrent.futures.wait` and `as_completed`.
            self.set_running_or_notify_cancel()
