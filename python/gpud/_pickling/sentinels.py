"""Keeps the identity of an object that has nothing else, such as `UNSET = object()`.

One that a module makes is the receiver's own. Any other is known everywhere by a token.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from gpud._pickling import anatomy, instances
from gpud._pickling.way import Way
from gpud._system import origins

if TYPE_CHECKING:
    from gpud._pickling.pickling import Pickler

#: A module's name, and the names that lead from there to the object.
Place = tuple[str, ...]
_MOST_PLACES = 4


class _Known(NamedTuple):
    #: A weak reference, or else a tuple of the object, as for an `object()`.
    holder: Any
    token: bytes
    places: tuple[Place, ...]

    @property
    def obj(self) -> object:
        return self.holder[0] if type(self.holder) is tuple else self.holder()


_by_token: dict[bytes, _Known] = {}
_by_id: dict[int, _Known] = {}
_sweep_at = 64


def reduce_object(obj: object, pickler: Pickler) -> Any:
    known = _by_id.get(id(obj)) or _note(obj, os.urandom(16), places_of(obj))
    return _sentinel, (known.token, object, known.places)


def reduce_empty(obj: object, pickler: Pickler) -> Any:
    """An instance without attributes is a sentinel if its class or that class's module names it."""
    cls = type(obj)
    if (known := _by_id.get(id(obj))) is None:
        if (named := pickler.scratch.get(key := (__name__, id(cls)))) is None:
            named = pickler.scratch[key] = _instances_beside(cls)
        if id(obj) not in named or hasattr(cls, "__del__") or cls in pickler.dispatch_table:
            return NotImplemented
        places = () if cls.__module__ == "__main__" else (named[id(obj)],)
        known = _note(obj, os.urandom(16), places)
    return _sentinel, (known.token, cls, known.places)


def reduce_named(obj: object) -> Any:
    """For one with attributes that its class treats as a constant, such as a `NewType`."""
    known = _by_id.get(id(obj)) or _note(obj, os.urandom(16), ())
    return _constant, (known.token, type(obj)), anatomy.attributes(obj), None, None, _fill_once


def is_sentinel(obj: object) -> bool:
    """Whether the other process has this very object: it has crossed, or a module makes it."""
    cls = type(obj)
    if cls is object:
        return id(obj) in _by_id or bool(places_of(obj))
    is_bare = cls.__bases__ == (object,) and anatomy.is_written_in_python(cls)
    if not is_bare or hasattr(cls, "__del__") or anatomy.attributes(obj):
        return False
    return id(obj) in _by_id or (cls.__module__ != "__main__" and id(obj) in _instances_beside(cls))


def way(obj: object) -> Way | None:
    """For a snapshot, so that one that a client sends again is still the same."""
    if (known := _by_id.get(id(obj))) is None:
        return None
    fill = instances.set_attributes, anatomy.attributes(obj)
    return Way((_constant, (known.token, type(obj), known.places)), fill)


def _instances_beside(cls: type) -> dict[int, Place]:
    home = cls.__module__
    variables = list(getattr(sys.modules.get(home), "__dict__", {}).items())
    found: dict[int, Place] = {id(v): (home, k) for k, v in variables if type(v) is cls}
    path = home, *cls.__qualname__.split(".")
    return {id(v): (*path, k) for k, v in vars(cls).items() if type(v) is cls} | found


def places_of(obj: object) -> tuple[Place, ...]:
    """Where modules hold this `object()` or context variable."""
    return tuple(_index(len(sys.modules)).get(id(obj), (None, []))[1][:_MOST_PLACES])


@functools.lru_cache(1)
def _index(modules: int) -> dict[int, tuple[object, list[Place]]]:
    found: dict[int, tuple[object, list[Place]]] = {}
    for home, module in list(sys.modules.items()):
        variables = getattr(module, "__dict__", {}) if type(module) is type(sys) else {}
        if variables is origins.main():
            continue
        owners: list[tuple[Place, Any]] = [((home,), variables)]
        if origins.is_users(variables):
            own = [(k, v) for k, v in list(variables.items()) if issubclass(type(v), type)]
            owners += [((home, k), vars(v)) for k, v in own if v.__module__ == home]
        for path, members in owners:
            for name, each in list(members.items()):
                if type(each) is object or type(each) is contextvars.ContextVar:
                    found.setdefault(id(each), (each, []))[1].append((*path, name))
    return found


def find(cls: type, places: tuple[Place, ...]) -> Any:
    """The object at one of these places, or None."""
    for home, *path in sorted(places, key=lambda place: place[0] not in sys.modules):
        with contextlib.suppress(ImportError, AttributeError):
            if type(found := functools.reduce(getattr, path, importlib.import_module(home))) is cls:
                return found
    return None


def _note(obj: object, token: bytes, places: tuple[Place, ...]) -> _Known:
    global _sweep_at
    if len(_by_token) >= _sweep_at:
        _sweep()
        _sweep_at = 2 * len(_by_token) + 64
    holder: Any = (obj,)
    with contextlib.suppress(TypeError):
        holder = weakref.ref(obj, functools.partial(_forget, id(obj), token))
    known = _by_token[token] = _by_id.setdefault(id(obj), _Known(holder, token, places))
    return known


def _forget(key: int, token: bytes, _: object) -> None:
    _by_id.pop(key, None)
    _by_token.pop(token, None)


def _sweep() -> None:
    """Forgets those that nothing else refers to."""
    unused = _Known((object(),), b"", ())
    alone = sys.getrefcount(unused.obj)
    for token, known in list(_by_token.items()):
        if type(known.holder) is tuple and sys.getrefcount(known.obj) <= alone:
            _by_token.pop(token, None)
            _by_id.pop(id(known.obj), None)


def _constant(token: bytes, cls: type, places: tuple[Place, ...] = ()) -> object:
    if (known := _by_token.get(token)) is None or (found := known.obj) is None:
        found = find(cls, places)
        _note(found := object.__new__(cls) if found is None else found, token, places)
    return found


def _sentinel(token: bytes, cls: type, places: tuple[Place, ...]) -> object:
    found = _constant(token, cls, places)
    # One that has been given attributes here was only an object that began empty.
    return object.__new__(cls) if anatomy.attributes(found) else found


def _fill_once(obj: object, attributes: dict[str, Any]) -> None:
    if not anatomy.attributes(obj):
        instances.set_attributes(obj, attributes)
