"""Saves the functions and modules that an import would not bring back, and classes' relations."""

from __future__ import annotations

import abc
import builtins
import importlib
import sys
import types
from typing import Any

from cloudpickle import cloudpickle

from gpud._pickling import anatomy, definitions, instances
from gpud._pickling.way import Optional, Way
from gpud._snapshot import compiled
from gpud._system import origins

_abc: Any = abc
_cloudpickle: Any = cloudpickle
_OF_FUNCTIONS = "__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __dict__"


def named(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def globals_used(function: types.FunctionType) -> dict[str, Any]:
    names, home = _cloudpickle._extract_code_globals(function.__code__), function.__globals__
    return {name: home[name] for name in names if name in home}


def function(obj: Any, home: object, used: dict[str, Any]) -> Way:
    """`home` is saved as its globals, and `used` are put there. Cells stay shared."""
    attributes = tuple((name, getattr(obj, name)) for name in _OF_FUNCTIONS.split())
    contents = attributes, tuple(used.items()), Optional(obj.__annotations__)
    fill = definitions._fill, (_fill_function, contents)
    return Way((_function, (obj.__code__, home, obj.__closure__)), fill, is_first=True)


def _function(code: types.CodeType, home: dict[str, Any], cells: Any) -> Any:
    home.setdefault("__builtins__", vars(builtins))
    return types.FunctionType(code, home, None, None, cells)


def _fill_function(obj: Any, contents: Any) -> None:
    attributes, used, annotations = contents
    for name, value in (*attributes, *(("__annotations__", each) for each in annotations)):
        setattr(obj, name, value)
    obj.__globals__.update(used)


def virtual_bases() -> dict[int, list[type]]:
    """By its id, the abstract classes with which each class has been registered."""
    found: dict[int, list[type]] = {}
    classes, seen = [object], set()
    for cls in classes:
        for each in type.__subclasses__(cls):
            if id(each) not in seen:
                seen.add(id(each))
                classes.append(each)
        for virtual in _abc._get_dump(cls)[0] if "_abc_impl" in vars(cls) else ():
            found.setdefault(id(virtual()), []).append(cls)
    return found


def in_order(classes: list[Any]) -> list[Any]:
    """So that `__subclasses__`, which often serves as a registry, lists them as it did."""
    bases = {id(each.__base__): each.__base__ for each in classes}.values()
    places = {id(c): at for base in bases for at, c in enumerate(type.__subclasses__(base))}
    return sorted(classes, key=lambda each: (len(each.__mro__), places[id(each)]))


def module(obj: Any, listed_as: str | None) -> Way:
    """A library's keeps the variables that can be saved. Those that its functions use must be."""
    variables = anatomy.attributes(obj)
    keep = (lambda value: (value,)) if origins.is_users(variables) else Optional
    saved = {
        name: keep(value)
        for name, value in variables.items()
        if name not in ("__builtins__", "__warningregistry__") and not compiled.ADDED.match(name)
    }
    return Way((_module, (type(obj), listed_as)), (_fill_module, saved))


def _module(cls: Any, listed_as: str | None) -> Any:
    made = types.ModuleType.__new__(cls)
    types.ModuleType.__init__(made, listed_as or "")
    if listed_as is not None:
        sys.modules[listed_as] = made
    return made


def _fill_module(obj: Any, saved: dict[str, tuple[Any, ...]]) -> None:
    instances.set_attributes(obj, {name: each[0] for name, each in saved.items() if each})
