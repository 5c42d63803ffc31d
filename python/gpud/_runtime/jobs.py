"""Finds the work that the user's code has left with a library's thread, such as a scheduler's.

A job is a function of the user's that the thread can reach, or a library's function that the user's
module has passed as an argument. A thread that does a library's housekeeping reaches neither.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import linecache
import sys
import threading
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, CoroutineType, FrameType, FunctionType, ModuleType
from typing import Any

from gpud._runtime import guards, quiet_code
from gpud._system import origins

#: Through these, and through the objects of these packages, anything reaches everything.
_HUB_TYPES = ModuleType, type, FrameType, threading.Thread
_HUB_PACKAGES = "gpud", "logging", "loguru", "_contextvars", "_frozen_importlib"
#: A coroutine that is freed runs its `finally` blocks, so what has been withdrawn is kept.
_withdrawn: list[Any] = []


def has_any(stack: list[FrameType], modules: list[CodeType]) -> bool:
    """Whether the thread with this stack has one that does more than measure and log."""
    search = _Search(stack, modules)
    return search.finds_a_job(part for frame in stack for part in search.parts_of_frame(frame))


def withdraw(stack: list[FrameType], modules: list[CodeType]) -> bool:
    """Takes them off an event loop, which a library may need again. Returns whether it has."""
    for frame in stack:
        is_asyncio = frame.f_globals.get("__name__") == "asyncio.base_events"
        if is_asyncio and frame.f_code.co_name == "run_forever":
            loop, search = frame.f_locals["self"], _Search(stack, modules)
            due = [*loop._scheduled, *loop._ready]
            found = [each for each in due if search.finds_a_job([each], without=loop)]
            for handle in found:
                _withdrawn.append((handle._callback, handle._args))
                handle.cancel()
            return bool(found)
    return False


class _Search:
    def __init__(self, stack: list[FrameType], modules: list[CodeType]) -> None:
        packages = {_package(each.f_globals.get("__name__")) for each in stack}
        #: The thread's own libraries, which may keep their jobs in a global.
        self._libraries = packages - sys.stdlib_module_names - {"gpud"}
        self._passed = set[str]().union(*map(_names_of_arguments, modules))

    def finds_a_job(self, roots: Iterable[Any], without: Any = None) -> bool:
        waiting, seen = list(roots), {id(without): without}
        while waiting:
            if id(obj := waiting.pop()) not in seen:
                seen[id(obj)] = obj
                if self._is_job(obj):
                    return True
                waiting += filter(gc.is_tracked, self._parts(obj))
        return False

    def _is_job(self, obj: Any) -> bool:
        # During the run, a guard stands for a function such as `os.system`.
        cls = type(obj := guards.original(obj))
        if cls is CoroutineType:
            frame = obj.cr_frame
            is_users = frame is not None and origins.is_users(frame.f_globals)
            return is_users and not quiet_code.is_quiet_from(frame)
        if cls is FunctionType and origins.is_users(obj.__globals__):
            return not quiet_code.is_quiet(obj)
        if cls is FunctionType or cls is BuiltinFunctionType:
            return obj.__name__ in self._passed and not quiet_code.is_quiet(obj)
        return False

    def _parts(self, obj: Any) -> Iterable[Any]:
        cls = type(obj)
        if cls is CoroutineType:
            return [obj.cr_await, *self.parts_of_frame(obj.cr_frame)] if obj.cr_frame else ()
        if cls is FunctionType:
            named = self._globals(obj.__code__, obj.__globals__)
            return [obj.__closure__, obj.__defaults__, *named]
        if issubclass(cls, _HUB_TYPES) or _is_of_a_hub(cls):
            return ()
        return [*_without_namespaces(gc.get_referents(obj)), *_overrides(cls)]

    def parts_of_frame(self, frame: FrameType) -> list[Any]:
        found = [*frame.f_locals.values(), *self._globals(frame.f_code, frame.f_globals)]
        # A library often derives from `Thread`, and keeps its jobs there.
        if frame.f_code.co_name == "_bootstrap_inner":
            thread = frame.f_locals["self"]
            found += [*vars(thread).values(), *_overrides(type(thread))]
        return found

    def _globals(self, code: CodeType, variables: dict[str, Any]) -> list[Any]:
        if _package(variables.get("__name__")) not in self._libraries:
            return []
        return [variables[name] for name in code.co_names if name in variables]


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_of_a_hub(cls: type) -> bool:
    return any(_package(vars(each).get("__module__")) in _HUB_PACKAGES for each in cls.__mro__)


def _without_namespaces(parts: list[Any]) -> Iterator[Any]:
    """A compiled function refers to its module's globals."""
    return (each for each in parts if not (type(each) is dict and "__builtins__" in each))


def _overrides(cls: type) -> Iterator[Any]:
    """The user's methods that a library would call: `__call__`, and those that replace its own."""
    for each in cls.__mro__:
        home = sys.modules.get(str(vars(each).get("__module__")))
        if home is None or not origins.is_users(vars(home)):
            continue
        inherited = {name for base in each.__mro__[1:] for name in vars(base)}
        for name, method in vars(each).items():
            if name == "__call__" or (name in inherited and not name.startswith("__")):
                yield method


@functools.lru_cache(256)
def _names_of_arguments(module: CodeType) -> set[str]:
    """`copy` for `every(shutil.copy)`."""
    found = set()
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(module.co_filename)))):
            if isinstance(node, ast.Call):
                given = [*node.args, *(each.value for each in node.keywords)]
                found |= {each.id for each in given if isinstance(each, ast.Name)}
                found |= {each.attr for each in given if isinstance(each, ast.Attribute)}
    return found
