"""Finds the work that the user's code has left under way: files, threads, children, exit hooks."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import util
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gpud._pickling import definitions
from gpud._system import origins
from gpud._system.memory import libc

#: A function, with its arguments and keywords.
Hook = tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]

_POLL_SECONDS = 0.02
_modules_at_start = 0
_hooks: list[Hook] = []
_register, _unregister = atexit.register, atexit.unregister
#: What to do at the end of every call, as at the end of a cell.
after_call: list[Callable[[], None]] = []


def install() -> None:
    global _modules_at_start
    _modules_at_start = len(sys.modules)
    # Python does not say which hooks it has, so note them as they come.
    atexit.register, atexit.unregister = register, unregister
    # These are the fork server's, and clean up what its other workers still use.
    for inherited in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        inherited.atexit = False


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


def instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    """This worker's objects of some classes, without those that came from its fork server."""
    # By class first, since `isinstance` would ask each of many objects for its `__class__`.
    objects = gc.get_objects()
    # By id, since a metaclass can make a class unhashable.
    kinds = dict(zip(map(id, map(type, objects)), map(type, objects), strict=True))
    wanted = {key for key, kind in kinds.items() if is_wanted(kind)}
    return [each for each in objects if id(type(each)) in wanted] if wanted else []


def new_modules() -> list[ModuleType]:
    """The modules that this worker has imported, newest first. To touch the others copies them."""
    count = max(0, len(sys.modules) - _modules_at_start)
    newest = list(itertools.islice(reversed(sys.modules.values()), count))
    return [each for each in newest if type(each) is ModuleType]


def has_users_finaliser(kind: type) -> bool:
    """Whether a class has a `__del__` from the user's own code."""
    found = next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), None)
    return isinstance(found, FunctionType) and not _is_library(found.__code__.co_filename)


def _is_library(file: str) -> bool:
    return origins.is_library(file) or file.startswith("<frozen ")


def has_finalisers() -> bool:
    """Whether a normal end would run code of the user's."""
    return bool(_hooks or instances(has_users_finaliser))


def open_files() -> list[Any]:
    """The files that are open for writing. One that wraps another comes before it."""
    files = {id(each): each for each in instances(_is_file_class) if _is_writable(each)}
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


def _is_file_class(kind: type) -> bool:
    return io.IOBase.__base__ in kind.__mro__ and kind not in (io.StringIO, io.BytesIO)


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
