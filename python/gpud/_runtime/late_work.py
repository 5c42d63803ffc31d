"""Lets a late thread go while it does the worker's own work, and while it logs.

Work is the worker's if it comes from a thread that acts for no repeated run, and is one of these:

- a task of a `ThreadPoolExecutor`;
- a call that is handed to an asyncio loop, and all that this call schedules;
- an item of a `queue.Queue` on which the thread has waited, until it next finds that queue empty.

These gates go up when a run first starts a thread, and stay.
"""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from gpud._runtime import late_counting
from gpud._runtime.late_threads import Member, join_at_exit, members
from gpud._runtime.leftovers import twin_of
from gpud._runtime.second_run import current
from gpud._system import server_changes

#: By queue and id, the items that are a run's, each with whether a late thread has put it there.
_items: dict[int, dict[int, list[tuple[Any, bool]]]] = {}
_is_workers = contextvars.ContextVar("gpud_is_workers", default=False)
_conversations: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _member() -> Member | None:
    return members.get(threading.current_thread())


def _is_late() -> bool:
    return (member := _member()) is not None and member.is_followed


def _put(call: Any, jobs: Any, item: Any, *rest: Any, **named: Any) -> Any:
    if not ((is_late := _is_late()) or current()):
        return call(jobs, item, *rest, **named)
    if id(jobs) not in _items:
        weakref.finalize(jobs, _items.pop, id(jobs), None).atexit = False
    _items.setdefault(id(jobs), {}).setdefault(id(item), []).append((item, is_late))
    try:
        return call(jobs, item, *rest, **named)
    except BaseException:
        _take(jobs, item)
        raise


def _take(jobs: Any, item: Any) -> bool | None:
    """Whether a late thread has put it there. None if it is the worker's."""
    if not (known := _items.get(id(jobs))) or not (same := known.get(id(item))):
        return None
    with jobs.mutex:
        is_late = same.pop(0)[1] if same else None
        if not same:
            known.pop(id(item), None)
    return is_late


def _get(call: Any, jobs: Any, block: bool = True, timeout: float | None = None) -> Any:
    if (member := _member()) is None:
        _take(jobs, item := call(jobs, block, timeout))
        return item
    # A queue that never keeps a thread waiting, or a stack, is a pool of connections or the like.
    if block and not isinstance(jobs, queue.LifoQueue) and not jobs._qsize():
        member.awaited.add(id(jobs))
    try:
        item = call(jobs, block, timeout)
    except queue.Empty:
        # One that finds it empty without waiting is still gathering a batch.
        if block and member.wakes_itself and member.source == id(jobs):
            member.follow(True)
        raise
    if (is_late := _take(jobs, item)) is None and id(jobs) in member.awaited:
        if member.is_followed:
            member.source = id(jobs)
            member.follow(False)
    elif is_late:
        member.follow(True)
    return item


def _wait(call: Any, condition: Any, *rest: Any, **named: Any) -> Any:
    """Each wait has a new lock, and the tracer knows only the one on which the thread rested."""
    if (member := _member()) is None:
        return call(condition, *rest, **named)
    member.condition = condition
    try:
        return call(condition, *rest, **named)
    finally:
        member.condition = None
        if member.is_roused:
            member.is_roused = False
            member.follow(True)


def _notify(call: Any, condition: Any, *rest: Any, **named: Any) -> Any:
    if condition._waiters and _is_late():
        for member in filter(None, map(members.get, threading.enumerate())):
            member.is_roused |= member.condition is member.rest is condition
    return call(condition, *rest, **named)


def _make_task(call: Any, task: Any, *rest: Any) -> None:
    call(task, *rest)
    task.gpud_is_the_runs = _is_late() or current() is not None


def _run_task(call: Any, task: Any, *rest: Any) -> Any:
    if (member := _member()) is not None:
        member.source = None
        member.follow(vars(task).get("gpud_is_the_runs", False))
    return call(task, *rest)


def _submit(call: Any, pool: Any, /, *given: Any, **named: Any) -> Any:
    """Only the run's own threads can be followed, so a late task may need a pool of its own."""
    member = _member()
    if member is None or not member.is_followed or pool._shutdown:
        return call(pool, *given, **named)
    if all(e in members and members[e].late is member.late for e in list(pool._threads)):
        return call(pool, *given, **named)
    twin = twin_of(pool)
    try:
        return call(twin, *given, **named)
    finally:
        twin.shutdown(wait=False)


def _hand_to_loop(call: Any, loop: Any, *given: Any, context: Any = None) -> Any:
    if not (_is_late() or current()):
        context = contextvars.copy_context() if context is None else context
        # Another thread may be inside a context that has been passed.
        with contextlib.suppress(RuntimeError):
            context.run(_is_workers.set, True)
    return call(loop, *given, context=context)


def _run_handle(call: Any, handle: Any) -> Any:
    if (member := _member()) is None or member.late is None:
        return call(handle)
    if handle._context.get(_is_workers, False):
        with member.let_go():
            return call(handle)
    return call(handle)


def _start(call: Any, thread: threading.Thread) -> Any:
    if (member := _member()) is not None and member.is_followed:
        members[thread] = Member(member.module, member.late)
        late_counting.watch(thread, members[thread])
        if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):
            thread.daemon = True
    return call(thread)


def _start_natively(call: Any, function: Any, *rest: Any, **named: Any) -> Any:
    if named.get("daemon") is False and (thread := function.__self__) in members:
        named["daemon"] = True
        join_at_exit(thread)
    return call(function, *rest, **named)


def _let_go(call: Any, /, *given: Any, **named: Any) -> Any:
    if (member := _member()) is None:
        return call(*given, **named)
    with member.let_go():
        return call(*given, **named)


def _encrypt(call: Any, connection: Any, data: Any, *rest: Any, **named: Any) -> Any:
    """The tracer cannot read it, so it is judged here."""
    if (member := _member()) is None or member.late is None or not member.is_followed:
        return call(connection, data, *rest, **named)
    with memoryview(data) as view, view.cast("B") as flat:
        start, size = flat[: server_changes.BYTES_READ].tobytes(), len(flat)
    said = _conversations.setdefault(connection, server_changes.Conversation())
    if not connection.server_side and (request := said.doubt(start, size)):
        member.late.note(threading.current_thread(), request)
        raise ConnectionRefusedError(f"{request} is not repeated")
    return _let_go(call, connection, data, *rest, **named)


GATES: dict[str, dict[str, Callable[..., Any]]] = {
    "queue": {"Queue.put": _put, "Queue.get": _get},
    "threading": {
        "Thread.start": _start,
        "Condition.wait": _wait,
        "Condition.notify": _notify,
        "_start_joinable_thread": _start_natively,
    },
    "concurrent.futures.thread": {
        "_WorkItem.__init__": _make_task,
        "_WorkItem.run": _run_task,
        "ThreadPoolExecutor.submit": _submit,
    },
    "asyncio.base_events": {"BaseEventLoop.call_soon_threadsafe": _hand_to_loop},
    "asyncio.events": {"Handle._run": _run_handle},
    "logging": {"Handler.handle": _let_go},
    "loguru._handler": {"Handler.emit": _let_go},
    "ssl": {
        **dict.fromkeys(("SSLSocket.send", "SSLSocket.write"), _encrypt),
        **dict.fromkeys(("SSLSocket.do_handshake", "SSLSocket.unwrap"), _let_go),
    },
}
