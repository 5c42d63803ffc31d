"""Keeps a worker from running `__del__` on its copies of the client's objects.

The original is still in use, and the copy's `__del__` would remove what both refer to.
"""

from __future__ import annotations

import copyreg
import ctypes
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gpud._system import origins

_COPYING = ("__reduce__", "__reduce_ex__", "__setstate__")


def _owner(kind: type, name: str) -> type | None:
    return next((base for base in kind.__mro__ if name in vars(base)), None)


def source_of(kind: type) -> str | None:
    """The file that defines a class's `__del__`, if it has one that is written in Python."""
    owner = _owner(kind, "__del__")
    found = owner and vars(owner)["__del__"]
    return found.__code__.co_filename if isinstance(found, FunctionType) else None


def is_users(kind: type) -> bool:
    """Whether a class has a `__del__` from the user's own code."""
    file = source_of(kind)
    return file is not None and not (origins.is_library(file) or file.startswith("<frozen "))


def run(obj: object) -> None:
    """Runs an object's `__del__` now. Python then never runs it again."""
    call = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))
    call(ctypes.py_object(obj))


def disarm(obj: object) -> None:
    """Has Python take an object's `__del__` for done. It has no direct way to say so."""
    if (owner := _owner(type(obj), "__del__")) is None or source_of(owner) is None:
        return
    real = vars(owner)["__del__"]
    type.__setattr__(owner, "__del__", lambda self: None if self is obj else real(self))
    try:
        run(obj)
    finally:
        type.__setattr__(owner, "__del__", real)


def reduce_disarmed(obj: Any) -> Any:
    """Reduces an object to a copy that is never finalised. NotImplemented if that is needless."""
    kind = type(obj)
    if source_of(kind) is None or kind in copyreg.dispatch_table:
        return NotImplemented
    # A library that rebuilds its object gives the copy resources of its own to release.
    if not is_users(kind) and any(_owner(kind, name) not in (None, object) for name in _COPYING):
        return NotImplemented
    reduced = obj.__reduce_ex__(5)
    return reduced if isinstance(reduced, str) else (disarmed, reduced[:2], *reduced[2:])


def disarmed(make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    disarm(made := make(*arguments))
    return made
