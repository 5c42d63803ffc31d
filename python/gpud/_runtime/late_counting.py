"""Stops a late thread before it adds to a shared variable, which its twin does too.

A plain assignment is harmless twice. `N += 1` and `LOG.append(x)` are not, and make no system call,
so the thread's lines are followed. That covers the user's own statements that begin a line.

It also tells the tracer which libraries the thread calls, as `waking` needs.
"""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import linecache
import sys
import threading
import traceback
from collections.abc import Callable
from operator import methodcaller
from types import FrameType
from typing import Any

from gpud._runtime import module_changes
from gpud._runtime.late_threads import Member
from gpud._system import origins

_ADDING = frozenset({"append", "appendleft", "extend", "extendleft", "insert"})


def watch(thread: threading.Thread, member: Member) -> None:
    """Comes before the thread's start."""
    own, run = vars(thread).get("run"), thread.run

    def begin() -> None:
        vars(thread).update(run=own) if own else vars(thread).pop("run")
        sys.settrace(_Lines(member, sys.gettrace()).on_event)

    # This calls both with no frame of gpud's, which would have the thread taken for gpud's own.
    vars(thread)["run"] = functools.partial(list, map(methodcaller("__call__"), (begin, run)))


class _Lines:
    def __init__(self, member: Member, earlier: Callable[..., Any] | None) -> None:
        #: `earlier` is the hook of `hand_offs`, if it has one.
        self._member, self._earlier = member, earlier

    def on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        member = self._member
        if member.is_settled:
            if member.late is None or not member.wakes_itself:
                return sys.settrace(None)
        elif self._earlier and (on_line := self._earlier(frame, "call", None)) and event != "call":
            on_line(frame, event, argument)
        if not _is_users(frame.f_code.co_filename):
            module = frame.f_globals.get("__name__")
            if member.late and module not in member.late.called and member.is_followed:
                member.late.note_call(module)
            return None
        found = event == "line" and member.late and _additions(frame).get(frame.f_lineno)
        if found and member.late and member.is_followed and _is_shared(frame, *found):
            what = f"a change to `{ast.unparse(found[0])}`"
            member.late.note(threading.current_thread(), what)
            # Python drops a hook that raises.
            sys.setprofile(self._come_back)
            raise PermissionError(f"{what} is not repeated")
        return self.on_event

    def _come_back(self, frame: FrameType, *_: object) -> None:
        sys.setprofile(None)
        sys.settrace(self.on_event)
        for each, _line in traceback.walk_stack(frame):
            each.f_trace = self.on_event


@functools.lru_cache(4096)
def _is_users(file: str) -> bool:
    return origins.is_users({"__file__": file})


#: By file, the lines that were parsed and their additions.
_parsed: dict[str, tuple[object, dict[int, tuple[ast.expr, bool]]]] = {}


def _additions(frame: FrameType) -> dict[int, tuple[ast.expr, bool]]:
    """By line, what a statement adds to, and whether it does so by a method."""
    lines = linecache.getlines(file := frame.f_code.co_filename)
    if file not in _parsed or _parsed[file][0] is not lines:
        try:
            nodes = list(ast.walk(ast.parse("".join(lines))))
        except (SyntaxError, ValueError):
            nodes = []
        # One that follows an `if` on its line may not run.
        first = (e for e in nodes if isinstance(e, ast.stmt) and _begins_a_line(e, lines))
        _parsed[file] = lines, {e.lineno: found for e in first if (found := _addition(e))}
    return _parsed[file][1]


def _begins_a_line(statement: ast.stmt, lines: list[str]) -> bool:
    return not lines[statement.lineno - 1][: statement.col_offset].strip()


def _addition(statement: ast.stmt) -> tuple[ast.expr, bool] | None:
    match statement:
        case ast.AugAssign(target=target):
            return target, False
        case ast.Assign(targets=[target], value=ast.BinOp(left=left, right=right)):
            if ast.unparse(target) in (ast.unparse(left), ast.unparse(right)):
                return target, False
        case ast.Expr(ast.Call(ast.Attribute(value, name))) if name in _ADDING:
            return value, True
    return None


def _is_shared(frame: FrameType, target: ast.expr, is_by_method: bool) -> bool:
    if is_by_method:
        owner = _value(frame, target)
        is_held_by_item = isinstance(target, ast.Subscript)
        if not (is_held_by_item or isinstance(owner, list | collections.deque)):
            return False
    elif isinstance(target, ast.Attribute | ast.Subscript):
        owner = _value(frame, target.value)
    elif ast.unparse(target) in frame.f_locals:
        return False
    else:
        owner = sys.modules.get(frame.f_globals.get("__name__", ""))
    return owner is not None and _shared.has(owner)


class _Shared:
    """The caller's modules, and those of their parts whose changes go back."""

    def __init__(self) -> None:
        self._roots: list[int] = []
        self._ids: set[int] = set()

    def has(self, obj: object) -> bool:
        roots = module_changes.latest_sights()
        # It is asked mostly about a thread's own objects, which must be quick to rule out.
        if self._roots != list(map(id, roots)) or id(obj) in self._ids:
            parts = [*roots, *(part for root in roots for _, part in root.walk())]
            self._roots, self._ids = list(map(id, roots)), {id(each.obj) for each in parts}
        return id(obj) in self._ids


_shared = _Shared()


def _value(frame: FrameType, node: ast.expr) -> object:
    """Runs none of the user's code. A container stands for its items."""
    match node:
        case ast.Name(name):
            return frame.f_locals.get(name, frame.f_globals.get(name))
        case ast.Attribute(value, name):
            return inspect.getattr_static(_value(frame, value), name, None)
        case ast.Subscript(value):
            return _value(frame, value)
    return None
