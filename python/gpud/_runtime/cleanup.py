"""Finds the work that the user's code has left under way: files, threads, children, exit hooks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import io
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import resource_tracker, util
from types import FrameType
from typing import Any

from gpud._pickling import definitions
from gpud._runtime import notices
from gpud._system import origins
from gpud._system.memory import libc

#: A function, with its arguments and keywords.
Hook = tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]

_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 30
_hooks_at_start = 0
_hooks: list[Hook] = []
_register, _unregister = atexit.register, atexit.unregister
#: What to do at the end of every call, as at the end of a cell.
after_call: list[Callable[[], None]] = []


def install() -> None:
    global _hooks_at_start
    _hooks_at_start = atexit._ncallbacks()
    # Python does not say which hooks it has, so note them as they come.
    atexit.register, atexit.unregister = register, unregister  # type: ignore[assignment]
    # Tell the client of shared memory, since the tracker that would remove it dies with the worker.
    for name in ("register", "unregister"):
        setattr(
            resource_tracker,
            name,
            functools.partial(_report, getattr(resource_tracker, name), name),
        )


def register(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    _register(function, *args, **kwargs)
    if _is_users_own(sys._getframe(1)):
        _hooks.append((function, args, kwargs))
    return function


def unregister(function: Callable[..., object], /) -> None:
    _unregister(function)
    _hooks[:] = [hook for hook in _hooks if hook[0] != function]


# With the originals' names, the replacements pickle as the originals.
register.__module__ = unregister.__module__ = "atexit"


def _is_users_own(caller: FrameType) -> bool:
    """Whether the user's code is calling, outside an import, which a new worker would repeat."""
    file = caller.f_code.co_filename
    if origins.is_library(file) and not file.startswith(origins.PACKAGE):
        return False
    frame: FrameType | None = caller
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is None


def exit_hooks() -> list[Hook]:
    """The `atexit` hooks that the user's code has registered in this worker, oldest first."""
    return list(_hooks)


def adopt_exit_hooks(saved: Iterable[Hook]) -> None:
    """Registers the `exit_hooks` of an earlier worker."""
    for function, args, kwargs in saved:
        register(function, *args, **kwargs)


def open_files() -> list[Any]:
    """The files that are open for writing. One that wraps another comes before it."""
    # By class first, since `isinstance` would ask each of many objects for its `__class__`.
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    kinds -= {io.StringIO, io.BytesIO}
    files = {id(each): each for each in objects if type(each) in kinds and _is_writable(each)}
    inner_first: dict[int, Any] = {}

    def visit(file: Any) -> None:
        parts = [*gc.get_referents(file), *getattr(file, "__dict__", {}).values()]
        for part in parts:
            if files.pop(id(part), None) is not None:
                visit(part)
        inner_first[id(file)] = file

    while files:
        visit(files.popitem()[1])
    return list(reversed(inner_first.values()))


def _is_writable(file: Any) -> bool:
    try:
        return not file.closed and bool(file.writable())
    except Exception:
        return False


def flush_files() -> None:
    """Writes out what Python's and C's open files have buffered. They stay open."""
    for file in open_files():
        # A file that cannot be written fails again when its owner uses it.
        with contextlib.suppress(Exception):
            file.flush()
    libc.fflush(None)


def wait_for_work(check: Callable[[], None]) -> None:
    """Waits for what Python would wait for at exit, and changes nothing. `check` may raise."""
    was_quiet = threading.active_count() == 1
    while True:
        check()
        is_quiet = not any(unfinished_work())
        # A pool's thread that has just taken a task looks idle for a moment, so look twice.
        if is_quiet and was_quiet:
            return
        was_quiet = is_quiet
        time.sleep(_POLL_SECONDS)


def unfinished_work() -> Iterator[str]:
    """Names the threads and processes that would keep Python from exiting. Idle pools would not."""
    frames = sys._current_frames()
    queues = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {})
    # Python shuts a manager's process down, and does not wait for it.
    finalizers = list(util._finalizer_registry.values())  # type: ignore[attr-defined]
    helpers = {id(part) for each in finalizers for part in each._args or ()}
    for thread in threading.enumerate():
        if hasattr(thread, "pending_work_items"):  # the manager of a process pool
            helpers.update(map(id, list(getattr(thread, "processes", {}).values())))
            is_working = bool(thread.pending_work_items)
        elif thread in queues:
            frame = frames.get(thread.ident or 0)
            is_idle = frame is None or frame.f_code.co_name == "_worker"
            is_working = not (is_idle and queues[thread].empty())
        else:
            is_working = not thread.daemon and thread is not threading.main_thread()
        if is_working:
            yield f"the thread {thread.name!r}"
    for child in definitions.children():
        # The user may have closed it meanwhile.
        with contextlib.suppress(ValueError):
            if not child.daemon and id(child) not in helpers and child.is_alive():
                yield f"the process {child.name!r}"


def _report(track: Callable[[str, str], None], what: str, name: str, kind: str) -> None:
    track(name, kind)
    notices.send("resource", (what == "register", name, kind))


def finish_background_work() -> None:
    """Waits for an isolated function's threads, such as a checkpoint's, and runs its hooks."""

    def threads() -> list[threading.Thread]:
        return [
            t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()
        ]

    def finish() -> None:
        # These end the idle threads of executors, which would otherwise wait for ever.
        for hook in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
            hook()
        for thread in threads():
            thread.join()

    if threads():
        helper = threading.Thread(target=finish, daemon=True)
        helper.start()
        helper.join(_PATIENCE_SECONDS)
    if names := ", ".join(thread.name for thread in threads()):
        print(
            f"gpud: after {_PATIENCE_SECONDS} s these threads are ended unfinished: {names}",
            file=sys.stderr,
        )
    # Run these before the exit hooks, one of which closes matplotlib's figures.
    while after_call:
        after_call.pop()()
    if atexit._ncallbacks() != _hooks_at_start:
        atexit._run_exitfuncs()
