"""Tells from a thread's source that, until it is given work, it only waits, measures and logs.

Whatever is not known to be harmless counts as an action.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import inspect
import linecache
import queue
import sys
import threading
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from gpud._system import origins

# fmt: off
#: Their functions and methods change nothing outside the process, but for `_SIGNALS`.
_MEASURING = (
    "time.", "datetime.", "math.", "gc.", "logging.", "loguru.", "resource.", "psutil.", "pynvml.",
    "torch.cuda.",
)
_SIGNALS = ("kill", "terminate", "send_signal", "suspend", "Popen")
_PURE = (
    print, len, min, max, sum, abs, round, range, enumerate, zip, isinstance, repr, str, int, float,
    bool, list, tuple, dict,
)
# fmt: on
_PLAIN = (str, list, dict, set, collections.deque, collections.Counter, collections.defaultdict)
_QUEUES = queue.Queue, queue.SimpleQueue
_LOOKING = ("wait", "is_set", "empty", "qsize", "task_done")
_Definition = ast.FunctionDef | ast.AsyncFunctionDef
_LEAVING = ast.Continue | ast.Break | ast.Return


def is_quiet_from(frame: FrameType) -> bool:
    """Whether the rest of a running function is."""
    return _Function(
        frame.f_code, frame.f_globals, frame.f_locals, set(), frame.f_lineno
    ).is_quiet()


def is_quiet(function: Any, seen: set[CodeType] | None = None) -> bool:
    """Whether a call of it is."""
    owner, seen = None, set() if seen is None else seen
    if type(function) is MethodType:
        owner, function = function.__self__, function.__func__
    if type(function) is not FunctionType or not origins.is_users(function.__globals__):
        pause = getattr(sys.modules.get("asyncio"), "sleep", print)
        return any(function is each for each in (*_PURE, pause)) or _measures(function)
    code = function.__code__
    known = dict(zip(code.co_varnames, [] if owner is None else [owner], strict=False))
    return code in seen or _Function(code, function.__globals__, known, seen).is_quiet()


def outlives_an_exit(frame: FrameType) -> bool:
    """Whether more of the function may run after a `SystemExit`."""
    if (definition := _definition(frame.f_code)) is None:
        return frame.f_code.co_name != "<lambda>"
    for node in (each for each in ast.walk(definition) if isinstance(each, ast.Try)):
        caught = " ".join(ast.unparse(e.type) if e.type else "SystemExit" for e in node.handlers)
        if node.finalbody or "SystemExit" in caught or "BaseException" in caught:
            return True
    return False


@functools.lru_cache(32)
def _definition(code: CodeType) -> _Definition | None:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            if not isinstance(node, _Definition) or node.name != code.co_name:
                continue
            first: Any = [*node.decorator_list, node][0]
            if first.lineno == code.co_firstlineno:
                return node
    return None


def _measures(obj: Any) -> bool:
    if isinstance(obj, ModuleType):
        return f"{obj.__name__}.".startswith(_MEASURING)
    is_named = inspect.isroutine(obj) or isinstance(obj, type)
    return f"{getattr(obj if is_named else type(obj), '__module__', '')}.".startswith(_MEASURING)


class _Function:
    def __init__(
        self, code: CodeType, outer: Any, known: Any, seen: set[CodeType], line: int = 0
    ) -> None:
        """`line` is where it is, if it is running."""
        self._code, self._seen, self._line = code, seen, line
        unknown = dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
        self._names = collections.ChainMap(dict(known), unknown, outer, outer["__builtins__"])
        seen.add(code)

    def is_quiet(self) -> bool:
        if (node := _definition(self._code)) is None:
            return False
        return self._block([each for each in node.body if (each.end_lineno or 0) >= self._line])

    def _block(self, nodes: list[Any]) -> bool:
        for node in nodes:
            if isinstance(node, ast.Try) and self._awaits_work(node):
                # The rest of its body runs only once there is work.
                if not self._block([*node.handlers, *node.finalbody]):
                    return False
                if all(isinstance(each.body[-1], _LEAVING) for each in node.handlers):
                    break
            elif isinstance(node, ast.AST) and not self._node(node):
                return False
        return True

    def _node(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and not self._call(node):
            return False
        # An item may be part of a file, as a memmap's is.
        is_item = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_item and type(self._value(node.value)) not in _PLAIN:  # type: ignore[attr-defined]
            return False
        fields = (each for _, each in ast.iter_fields(node))
        return all(self._block(each if type(each) is list else [each]) for each in fields)

    def _awaits_work(self, attempt: ast.Try) -> bool:
        """Whether it begins by taking from a queue, and there is no work there or in hand."""
        match attempt.body[0]:
            case ast.Assign(value=ast.Call(func=ast.Attribute(value=owner, attr="get"))) as taking:
                is_before = self._line <= (taking.end_lineno or 0)
                has_failed = any(
                    e.lineno <= self._line <= (e.end_lineno or 0) for e in attempt.handlers
                )
                jobs = self._value(owner)
                return isinstance(jobs, _QUEUES) and jobs.empty() and (is_before or has_failed)
        return False

    def _call(self, call: ast.Call) -> bool:
        if any(e.arg == "file" and ast.unparse(e.value) != "sys.stderr" for e in call.keywords):
            return False
        if not isinstance(called := call.func, ast.Attribute):
            return is_quiet(self._value(called), self._seen)
        if isinstance(called.value, ast.Call) and _measures(self._value(called.value.func)):
            return called.attr not in _SIGNALS
        if isinstance(owner := self._value(called.value), (threading.Event, *_QUEUES)):
            return called.attr in _LOOKING
        if type(owner) in _PLAIN or _measures(owner):
            return called.attr not in _SIGNALS
        function = self._value(called)
        is_method = type(function) is FunctionType and not isinstance(owner, ModuleType | type)
        return is_quiet(MethodType(function, owner) if is_method else function, self._seen)

    def _value(self, node: ast.expr) -> Any:
        """None if it is not known."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self._names.get(name)
            case ast.Attribute(value=owner, attr=name):
                return inspect.getattr_static(self._value(owner), name, None)
        return None
