"""Saves a function that a `ctypes.CDLL` has looked up, with the types that it has been given."""

from __future__ import annotations

import ctypes
from typing import Any

from gpud._adapters import Recipe


def is_one(obj: object) -> bool:
    return type(obj).__qualname__ == "CDLL.__init__.<locals>._FuncPtr"


def settings(function: Any) -> dict[str, Any]:
    found = {"restype": function.restype, "argtypes": function.argtypes}
    return found | ({"errcheck": function.errcheck} if function.errcheck else {})


def recipe(library: ctypes.CDLL, function: Any) -> Recipe:
    named = {name: _portable(each) for name, each in settings(function).items()}
    return Recipe(_look_up, (library, function.__name__, named))


def _portable(value: Any) -> Any:
    """A pointer's type has no name to be imported by."""
    if type(value) in (list, tuple):
        return list(map(_portable, value))
    is_pointer = isinstance(value, type) and issubclass(value, ctypes._Pointer)
    return Recipe(_pointer_to, (_portable(value._type_),)) if is_pointer else value


def _pointer_to(target: Any) -> Any:
    return ctypes.POINTER(target)


def _look_up(library: ctypes.CDLL, name: str, named: dict[str, Any]) -> Any:
    function = library[name]
    for setting, value in named.items():
        setattr(function, setting, value)
    return function
