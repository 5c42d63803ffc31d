"""Gives the threads that a repeated run has started time to finish, while their writes are drafted.

What is still there afterwards is left to `late_threads`, which sees only system calls. So the
import is refused if the user's `Timer` is still set, or if a file is mapped for writing and a
thread can wake by itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
import traceback
from types import FrameType
from typing import cast

from gpud._runtime import late_threads, remains
from gpud._system import origins, thread_states

#: How long an import waits for the user's threads while they sleep, and while they work.
_SLEEP_SECONDS, _WORK_SECONDS = 0.25, 30
#: How long it waits for a library's thread to start, and for any to give up a lock.
_PATIENCE_SECONDS, _POLL_SECONDS = 2, 0.002
_MOST_LOOKS = 100
#: Through these a thread waits for work, although it may wake now and then.
_WAITING_MODULES = frozenset({"queue", "multiprocessing.queues", "socketserver"})
#: Their threads run nothing of the user's.
_HOUSEKEEPING = frozenset({"tqdm", "pymongo", "multiprocessing", "tensorboard", "tensorboardX"})
#: Their code holds locks that the whole process needs.
_LOCKING_PACKAGES = frozenset({"loguru", "importlib", "_frozen_importlib"})
#: The names of the threads that this process has stopped.
stopped: list[str] = []


class _Frozen(BaseException):
    """Halts a thread for good, since it might catch `SystemExit`, or act in a `finally` block.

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
        #: Those that an import has waited for in vain.
        self._lasting: set[threading.Thread] = set()
        #: Whether a library has lost a thread, which it may not start again.
        self.has_stopped_a_librarys = False

    def settle(self, earlier: set[threading.Thread]) -> None:
        """Waits for all but the `earlier`."""
        start = last = time.monotonic()
        slept, calm_looks = 0.0, 0
        # Work may pass from one thread to another between two looks.
        while calm_looks < 2 and self._others(earlier | self._lasting):
            # One that has just been given work needs the GIL to show it.
            time.sleep(_POLL_SECONDS)
            threads, now = self._others(earlier | self._lasting), time.monotonic()
            busy = [each for each in threads if self._is_at_users_work(each)]
            is_starting = now - start < _PATIENCE_SECONDS and any(map(_runs, threads))
            calm_looks = 0 if busy or is_starting else calm_looks + 1
            if busy and all(thread_states.of(each.native_id).is_sleeping for each in busy):
                slept += now - last
            last = now
            if slept > _SLEEP_SECONDS or now - start > _WORK_SECONDS:
                return self._lasting.update(busy)

    def stop(self, maps_a_file: bool) -> str | None:
        """Stops those that may not stay, and returns how to name what one would do."""
        threads = self._others(set())
        for timer in (timers := [e for e in threads if self._is_users_timer(e)]):
            cast(threading.Timer, timer).cancel()
        late = [e for e in threads if maps_a_file and e not in timers and self._may_act(e)]
        for thread in late:
            self.has_stopped_a_librarys |= not self.threads.pop(thread)
            _stop(thread)
        if late:
            return f"what its thread {late[0].name!r} may write to a mapped file"
        return "what its `Timer` does later" if timers else None

    def _is_users_timer(self, thread: threading.Thread) -> bool:
        is_set = isinstance(thread, threading.Timer) and not thread.finished.is_set()
        return is_set and self.threads.get(thread, False)

    def _others(self, earlier: set[threading.Thread]) -> list[threading.Thread]:
        found = self.threads.keys() - earlier - {threading.current_thread()}
        return [each for each in found if each.is_alive()]

    def _is_at_users_work(self, thread: threading.Thread) -> bool:
        stack = _stack(thread)
        has_users = any(origins.is_users(each.f_globals) for each in stack)
        return (has_users or self._is_users_timer(thread)) and not _waits_for_work(thread, stack)

    def _may_act(self, thread: threading.Thread) -> bool:
        stack = _stack(thread)
        is_own = not self.threads[thread] and not _HOUSEKEEPING.isdisjoint(map(_package, stack))
        # One that waits for work runs for a moment each time that it wakes.
        for _ in range(0 if is_own else _MOST_LOOKS):
            if not (stack := _stack(thread)) or _waits_for_work(thread, stack):
                return False
            time.sleep(_POLL_SECONDS)
        return not is_own


def _stack(thread: threading.Thread) -> list[FrameType]:
    """From the innermost frame outwards."""
    top = sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def _runs(thread: threading.Thread) -> bool:
    return thread.is_alive() and thread_states.of(thread.native_id).is_running


def _waits_for_work(thread: threading.Thread, stack: list[FrameType]) -> bool:
    if _runs(thread):
        return False
    is_waiting = any(each.f_globals.get("__name__") in _WAITING_MODULES for each in stack[:6])
    return is_waiting or remains.rests(thread.native_id or 0)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _may_be_frozen(thread: threading.Thread) -> bool:
    """First waits a while for a moment at which it holds no lock that others will need."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while packages := _LOCKING_PACKAGES.intersection(map(_package, _stack(thread))):
        if time.monotonic() > deadline:
            # It is blocked. In an import, it would also block each later import of that module.
            return packages.isdisjoint({"importlib", "_frozen_importlib"})
        time.sleep(_POLL_SECONDS)
    return True


def _stop(thread: threading.Thread) -> None:
    """It runs none of the user's code after this, although it may sleep on."""
    stopped.append(thread.name)
    how = _Frozen if _may_be_frozen(thread) else SystemExit
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(how))
    late_threads.do_not_wait_for(thread)
    # A parking loses nothing with it.
    if how is _Frozen:
        vars(threading)["_active"].pop(thread.ident, None)
