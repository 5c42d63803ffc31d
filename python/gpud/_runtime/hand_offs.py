"""Stops a repeated run before it hands work to an older thread or child process.

Such a thread has work of its own, which guards would spoil, and may act after the run has ended.
So the run may not change what the thread waits on: a queue, an event, or what its loop reads.
Nor may it use `outlets`. A worker without such threads and children pays nothing.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import inspect
import io
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from gpud._runtime import outlets
from gpud._runtime.second_run import Run, Stopped, as_part_of, current, frames
from gpud._system import origins, sources, system_calls

_INBOXES = (collections.deque, queue.Queue, queue.SimpleQueue, threading.Event, threading.Condition)
# fmt: off
#: The methods that put something in, or that wake whoever waits.
_GIVING = frozenset({
    "put", "put_nowait", "append", "appendleft", "extend", "extendleft", "insert", "add", "update",
    "setdefault", "set", "notify", "notify_all",
})
_SENDING = frozenset({"write", "writelines", "send", "sendall", "sendmsg", "_send_bytes", "put"})
# fmt: on
#: These tell a helper process what to clean up, or to start a process.
_HOUSEKEEPING = ("resource_tracker", "forkserver")
_OF_GATES = (".gates", ".guards", ".hand_offs", ".requests", ".second_run")
_LASTING_GATES = "gpud._runtime.late_work"
_CHILD, _NATIVE = "a child process", "a native library's thread"
#: Each process logs and prints for itself.
_OUTPUT = ("logging", "loguru", "gpud", "ipykernel", "IPython")
_BUFFERED = io.TextIOWrapper, io.BufferedWriter
_DEPTH, _MOST_PARTS = 4, 200
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
#: Whether it is in an item, then the target: a variable, or None for the module, and attributes.
Store = tuple[Any, ...]


class _Watch:
    def __init__(self, run: Run, has_calls: bool) -> None:
        self._run = run
        #: By id, what a thread or a process waits on, and how to name that.
        self.inboxes: dict[int, tuple[Any, str]] = {}
        #: The names that the loops in the user's threads have.
        self.polled: set[str] = set()
        self._stores: dict[int, tuple[CodeType, dict[int, list[Store]]]] = {}
        tops = sys._current_frames() if threading.active_count() > 1 else {}
        for thread in threading.enumerate():
            # `runs` cannot tell, since a thread is part of none while it is in a gate.
            is_older = thread not in run.threads
            if is_older and not thread.name.startswith("gpud") and thread.ident in tops:
                for frame, _ in traceback.walk_stack(tops[thread.ident]):
                    self._look_at(frame, f"the thread {thread.name!r}")
        tracer = run.tracing.pid if run.tracing else None
        self.pipes = outlets.to_children(tracer) if has_calls else set()
        if run.tracing is None:
            run.outlets = outlets.names_of(self.pipes)
        #: Those of the pipes' files that keep what they are given, and may write it after the run.
        self.buffers: list[Any] = []
        for each in _in_modules() if self.pipes else ():
            if type(each) in _BUFFERED and outlets.identity(each) in self.pipes:
                self.buffers.append(each)
            if type(each).__module__ == "multiprocessing.synchronize":
                self.inboxes[id(each)] = each, _CHILD
        #: By id, the objects that may queue a request with any of their methods.
        self.clients: dict[int, Any] = {}
        has_clients = has_calls and outlets.has_native_client()
        for each in filter(outlets.is_librarys, _in_modules() if has_clients else ()):
            if any(map(outlets.is_handle, [each, *_parts(each, None)])):
                self.clients[id(each)] = each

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
        if event == "c_call":
            name, owner = function.__name__, function.__self__
        elif event == "call":
            name = frame.f_code.co_name
            is_giving = name in _GIVING or name in _SENDING or name in outlets.QUEUEING
            if not (is_giving or self.clients):
                return
            owner = frame.f_locals.get("self")
        else:
            return sys.setprofile(None) if self._run.is_over else None
        if name in _GIVING:
            self._check(frame, owner)
        if name in _SENDING and self.pipes:
            # A queue of `multiprocessing` leaves the writing to a thread.
            self.check_write(frame, inspect.getattr_static(owner, "_writer", owner))
        if name in outlets.QUEUEING and outlets.is_handle(owner):
            self._refuse(frame, _NATIVE)
        if id(owner) in self.clients and not name.startswith(("__getattr", "__hash", "__repr")):
            self._refuse(frame, _NATIVE)

    def check_write(self, frame: FrameType, file: Any) -> None:
        if self.pipes and (pipe := outlets.identity(file)) in self.pipes:
            if not any(_is_housekeeping(each) for each, _ in traceback.walk_stack(frame)):
                self._refuse(frame, _CHILD)
            # The tracer would stop it, as it does a write from native code.
            if self._run.tracing:
                self._run.made |= {f"pipe:[{pipe[1]}]", f"socket:[{pipe[1]}]"}
                as_part_of(None, self._run.tracing.tell)

    def write(self, file: Any, data: Any) -> Any:
        """Stands for a file's method, since no hook sees `print` or `pickle.dump` call that."""
        if current() is self._run:
            self.check_write(sys._getframe(1), file)
        return type(file).write(file, data)

    def on_frame(self, frame: FrameType, *_: Any) -> Any:
        """Has the lines followed that may store in what a thread reads."""
        if self._run.is_over:
            return None
        # A code object is slow to hash.
        if (known := self._stores.get(id(code := frame.f_code))) is None:
            found = _stores(code, self.polled) if _is_users(frame) else {}
            known = self._stores[id(code)] = code, found
        return self.on_line if known[1] else None

    def on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        for is_item, name, *attributes in self._stores[id(frame.f_code)][1].get(frame.f_lineno, ()):
            if name is None:
                target = sys.modules.get(frame.f_globals["__name__"])
            else:
                target = frame.f_locals.get(name, frame.f_globals.get(name))
            for each in attributes:
                target = inspect.getattr_static(target, each, None)
            is_inbox = id(target) in self.inboxes and event == "line"
            if is_inbox and (not is_item or hasattr(type(target), "__setitem__")):
                self._check(frame, target)
        return None if self._run.is_over else self.on_line

    def _check(self, frame: FrameType, *targets: Any) -> None:
        for _, taker in (self.inboxes[id(e)] for e in targets if id(e) in self.inboxes):
            self._refuse(frame, taker)

    def _refuse(self, frame: FrameType, taker: str) -> None:
        if current() is self._run and not _is_output(frame):
            self._run.handed = f"what it hands to {taker}, which gpud cannot see"
            # The import may be waiting for this thread.
            main: Any = threading.main_thread()
            if main in self._run.threads and main is not threading.current_thread():
                signal.pthread_kill(main.ident, system_calls.RESUME)
            raise Stopped(self._run.handed)


def check_write(run: Run, file: Any) -> None:
    """For a gate, since the watch takes what that calls for gpud's own doing."""
    if type(watch := getattr(sys.getprofile(), "__self__", None)) is _Watch and watch.pipes:
        callers = (e for e in frames() if not str(e.f_globals.get("__name__")).endswith(_OF_GATES))
        as_part_of(run, watch.check_write, next(callers), file)


def _in_modules() -> list[Any]:
    """What the variables of the user's modules hold."""
    modules = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    users = [origins.main(), *filter(origins.is_users, modules)]
    return _reached([value for each in users for value in list(each.values())], None)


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


def _stores(code: CodeType, polled: set[str]) -> dict[int, list[Store]]:
    """By line, those in an item, or in an attribute or a global with one of these names."""
    lines, starts, line = collections.defaultdict(list), dict(dis.findlinestarts(code)), 0
    for step in dis.get_instructions(code):
        lines[line := starts.get(step.offset, line)].append(step)
    return {at: found for at, steps in lines.items() if (found := _stores_of_line(steps, polled))}


def _stores_of_line(steps: list[dis.Instruction], polled: set[str]) -> list[Store]:
    found: list[Store] = []
    loaded: dict[int, list[tuple[Any, ...]]] = {}
    for at, step in enumerate(steps):
        if step.opname == "LOAD_ATTR" and at - 1 in loaded:
            loaded[at] = [(*loaded[at - 1][-1], step.argval)]
        elif step.opname.startswith(_LOADS):
            # One step may load two variables.
            names = step.argval if type(step.argval) is tuple else [step.argval]
            loaded[at] = [(each,) for each in names]
        elif step.opname == "STORE_GLOBAL" and step.argval in polled:
            found.append((False, None))
        elif step.opname in _STORES and (step.arg is None or step.argval in polled):
            # Where the target is computed, it may be part of anything that the line names.
            named = [each for paths in loaded.values() for each in paths]
            targets = loaded.get(_target_of(steps[: at + 1]), named)
            found += [(step.arg is None, *each) for each in targets]
    return found


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    return _package(frame) == "__main__" or origins.is_users(frame.f_globals)


def _is_housekeeping(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    # A queue's thread sends only what has been allowed in, such as a log's records.
    is_feeder = (module, frame.f_code.co_name) == ("multiprocessing.queues", "_feed")
    return is_feeder or module.endswith(_HOUSEKEEPING)


def _is_output(frame: FrameType) -> bool:
    writers = [getattr(e.write, "__code__", None) for e in (sys.stdout, sys.stderr) if e]
    for each, _ in traceback.walk_stack(frame):
        if each.f_code.co_name == "gate" or each.f_globals.get("__name__") == _LASTING_GATES:
            continue
        if _package(each) in _OUTPUT or each.f_code in writers:
            return True
        if _is_users(each):
            break
    return False


@contextlib.contextmanager
def refused(run: Run, names: set[str], has_calls: bool) -> Iterator[None]:
    """Raises `Stopped` where the block, whose code has these names, would hand something over."""
    with unwatched():
        watch = as_part_of(None, _Watch, run, has_calls)
    if not (
        watch.inboxes or watch.pipes or watch.clients or (has_calls and outlets.may_queue(names))
    ):
        yield
        return
    with contextlib.ExitStack() as undo:
        hooks = {"profile": watch.on_call} | ({"trace": watch.on_frame} if watch.polled else {})
        for owner in threading, sys:
            for kind, hook in hooks.items():
                undo.callback(getattr(owner, f"set{kind}"), getattr(owner, f"get{kind}")())
                getattr(owner, f"set{kind}")(hook)
        for file in (each for each in watch.buffers if "write" not in vars(each)):
            file.write = functools.partial(watch.write, file)
            undo.callback(delattr, file, "write")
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
