"""Keeps the threads and processes that a repeated run leaves from repeating what their twins do.

If all of them rest, as `waits` defines that, nothing can happen until the worker gives them work,
and they are let go. Otherwise the tracer stays, and follows each that can wake by itself, each that
one of those starts, and each that one of those wakes from its rest. These are the *late threads*.

A late thread may compute, measure, print and log, and write to what the run has made. Any other
change to a file, request to a server or signal to another program fails before it happens, as does
what `late_counting` describes, and the learner's next call raises. A repeat of that call runs, so
the learner's state stays within reach.

A late thread is not judged while it does the worker's own work. `late_work` says when that is for
Python's threads, and `waking` for others. If it gets work in any other way, that cannot be told
from what it does by itself, and is refused as well.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator

from gpud._runtime import remains
from gpud._runtime.tracing import Tracing
from gpud._system import system_calls
from gpud._system.errors import TransferError

_HINT = 'start it in a function, or under `if __name__ == "__main__":`'
_PATIENCE_SECONDS = 2


class Member:
    """A thread of Python's that a run has started, or that a late thread has."""

    def __init__(self, module: str | None, late: Late | None = None) -> None:
        self.module, self.late = module, late
        #: Whether what it does now is the run's doing, rather than the worker's.
        self._is_followed = True
        self.wakes_itself = True
        #: Whether `late` and `wakes_itself` are final, as they are once the run has ended.
        self.is_settled = late is not None
        #: The ids of the queues that it has waited on, and of the one that its work has come from.
        self.awaited: set[int] = set()
        self.source: int | None = None
        #: The `Condition` that it waits for, and the one on which it rested as the run ended.
        self.condition: object = None
        self.rest: object = None
        #: Whether a late thread has notified that one.
        self.is_roused = False
        #: It holds this while it is let go for a moment, which the run's end must not come into.
        self.lock = threading.RLock()

    @property
    def is_followed(self) -> bool:
        if self.late is None:
            return False
        if not self.wakes_itself:
            self.late.hear()
        return self._is_followed and not self.late.is_over

    def follow(self, is_followed: bool) -> None:
        """Only its own thread may ask."""
        with self.lock:
            if self.late is not None and not self.late.is_over and is_followed != self.is_followed:
                self._is_followed = is_followed
                self.late.tracing.resume() if is_followed else self.late.tracing.let_go()

    @contextlib.contextmanager
    def let_go(self) -> Iterator[None]:
        with self.lock:
            was_followed = self.is_followed
            self.follow(False)
            try:
                yield
            finally:
                self.follow(was_followed)


members: weakref.WeakKeyDictionary[threading.Thread, Member] = weakref.WeakKeyDictionary()


class Late:
    """The late threads of one run."""

    def __init__(self, tracing: Tracing, module: str | None) -> None:
        self.tracing, self._module = tracing, module
        self.is_over = False
        self._lock = threading.RLock()
        #: The modules that its threads have called by themselves.
        self.called: set[object] = set()

    def note_call(self, module: object) -> None:
        """Its package may pass the work to a native thread, which the tracer cannot always see."""
        package = sys.modules.get(str(module).partition(".")[0])
        with self._lock:
            for folder in () if self.is_over else getattr(package, "__path__", ()):
                self.tracing.tell_of_call(os.path.realpath(folder))
            self.called.add(module)

    def hear(self) -> None:
        """Takes what the tracer has said since this was last called."""
        with self._lock:
            for how, text in self.tracing.stopped():
                number, _, what = text.partition(" ")
                # What was stopped just before the tracer stayed has no thread's id.
                what = what if number.isdigit() else text
                own = (each for each in threading.enumerate() if each in members)
                thread = next((each for each in own if str(each.native_id) == number), None)
                if how != system_calls.WOKEN:
                    is_sent = how.lower() == system_calls.SENT
                    self.note(thread, what if is_sent else f"a change to {what}")
                elif thread is not None:
                    members[thread]._is_followed = True

    def note(self, thread: threading.Thread | None, what: str) -> None:
        module = (thread and members[thread].module) or self._module
        who = f"the thread {thread.name!r}" if thread else "a thread or process"
        _faults.setdefault(f"importing {module} again has started {who}", what)

    def look(self) -> None:
        self.hear()
        if (status := self.tracing.exit_status()) is not None:
            with self._lock:
                self.hear()
                self.is_over = True
                self.tracing.end()
            _lates.remove(self)
            if status:
                _faults[f"importing {self._module} again has started a thread"] = ""


_lates: list[Late] = []
_abandoned: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
#: By who has tried it, the first thing that has been stopped since the last refusal.
_faults: dict[str, str] = {}
_has_just_refused = False


def tracers() -> set[int | None]:
    """The processes that have stayed."""
    return {each.tracing.pid for each in _lates}


def keep(
    tracing: Tracing,
    left: dict[int, bool],
    older: set[int],
    threads: list[threading.Thread],
    module: str | None,
) -> None:
    """Has the tracer stay with what `remains.left_by` has found."""
    late, pythons = Late(tracing, module), threading.enumerate()
    own = {each: members[each] for each in threads if each.native_id not in older}
    for thread, member in own.items():
        member._is_followed = member.wakes_itself = not left.get(thread.native_id or 0)
        member.rest = None if member.wakes_itself else member.condition
        if member.wakes_itself and not member.awaited:
            do_not_wait_for(thread)
        top = sys._current_frames().get(thread.ident or 0) if member.wakes_itself else None
        for frame, _ in traceback.walk_stack(top) if top else ():
            late.note_call(frame.f_globals.get("__name__"))
    # One that is none of these has been started since the look, so it is followed.
    foreign = older | {e.native_id or 0 for e in pythons if e not in own}
    foreign |= {e for e in remains.everything() - left.keys() if not remains.is_left(e, tracing)}
    with contextlib.ExitStack() as held:
        for member in own.values():
            if member.lock.acquire(timeout=_PATIENCE_SECONDS):
                held.callback(member.lock.release)
            member.late = late
        tracing.stay(foreign, [key for key, is_resting in left.items() if is_resting])
    _lates.append(late)


def do_not_wait_for(thread: threading.Thread) -> None:
    """Whatever ends its twin would not end it, so the worker's end must not depend on it."""
    vars(thread)["_daemonic"] = True
    threading._register_atexit(_abandon, thread)  # type: ignore[attr-defined]


def _abandon(thread: threading.Thread) -> None:
    """Takes it off the lists of threads that Python joins, unless it has the worker's task."""
    member = members.get(thread)
    if member is None or member.late is None or member.is_followed:
        pools = sys.modules.get("concurrent.futures.thread")
        getattr(pools, "_threads_queues", {}).pop(thread, None)
        vars(threading).get("_shutdown_locks", set()).discard(vars(thread).get("_tstate_lock"))
        _abandoned.add(thread)


def join_at_exit(thread: threading.Thread) -> None:
    """In place of Python 3.13 and later, whose list is out of reach."""

    def join() -> None:
        if thread not in _abandoned and thread.is_alive():
            thread.join()

    # These run from last to first, and a pool ends its threads in one of them.
    vars(threading)["_threading_atexits"].insert(0, join)


def _refusal() -> TransferError | None:
    """For what has been stopped since the last one."""
    for late in list(_lates):
        late.look()
    if not _faults:
        return None
    who, what = next(iter(_faults.items()))
    del _faults[who]
    if not what:
        return TransferError(f"{who}, and the process that watched it has been killed", _HINT)
    stopped = f"gpud has stopped {what}, since it cannot tell that from a repeat of what yours does"
    return TransferError(f"{who}; {stopped}", _HINT)


def check() -> None:
    """Comes before each call that may change something."""
    global _has_just_refused
    if _has_just_refused:
        _has_just_refused = False
    elif (_lates or _faults) and (error := _refusal()):
        _has_just_refused = True
        raise error


def tell() -> None:
    """Where no call follows that could raise."""
    if (_lates or _faults) and (error := _refusal()):
        print(f"gpud: {error}", file=sys.stderr, flush=True)


def _after_fork() -> None:
    """If a late thread has forked, the tracer follows the child with no help."""
    members.clear()
    _lates.clear()
    _faults.clear()


os.register_at_fork(after_in_child=_after_fork)
