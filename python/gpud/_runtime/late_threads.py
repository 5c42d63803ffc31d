"""Keeps a thread that a repeated run has started from acting by itself once the guards are down.

A thread that waits for work may stay, since the worker will give it work of its own. Any other that
runs the user's code would do what its twin in the caller does. It has some time to finish under the
guards. Then it is stopped, and the import is refused. The same holds for a library's thread that
will wake by itself, or on a change to a file, and has one of the user's `jobs`.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
import threading
import time
import traceback
from types import CodeType, FrameType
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
#: Their code holds locks that the whole process needs.
_LOCKING_PACKAGES = frozenset({"loguru", "importlib", "_frozen_importlib", "gpud"})
#: The names of the threads that this process has stopped.
stopped: list[str] = []


class _Frozen(BaseException):
    """Halts for good a thread that would catch `SystemExit`, or act in a `finally` block.

    Python makes an exception in the thread that it is raised in, before any handler runs.
    """

    def __init__(self) -> None:
        # A thread that logs without a pause is nearly always stopped while it holds these.
        if logging := sys.modules.get("logging"):
            handlers = (reference() for reference in list(logging._handlerList))
            for lock in logging._lock, *(getattr(each, "lock", None) for each in handlers):
                # It may hold one several times. A release fails once it does not.
                with contextlib.suppress(RuntimeError):
                    while lock and type(lock) is type(logging._lock):
                        lock.release()
        threading.Event().wait()


class Started:
    """The threads that one run has started."""

    def __init__(self) -> None:
        #: Each with whether the user's code has asked for it.
        self.threads: dict[threading.Thread, bool] = {}
        #: The futures of what the user's code has submitted to pools.
        self.tasks: list[Any] = []
        #: The code of the user's modules that have run.
        self.modules: list[CodeType] = []
        #: Whether a library has lost a thread, which it may not start again.
        self.has_stopped_a_librarys = False

    def settle(self, earlier: set[threading.Thread]) -> str | None:
        """Waits for all but the `earlier`. Returns the name of one that has had to be stopped."""
        if self.threads.keys() <= earlier:
            return None
        start = last = time.monotonic()
        slept, calm_looks = 0.0, 0
        while True:
            # One that has just been given work needs the GIL to show it.
            time.sleep(_POLL_SECONDS)
            threads = [each for each in list(self.threads) if each not in earlier]
            late = [each for each in threads if self._would_act(each)]
            now = time.monotonic()
            is_starting = now - start < _SLEEP_SECONDS and any(map(_runs, threads))
            # Work may pass from one thread to another between two looks.
            calm_looks = 0 if late or is_starting else calm_looks + 1
            if calm_looks == 2:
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
            is_users = self.threads.pop(thread)
            if is_users or not self._withdraw_jobs(thread):
                self.has_stopped_a_librarys |= not is_users
                _stop(thread)
        return late[0].name if late else None

    def _withdraw_jobs(self, thread: threading.Thread) -> bool:
        from gpud._runtime import jobs

        stack = _stack(thread)
        return not _users(stack) and jobs.withdraw(stack, self.modules)

    def _would_act(self, thread: threading.Thread) -> bool:
        if thread is threading.current_thread() or not (stack := _stack(thread)):
            return False
        users, is_librarys = _users(stack), not self.threads.get(thread)
        # A watcher of files waits for work, but the same changes would give it to both processes.
        may_watch = is_librarys and not users and thread_states.are_files_watched()
        if _waits_for_work(thread, stack) and not may_watch:
            return False
        # Most threads never come here, and `ast` is slow to import.
        from gpud._runtime import jobs, quiet_code

        if users:
            return not all(map(quiet_code.is_quiet_from, users))
        if is_librarys:
            return jobs.has_any(stack, self.modules)
        return not (isinstance(thread, threading.Timer) and quiet_code.is_quiet(thread.function))


def _stack(thread: threading.Thread) -> list[FrameType]:
    """From the innermost frame outwards."""
    top = sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def _users(stack: list[FrameType]) -> list[FrameType]:
    return [each for each in stack if origins.is_users(each.f_globals)]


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


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_pythons(frame: FrameType) -> bool:
    return _package(frame) in sys.stdlib_module_names or _package(frame) == "gpud"


def _may_be_frozen(thread: threading.Thread) -> bool:
    """First waits a while for a moment at which it holds no lock that others will need."""
    deadline = time.monotonic() + _SLEEP_SECONDS
    while packages := _LOCKING_PACKAGES.intersection(map(_package, _stack(thread))):
        if time.monotonic() > deadline:
            # It is blocked. In an import, it would also block each later import of that module.
            return packages.isdisjoint({"importlib", "_frozen_importlib"})
        time.sleep(_POLL_SECONDS)
    return True


def _stop(thread: threading.Thread) -> None:
    """It runs none of the user's code after this, although it may sleep on."""
    from gpud._runtime import quiet_code

    stopped.append(thread.name)
    # Python's own handlers only release what the thread holds.
    frames = [each for each in _stack(thread) if not _is_pythons(each)]
    ident = ctypes.c_ulong(thread.ident or 0)
    outlives = any(map(quiet_code.outlives_an_exit, frames))
    how = _Frozen if outlives and _may_be_frozen(thread) else SystemExit
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(how))
    if isinstance(thread, threading.Timer):
        thread.cancel()
    # The worker's end must not wait for it, and a parking loses nothing with it.
    internals = vars(threading)
    internals.get("_shutdown_locks", set()).discard(vars(thread).get("_tstate_lock"))
    if how is _Frozen:
        internals["_active"].pop(thread.ident, None)
