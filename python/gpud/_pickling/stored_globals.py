"""Gives the functions in a shared value the globals that their process has now."""

from __future__ import annotations

import contextvars
import os
import types
from collections.abc import Sequence
from typing import Any

from gpud._adapters import Recipe
from gpud._pickling import pickling
from gpud._pickling.pickling import Pickler
from gpud._system import origins

_PROCESS = os.urandom(8)
#: The process that has asked for a value, its globals here, and whether those may be added to.
_Present = tuple[bytes, dict[str, Any], bool]
_present = contextvars.ContextVar[_Present]("present")


class Storer(Pickler):
    """It still stores the globals, for other processes and for those that are deleted later."""

    def __init__(self) -> None:
        super().__init__()
        self.globals_ref[id(origins.main())] = Recipe(_home, (_PROCESS,))

    def reduce_definition(self, definition: Any) -> Any:
        reduced = super().reduce_definition(definition)
        if reduced is not NotImplemented and _is_mains(definition):
            slots = reduced[2][1]
            slots["__globals__"] = Recipe(_lacking, (_PROCESS, slots["__globals__"]))
        return reduced


def _is_mains(definition: object) -> bool:
    return type(definition) is types.FunctionType and definition.__globals__ is origins.main()


def outlines(pickler: Pickler) -> list[types.FunctionType]:
    """Functions that use the same globals as those that it has stored, and hold nothing."""
    codes = dict.fromkeys(each.__code__ for each in filter(_is_mains, pickler.functions))
    return [
        types.FunctionType(
            code, origins.main(), closure=tuple(types.CellType() for _ in code.co_freevars)
        )
        for code in codes
    ]


def reduce(handle_id: str, functions: Sequence[types.FunctionType]) -> tuple[Any, ...]:
    """The outlines bring the globals, as any function does."""
    return _handle_value, (handle_id, _PROCESS, functions)


def _handle_value(handle_id: str, process: bytes, functions: Sequence[Any]) -> Any:
    return _run((process, functions[0].__globals__, True), pickling.handle_value, handle_id)


def load_here(*arguments: Any) -> Any:
    main = origins.main()
    # cloudpickle puts its own there.
    kept = {name: main[name] for name in main.keys() & {"__builtins__"}}
    try:
        return _run((_PROCESS, main, False), pickling.load_handle, *arguments)
    finally:
        main.update(kept)


def _run(present: _Present, load: Any, *arguments: Any) -> Any:
    token = _present.set(present)
    try:
        return load(*arguments)
    finally:
        _present.reset(token)


def _home(process: bytes) -> dict[str, Any]:
    asker, variables, _ = _present.get((b"", {}, True))
    return variables if asker == process else {"__name__": "__main__"}


def _lacking(process: bytes, stored: dict[str, Any]) -> dict[str, Any]:
    asker, variables, may_add = _present.get((b"", {}, True))
    if asker != process:
        return stored
    return {name: each for name, each in stored.items() if may_add and name not in variables}
