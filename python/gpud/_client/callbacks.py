"""Runs the callbacks of one learner's futures.

They have a thread of their own, so that one may wait for a later future.
"""

from __future__ import annotations

import atexit
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_Entry = tuple[Future[Any], Callable[[Any], object]]


class Callbacks:
    def __init__(self) -> None:
        #: Each stays here until it has returned. The thread lives while there is one.
        self._entries: list[_Entry] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, future: Future[Any], callback: Callable[[Any], object]) -> None:
        with self._changed:
            self._entries.append((future, callback))
            self._changed.notify_all()
            # Now, since Python 3.12 starts no thread once it is exiting.
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="gpud-callbacks", daemon=True
                )
                self._thread.start()
                _used.add(self)

    def wake(self) -> None:
        """Call it when a future is done."""
        with self._changed:
            self._changed.notify_all()

    def wait(self, only_due: bool = False) -> bool:
        """Waits for all callbacks, or for those of finished futures. False if there were none."""
        thread = self._thread
        # It is dead in a forked child.
        if thread is None or thread is threading.current_thread() or not thread.is_alive():
            return False
        with self._changed:
            had_any = bool(self._entries)
            self._changed.wait_for(lambda: not (self._due() if only_due else self._entries))
            return had_any

    def _due(self) -> _Entry | None:
        return next((each for each in self._entries if each[0].done()), None)

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._due() or not self._entries)
            if (entry := self._due()) is None:
                self._thread = None
                return False
        future, callback = entry
        try:
            callback(future)
        except BaseException:
            print(f"gpud: a callback of {future!r} has raised:", file=sys.stderr)
            traceback.print_exc()
        finally:
            with self._changed:
                self._entries.remove(entry)
                self._changed.notify_all()
        return True


_used: weakref.WeakSet[Callbacks] = weakref.WeakSet()


@atexit.register
def _finish() -> None:
    """The exit does not wait for a kept learner's calls, but must not cut a callback short."""
    for each in list(_used):
        each.wait(only_due=True)
