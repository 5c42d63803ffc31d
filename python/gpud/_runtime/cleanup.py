"""Finds the work that the user's code has left under way: files, threads, children, exit hooks."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import itertools
import logging
import os
import stat
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from multiprocessing import util
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gpud._pickling import definitions, finalisers
from gpud._system import origins, sources
from gpud._system.memory import libc

#: A function, with its arguments and keywords.
Hook = tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]

_POLL_SECONDS = 0.02
_CODE = (type, ModuleType, FunctionType, FrameType)
_modules_at_start = 0
_hooks: list[Hook] = []
#: Those that the user's modules have registered as they were imported, each with its module.
_import_hooks: list[tuple[str, Hook]] = []
_when_saved: Callable[[int], None] | None = None
_register, _unregister = atexit.register, atexit.unregister
#: What to do at the end of every call, as at the end of a cell.
after_call: list[Callable[[], None]] = []


def install(when_saved: Callable[[int], None]) -> None:
    """`when_saved` is told for which ends a snapshot must come back: bit 0 normal, 1 replaced."""
    global _modules_at_start, _when_saved
    _modules_at_start, _when_saved = len(sys.modules), when_saved
    # Python does not say which hooks it has, so note them as they come.
    atexit.register, atexit.unregister = register, unregister


def disarm_finalizers() -> None:
    """In a fork server, whose finalizers would clean up what its other workers still use."""
    for each in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        each.atexit = False


def register(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(1)
    file = caller.f_code.co_filename
    # The client's own import has registered this hook, and it is to run only once.
    is_users = not origins.is_library(file) or origins.is_users_function(function)
    if sources.repeating.modules is not None and is_users:
        return function
    _register(function, *args, **kwargs)
    if not _is_importing(caller):
        if not origins.is_library(file):
            _hooks.append((function, args, kwargs))
    elif not origins.is_library(file):
        _import_hooks.append((caller.f_globals.get("__name__", ""), (function, args, kwargs)))
    return function


def unregister(function: Callable[..., object], /) -> None:
    _unregister(function)
    _hooks[:] = [hook for hook in _hooks if hook[0] != function]
    _import_hooks[:] = [each for each in _import_hooks if each[1][0] != function]


# With the originals' names, the replacements pickle as the originals.
register.__module__ = unregister.__module__ = "atexit"


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def exit_hooks(not_imported: Container[str]) -> list[tuple[str | None, Hook]]:
    """The user's `atexit` hooks, without those that a new worker's imports will register.

    Each comes with the module whose import registered it, if one did.
    """
    of_imports = (each for each in _import_hooks if each[0] in not_imported)
    return [*of_imports, *((None, hook) for hook in _hooks)]


def adopt_exit_hooks(saved: Iterable[tuple[str | None, Hook]]) -> None:
    """Registers the `exit_hooks` of an earlier worker."""
    for module, hook in saved:
        _register(hook[0], *hook[1], **hook[2])
        if module is None:
            _hooks.append(hook)
        else:
            _import_hooks.append((module, hook))


def instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    """This worker's objects of some classes, without those that came from its fork server."""
    # Oldest first, which is the order in which Python finalises a cycle.
    young, middle, objects = map(gc.get_objects, range(3))
    objects += middle + young
    # By class first, since `isinstance` would ask each of many objects for its `__class__`.
    # By id, since a metaclass can make a class unhashable.
    kinds = dict(zip(map(id, map(type, objects)), map(type, objects), strict=True))
    wanted = {key for key, kind in kinds.items() if is_wanted(kind)}
    return [each for each in objects if id(type(each)) in wanted] if wanted else []


def new_modules() -> list[ModuleType]:
    """The modules that this worker has imported, newest first. To touch the others copies them."""
    count = max(0, len(sys.modules) - _modules_at_start)
    newest = list(itertools.islice(reversed(sys.modules.values()), count))
    return [each for each in newest if type(each) is ModuleType]


def note_saved(saved: Iterable[Any]) -> None:
    """Takes the objects of a snapshot, which leaves out those that imports have made."""
    if _when_saved is not None:
        has_any = bool(_hooks or _import_hooks) or _has_finalisers(saved)
        _when_saved(has_any | bool(archives()) << 1)


def _has_finalisers(saved: Iterable[Any]) -> bool:
    is_wanted: dict[int, bool] = {}
    for each in saved:
        if id(kind := type(each)) not in is_wanted:
            is_wanted[id(kind)] = _acts_at_exit(kind)
        if is_wanted[id(kind)] and _is_armed(each):
            return True
    # The top of the user's module may have made these.
    others = instances(lambda kind: kind is io.FileIO or finalisers.is_users(kind))
    return any(map(_is_armed, others))


def _acts_at_exit(kind: type) -> bool:
    buffering = getattr(getattr(logging, "handlers", None), "BufferingHandler", None)
    return kind is weakref.finalize or buffering in kind.__mro__ or has_del(kind)


def _is_armed(obj: Any) -> bool:
    if type(obj) is weakref.finalize:
        return obj.atexit
    if type(obj) is io.FileIO:
        is_own = _is_writable(obj) and obj.fileno() > 2
        return is_own and stat.S_ISREG(os.fstat(obj.fileno()).st_mode)
    return not gc.is_finalized(obj)


def has_del(kind: type) -> bool:
    """Whether a class that is not gpud's has a `__del__` that is written in Python."""
    file = finalisers.source_of(kind)
    return file is not None and not file.startswith(origins.PACKAGE)


def open_files() -> list[Any]:
    """The files that are open for writing. One that wraps another comes before it."""
    return outer_first([each for each in instances(_is_file_class) if _is_writable(each)])


def archives() -> list[Any]:
    """Libraries' objects that hold a file open for writing, and complete it when they are freed."""

    def holds_a_file(obj: Any) -> bool:
        parts = list(getattr(obj, "__dict__", {}).values())
        return any(_is_file_class(type(each)) and _is_writable(each) for each in parts)

    found = instances(lambda kind: has_del(kind) and not finalisers.is_users(kind))
    return [each for each in found if not gc.is_finalized(each) and holds_a_file(each)]


def held_by_threads() -> set[int]:
    """The ids of what other threads' frames hold. Python never frees those at its exit."""
    frames, variables = sys._current_frames(), []
    del frames[threading.get_ident()]
    for top in frames.values():
        variables += [list(frame.f_locals.values()) for frame, _ in traceback.walk_stack(top)]
    return set(map(id, held_by(variables)))


def outer_first(objects: list[Any]) -> list[Any]:
    """Puts each object before those that it holds, and in a cycle the first one first."""
    wanted = set(map(id, objects))
    return [each for each in reversed(held_by(objects)) if id(each) in wanted]


def held_by(objects: list[Any]) -> list[Any]:
    """These objects and what they hold, however indirectly. Each comes after its parts."""
    seen: set[int] = set()
    inner_first: list[Any] = []
    path: list[tuple[Any, Iterator[Any]]] = [(None, iter(objects))]
    while path:
        for part in path[-1][1]:
            # Through code, everything would hold everything.
            if id(part) not in seen and gc.is_tracked(part) and not issubclass(type(part), _CODE):
                seen.add(id(part))
                path.append((part, iter(gc.get_referents(part))))
                break
        else:
            inner_first.append(path.pop()[0])
    return inner_first[:-1]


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
