"""Has only one of an object and its copies run `__del__`, which may remove what all refer to.

That is the original, unless it is the result of an isolated call, which ends with its worker.
"""

from __future__ import annotations

import copyreg
import ctypes
import functools
import tempfile
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gpud._system import origins

_COPYING = ("__reduce__", "__reduce_ex__", "__setstate__")
_IMMUTABLE = 1 << 8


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
    kind = type(obj)
    if kind.__flags__ & _IMMUTABLE:
        return
    # A class that is still loading may not have its `__del__` yet.
    own, real = vars(kind).get("__del__"), getattr(kind, "__del__", lambda self: None)
    type.__setattr__(kind, "__del__", lambda self: None if self is obj else real(self))
    try:
        run(obj)
    finally:
        type.__setattr__(kind, "__del__", own) if own else type.__delattr__(kind, "__del__")


def is_shared_with_copies(kind: type) -> bool:
    """Whether a copy's `__del__` would release the same things as the original's."""
    if source_of(kind) is None or kind in copyreg.dispatch_table:
        return False
    # A library that rebuilds its object gives the copy resources of its own to release.
    return is_users(kind) or all(_owner(kind, name) in (None, object) for name in _COPYING)


def reduce_disarmed(obj: Any, reduced: Any) -> Any:
    """Changes how an object is reduced, if need be, so that its copy is never finalised."""
    if not is_shared_with_copies(type(obj)):
        return reduced
    reduced = obj.__reduce_ex__(5) if reduced is NotImplemented else reduced
    return reduced if isinstance(reduced, str) else (disarmed, reduced[:2], *reduced[2:])


def reduce_moved(obj: Any, reduced: Any, duties: list[Callable[[], object]]) -> Any:
    """Reduces an object to a copy that is finalised instead. `duties` release the original."""
    if is_shared_with_copies(type(obj)):
        duties.append(functools.partial(disarm, obj))
    # Other `weakref.finalize` callbacks stay, since most release something of this process.
    task = obj.peek() if type(obj) is weakref.finalize else None
    if task is None or not isinstance(task[0], tempfile.TemporaryDirectory):
        return reduced
    duties.append(obj.detach)
    return object.__new__, (weakref.finalize,), task, None, None, arm


def arm(finalizer: Any, task: tuple[Any, ...]) -> None:
    target, function, arguments, keywords = task
    weakref.finalize.__init__(finalizer, target, function, *arguments, **keywords)


def disarmed(make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    disarm(made := make(*arguments))
    return made
