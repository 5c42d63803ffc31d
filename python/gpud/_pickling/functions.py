"""Reduces a function by value as cloudpickle does, but keeps what it shares with others."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from cloudpickle import cloudpickle

from gpud._adapters import Recipe, same
from gpud._pickling import caches, classes, compiled, instances
from gpud._system import origins

if TYPE_CHECKING:
    from gpud._pickling.pickling import Pickler

_cloudpickle: Any = cloudpickle
#: In a pickler's scratch: the functions that take copies, and the modules that its value imports.
_WITH_COPIES, _NEEDED = (__name__, "with copies"), (__name__, "needed")


def reduce(function: types.FunctionType, pickler: Pickler) -> Any:
    if function.__globals__.get("__name__") == compiled.HOME:
        with contextlib.suppress(TypeError):
            return instances.as_reduced(compiled.of_function(function))
    reduced = pickler._dynamic_function_reduce(function)  # type: ignore[no-untyped-call]
    make, (code, home, name, defaults, _), (attributes, slots), *rest = reduced
    if module := _module_of(function, pickler):
        # A copy of the module's globals would not be the ones that the rest of it uses.
        home, slots["__globals__"] = Recipe(_variables, (module,)), {}
    elif (
        type(home) is dict
        and "__spec__" in function.__globals__
        and not _is_listed(function.__globals__)
    ):
        home = Recipe(vars, (_empty_module(function.__globals__, pickler),))
    if not module and _is_in_users_module(function) and own_variables(function):
        pickler.scratch.setdefault(_WITH_COPIES, {})[id(function)] = function
        pickler.second_passes.add(_is_import_inevitable)
    if cells := function.__closure__:
        # The real cells go through the memo, so that closures still share their variables. They
        # go empty, since their contents may lead back to the function.
        pickler.cells.update(map(id, cells))
        slots["__closure__"] = tuple(map(_copy_of, cells))
    return make, (code, home, name, defaults, cells), (attributes, slots), *rest


def with_copies(pickler: Pickler) -> dict[int, types.FunctionType]:
    """By id, the functions that have taken their module's variables along, and not its name."""
    return pickler.scratch.get(_WITH_COPIES) or {}


def copies_by_function(pickler: Pickler) -> dict[int, list[Any]]:
    """By the id of each function that went by value, those variables' values."""
    found = {at: list(own_variables(each).values()) for at, each in with_copies(pickler).items()}
    return {id(each): [] for each in pickler.functions} | found


def own_variables(function: types.FunctionType) -> dict[str, Any]:
    return {name: each for name, each in used(function).items() if not _is_imported(name, each)}


def _is_in_users_module(function: types.FunctionType) -> bool:
    return function.__globals__ is not origins.main() and origins.is_users(function.__globals__)


def _is_import_inevitable(pickler: Pickler) -> bool:
    """Whether another part of the value names such a module. Its functions must then use it too."""
    pickled, needed = pickler.memo.copy(), set()
    for variables in {
        id(f.__globals__): f.__globals__ for f in with_copies(pickler).values()
    }.values():
        name = str(variables.get("__name__"))
        is_named = (id(e) in pickled and _is_named_in(name, e) for e in list(variables.values()))
        if _is_listed(variables) and (id(sys.modules[name]) in pickled or any(is_named)):
            needed.add(name)
    if needed:
        pickler.scratch |= {_NEEDED: needed, _WITH_COPIES: {}}
        pickler.functions.clear()
    return bool(needed)


def used(function: types.FunctionType) -> dict[str, Any]:
    """By name. A global that does not exist yet is None."""
    names, variables = _cloudpickle._extract_code_globals(function.__code__), function.__globals__
    return {n: variables.get(n) for n in names if n in variables or not hasattr(builtins, n)}


def _module_of(function: types.FunctionType, pickler: Pickler) -> str | None:
    """The module that the receiver is to import, since its variables are the function's globals."""
    variables = function.__globals__
    name, file = str(variables.get("__name__")), variables.get("__file__")
    if name == "__main__" or not isinstance(file, str) or not _is_listed(variables):
        return None
    if not classes.is_importable(sys.modules[name]):
        return None
    if origins.is_library(file):
        return name
    own = own_variables(function).values()
    is_there = name in pickler.imported or name in pickler.scratch.get(_NEEDED, ())
    # Such a definition brings the import with it, and must see the same variables.
    is_inevitable = is_there or any(_is_named_in(name, each) for each in own)
    return name if own and (is_inevitable or not _is_program(variables)) else None


def _is_named_in(module: str, value: Any) -> bool:
    if caches.is_cached_function(value):
        return classes.home_of(value, getattr(value, "__qualname__", "<locals>")) == module
    is_definition = issubclass(type(value), type | types.FunctionType)
    return is_definition and value.__module__ == module and classes.is_importable(value)


def _is_imported(name: str, value: Any) -> bool:
    """Whether it is a module, or a library's definition under its own name."""
    if issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
        home = getattr(sys.modules.get(str(value.__module__)), "__dict__", {})
        return home.get(name) is value and home is not origins.main() and not origins.is_users(home)
    return issubclass(type(value), types.ModuleType)


def _is_program(variables: dict[str, Any]) -> bool:
    """Whether its top level may use learners or handles, which a worker's import cannot."""
    is_running = getattr(variables.get("__spec__"), "_initializing", False)
    return is_running or any(hasattr(type(e), "_gpud_reduce_") for e in list(variables.values()))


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
