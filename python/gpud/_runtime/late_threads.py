"""Keeps a thread that a repeated run has started from acting by itself once the guards are down.

A thread that waits for work may stay, since the worker will give it work of its own. Any other that
runs the user's code would do what its twin in the caller does. It has some time to finish under the
guards. Then it is stopped, and the import is refused. Libraries' threads are exempt.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from gpud._system import origins, thread_states

#: How long an import waits for threads that sleep, and for those that work.
_SLEEP_SECONDS, _WORK_SECONDS, _POLL_SECONDS = 2, 30, 0.002
# fmt: off
#: Through these a thread waits for work. In any other library it waits for that library's results.
_WAITING_MODULES = frozenset({
    "threading", "queue", "selectors", "socket", "socketserver", "asyncio.base_events",
    "multiprocessing.queues", "multiprocessing.connection", "multiprocessing.synchronize",
})
# fmt: on
#: These end by themselves, when other work does.
_FINITE_WAITS = frozenset({"join", "run_until_complete"})


class _Frozen(BaseException):
    """Python makes the exception in the thread that it is raised in, before any handler runs."""

    def __init__(self) -> None:
        threading.Event().wait()


class Started:
    """The threads that one run has started."""

    def __init__(self) -> None:
        #: Each with whether the user's code has asked for it.
        self.threads: dict[threading.Thread, bool] = {}
        #: The futures of what the user's code has submitted to pools.
        self.tasks: list[Any] = []

    def settle(self, earlier: set[threading.Thread]) -> str | None:
        """Waits for all but those. Returns the name of one that has had to be stopped."""
        if self.threads.keys() <= earlier:
            return None
        start = last = time.monotonic()
        slept, was_calm = 0.0, False
        while True:
            # One that has just been given work needs the GIL to show it.
            time.sleep(_POLL_SECONDS)
            threads = [each for each in list(self.threads) if each not in earlier]
            late = [each for each in threads if self._would_act(each)]
            now = time.monotonic()
            is_starting = now - start < _SLEEP_SECONDS and any(map(_runs, threads))
            # Work may pass from one thread to another between two looks.
            was_calm, is_over = (calm := not late and not is_starting), calm and was_calm
            if is_over:
                return None
            if late and all(thread_states.of(each.native_id).is_sleeping for each in late):
                slept += now - last
            last = now
            if late and (slept > _SLEEP_SECONDS or now - start > _WORK_SECONDS):
                return self.stop(earlier) or late[0].name

    def stop(self, earlier: set[threading.Thread]) -> str | None:
        """Stops those that would act, and returns the name of one."""
        late = [e for e in list(self.threads) if e not in earlier and self._would_act(e)]
        for task in self.tasks if late else ():
            task.cancel()
        for thread in late:
            del self.threads[thread]
            _stop(thread)
        return late[0].name if late else None

    def _would_act(self, thread: threading.Thread) -> bool:
        if thread is threading.current_thread() or not (stack := _stack(thread)):
            return False
        users = [each for each in stack if origins.is_users(each.f_globals)]
        if not (users or self.threads[thread]) or _waits_for_work(thread, stack):
            return False
        # Most threads never come here, and `ast` is slow to import.
        from gpud._runtime import quiet_code

        if users:
            return not all(map(quiet_code.is_quiet_from, users))
        return not (isinstance(thread, threading.Timer) and quiet_code.is_quiet(thread.function))


def _stack(thread: threading.Thread) -> list[FrameType]:
    """From the innermost frame outwards."""
    top = sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def _runs(thread: threading.Thread) -> bool:
    is_other = thread.is_alive() and thread is not threading.current_thread()
    return is_other and thread_states.of(thread.native_id).is_running


def _waits_for_work(thread: threading.Thread, stack: list[FrameType]) -> bool:
    state, top = thread_states.of(thread.native_id), stack[0]
    inner = list(itertools.takewhile(lambda each: not origins.is_users(each.f_globals), stack))
    names, modules = {e.f_code.co_name for e in inner}, [e.f_globals.get("__name__") for e in inner]
    is_for_results = len(inner) < len(stack) and not _WAITING_MODULES.issuperset(modules)
    if state.is_running or is_for_results or names & _FINITE_WAITS:
        return False
    match top.f_globals.get("__name__"):
        case "selectors":
            # A server wakes now and then, but only to see whether it is to stop.
            return top.f_locals.get("timeout", 0) in (None, -1) or "serve_forever" in names
        case "socket" | "multiprocessing.connection":
            return top.f_code.co_name in ("accept", "_recv")
        case "threading" if top.f_locals.get("timeout", 0) is not None:
            return False
    is_taking = bool({"get", "acquire"}.intersection(top.f_code.co_names))
    return is_taking and (state.waits_for_a_lock or (not state.is_known and bool(inner)))


def _stop(thread: threading.Thread) -> None:
    """It runs none of the user's code after this, although it may sleep on."""
    from gpud._runtime import quiet_code

    users = [each for each in _stack(thread) if origins.is_users(each.f_globals)]
    how = _Frozen if any(map(quiet_code.outlives_an_exit, users)) else SystemExit
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(how))
    if isinstance(thread, threading.Timer):
        thread.cancel()
    # The worker's end must not wait for it, and a parking loses nothing with it.
    internals = vars(threading)
    internals.get("_shutdown_locks", set()).discard(vars(thread).get("_tstate_lock"))
    if how is _Frozen:
        internals["_active"].pop(thread.ident, None)
