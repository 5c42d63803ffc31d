"""Reduces a function by value as cloudpickle does, but keeps what it shares with others."""

from __future__ import annotations

import contextlib
import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from gpud._adapters import Recipe, same
from gpud._pickling import classes, compiled, instances
from gpud._system import origins

if TYPE_CHECKING:
    from gpud._pickling.pickling import Pickler


def reduce(function: types.FunctionType, pickler: Pickler) -> Any:
    if function.__globals__.get("__name__") == compiled.HOME:
        with contextlib.suppress(TypeError):
            return instances.as_reduced(compiled.of_function(function))
    reduced = pickler._dynamic_function_reduce(function)  # type: ignore[no-untyped-call]
    make, (code, home, name, defaults, _), (attributes, slots), *rest = reduced
    if library := _library_of(function):
        # A copy of the library's globals would not be the ones that the rest of it uses.
        home, slots["__globals__"] = Recipe(_variables, (library,)), {}
    elif (
        type(home) is dict
        and "__spec__" in function.__globals__
        and not _is_listed(function.__globals__)
    ):
        home = Recipe(vars, (_empty_module(function.__globals__, pickler),))
    if cells := function.__closure__:
        # The real cells go through the memo, so that closures still share their variables. They
        # go empty, since their contents may lead back to the function.
        pickler.cells.update(map(id, cells))
        slots["__closure__"] = tuple(map(_copy_of, cells))
    return make, (code, home, name, defaults, cells), (attributes, slots), *rest


def _library_of(function: types.FunctionType) -> str | None:
    """The installed module whose variables are the function's globals."""
    variables = function.__globals__
    name, file = variables.get("__name__"), variables.get("__file__")
    if name == "__main__" or not isinstance(file, str) or not origins.is_library(file):
        return None
    is_own = _is_listed(variables) and classes.is_importable(sys.modules[str(name)])
    return name if is_own else None


def _is_listed(variables: dict[str, Any]) -> bool:
    module = sys.modules.get(str(variables.get("__name__")))
    return variables is origins.main() or getattr(module, "__dict__", None) is variables


def reduce_module(module: types.ModuleType, pickler: Pickler) -> Any:
    """One that no import gives goes by value. Its variables stay its functions' globals."""
    variables = vars(module)
    # cloudpickle goes by the name alone, which another of the user's files may have.
    if _is_listed(variables) or (classes.is_importable(module) and not origins.is_users(variables)):
        return NotImplemented
    state = {name: each for name, each in variables.items() if name != "__builtins__"}
    return same, (_empty_module(variables, pickler),), state, None, None, instances.set_attributes


def _empty_module(variables: dict[str, Any], pickler: Pickler) -> object:
    empty = Recipe(types.ModuleType, (str(variables.get("__name__")),))
    return pickler.scratch.setdefault((__name__, id(variables)), empty)


def _variables(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _copy_of(cell: types.CellType) -> types.CellType:
    try:
        return types.CellType(cell.cell_contents)
    except ValueError:
        return empty_cell()


def empty_cell() -> types.CellType:
    return types.CellType()
