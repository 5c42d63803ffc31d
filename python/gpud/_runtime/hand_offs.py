"""Stops a repeated run before it hands work to one of Python's older threads.

Such a thread has work of its own, which guards would spoil, and may act after the run has ended.
So the run may not change what the thread waits on: a queue, an event, or what its loop reads.
A worker without such threads pays nothing.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import inspect
import queue
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from gpud._runtime.second_run import Run, Stopped, current, runs
from gpud._system import origins, sources

_INBOXES = (collections.deque, queue.Queue, queue.SimpleQueue, threading.Event, threading.Condition)
# fmt: off
#: The methods that put something in, or that wake whoever waits.
_GIVING = frozenset({
    "put", "put_nowait", "append", "appendleft", "extend", "extendleft", "insert", "add", "update",
    "setdefault", "set", "notify", "notify_all",
})
# fmt: on
#: Each process logs and prints for itself.
_OUTPUT = ("logging", "loguru", "gpud", "ipykernel", "IPython")
_DEPTH, _MOST_PARTS = 4, 200
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL")


class _Watch:
    def __init__(self, run: Run) -> None:
        self._run = run
        #: By id, what a thread waits on, and that thread's name.
        self.inboxes: dict[int, tuple[Any, str]] = {}
        #: The names that the loops in the user's threads have.
        self.polled: set[str] = set()
        tops = sys._current_frames()
        for thread in threading.enumerate():
            is_older = runs.get(thread) is not run and thread is not threading.current_thread()
            if is_older and not thread.name.startswith("gpud") and thread.ident in tops:
                for frame, _ in traceback.walk_stack(tops[thread.ident]):
                    self._look_at(frame, thread.name)

    def _look_at(self, frame: FrameType, thread: str) -> None:
        if (package := _package(frame)) == "gpud":
            return
        words, found = sources.words(frame.f_code), list(frame.f_locals.values())
        for each in _reached(found + _globals(frame.f_globals, words), None):
            if issubclass(type(each), _INBOXES):
                self.inboxes[id(each)] = each, thread
        if package in sys.stdlib_module_names or not _has_loop(frame.f_code):
            return
        found.append(sys.modules.get(frame.f_globals.get("__name__", "")))
        polled = _reached(found + _globals(frame.f_globals, words), words)
        self.inboxes.update((id(each), (each, thread)) for each in polled)
        if _is_users(frame):
            self.polled |= words

    def on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _GIVING:
            self._check(frame, function.__self__)
        elif event == "call" and frame.f_code.co_name in _GIVING:
            self._check(frame, frame.f_locals.get("self"))
        elif event == "return" and self._run.is_over:
            sys.setprofile(None)

    def on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._run.is_over or not _is_users(frame):
            return None
        steps = _storing_lines(frame.f_code).get(frame.f_lineno, []) if event == "line" else []
        loaded: dict[int, list[Any]] = {}
        for at, step in enumerate(steps):
            if step.opname == "LOAD_ATTR" and at - 1 in loaded:
                loaded[at] = [inspect.getattr_static(loaded[at - 1][-1], step.argval, None)]
            elif step.opname.startswith(_LOADS):
                # One step may load two variables.
                names = step.argval if type(step.argval) is tuple else [step.argval]
                loaded[at] = [frame.f_locals.get(e, frame.f_globals.get(e)) for e in names]
            elif step.opname in _STORES:
                # Where the target is computed, it may be part of anything that the line names.
                named = [each for values in loaded.values() for each in values]
                targets = loaded.get(_target_of(steps[: at + 1]), named)
                if step.opname == "STORE_GLOBAL":
                    targets = [sys.modules.get(frame.f_globals["__name__"])]
                if step.arg is None:
                    self._check(frame, *(e for e in targets if hasattr(type(e), "__setitem__")))
                elif step.argval in self.polled:
                    self._check(frame, *targets)
        return self.on_line

    def _check(self, frame: FrameType, *targets: Any) -> None:
        for _, thread in (self.inboxes[id(e)] for e in targets if id(e) in self.inboxes):
            if current() is self._run and not _is_output(frame):
                self._run.handed = f"what it hands to the thread {thread!r}, which gpud cannot see"
                raise Stopped(self._run.handed)


def _globals(variables: Any, words: set[str]) -> list[Any]:
    return [variables[name] for name in list(words) if name in variables]


def _reached(found: list[Any], words: set[str] | None) -> list[Any]:
    """These and their parts. With `words`, only the named ones, and functions add their names."""
    reached = {id(each): each for each in found}
    for _ in range(_DEPTH):
        parts = {id(part): part for each in found for part in _parts(each, words)}
        # Another name may have come up, so an object is looked at again.
        found = [*(e for key, e in parts.items() if key not in reached), *(found if words else ())]
        reached |= parts
    return list(reached.values())


def _parts(obj: Any, words: set[str] | None) -> list[Any]:
    if (cls := type(obj)) in (dict, list, tuple):
        return [] if len(obj) > _MOST_PARTS else list(obj.values() if cls is dict else obj)
    if cls is FunctionType:
        if words is None or not origins.is_users(obj.__globals__):
            return []
        words |= sources.words(obj.__code__)
        return [sys.modules.get(obj.__module__), *_globals(obj.__globals__, words)]
    try:
        own = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return []
    if words is not None:
        return _globals(own, words) + _globals(vars(cls), words)
    return [] if issubclass(cls, ModuleType | type) else list(own.values())[:_MOST_PARTS]


def _has_loop(code: CodeType) -> bool:
    return any("JUMP" in e.opname and e.argval <= e.offset for e in dis.get_instructions(code))


def _target_of(steps: list[dis.Instruction]) -> int:
    """Which step gives the object that the last one stores in. An item's key comes after it."""
    at, keys = len(steps) - 2, {"STORE_SUBSCR": 1, "STORE_SLICE": 2}.get(steps[-1].opname, 0)
    while keys > 0 and at >= 0:
        keys -= dis.stack_effect(steps[at].opcode, steps[at].arg)
        at -= 1
    return at if keys == 0 else -1


@functools.lru_cache(256)
def _storing_lines(code: CodeType) -> dict[int, list[dis.Instruction]]:
    lines, starts, line = collections.defaultdict(list), dict(dis.findlinestarts(code)), 0
    for step in dis.get_instructions(code):
        lines[line := starts.get(step.offset, line)].append(step)
    return {at: steps for at, steps in lines.items() if any(e.opname in _STORES for e in steps)}


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    return _package(frame) == "__main__" or origins.is_users(frame.f_globals)


def _is_output(frame: FrameType) -> bool:
    writers = [getattr(e.write, "__code__", None) for e in (sys.stdout, sys.stderr) if e]
    for each, _ in traceback.walk_stack(frame):
        if _package(each) in _OUTPUT or each.f_code in writers:
            return True
        if _is_users(each):
            break
    return False


@contextlib.contextmanager
def refused(run: Run) -> Iterator[None]:
    """Raises `Stopped` where the code in the block would hand something over."""
    if threading.active_count() == 1 or not (watch := _Watch(run)).inboxes:
        yield
        return
    with contextlib.ExitStack() as undo:
        hooks = {"profile": watch.on_call} | ({"trace": watch.on_line} if watch.polled else {})
        for owner in threading, sys:
            for kind, hook in hooks.items():
                undo.callback(getattr(owner, f"set{kind}"), getattr(owner, f"get{kind}")())
                getattr(owner, f"set{kind}")(hook)
        yield
    # A thread of the run's may have been stopped, and the import has not heard of that.
    if run.handed:
        raise Stopped(run.handed)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        hooks: Any = (sys.getprofile(), sys.setprofile), (sys.gettrace(), sys.settrace)
        for hook, put in hooks:
            if type(getattr(hook, "__self__", None)) is _Watch:
                undo.callback(put, hook)
                put(None)
        yield
