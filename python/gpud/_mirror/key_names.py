"""Gives each key of a cache a name, which is equal in every process where the key is.

A name is made of built-in values, so it travels with no import. A key that is made of those is its
own name. An object that is equal only to itself is named by a tag, which the client gives out.
One that a worker has made has none until it leaves that worker.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import sys
import types
import weakref
from collections.abc import Callable, Hashable, KeysView
from typing import Any

from gpud._adapters import Recipe
from gpud._adapters.protocols import loading
from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._links.members import Table
from gpud._mirror import cached, checksums, holders, variables
from gpud._mirror.variables import ABSENT, Path
from gpud._pickling import anatomy, caches, classes
from gpud._system import sources
from gpud._system.errors import Error

#: It begins the name of what is not a built-in value.
_OTHER = ...
_DEFINITIONS = type, types.FunctionType, types.ModuleType
_VALUES = int, float, str, bytes
#: In a worker: the client that is calling, or that called last.
find_caller: Callable[[], Any] = lambda: None  # noqa: E731
#: In a worker: by module, the sight of its variables that the client has too.
agreed_sights: Callable[[], dict[str, Any]] = dict
#: By id, each object's tag, and what keeps the id its own.
_tags: dict[int, tuple[bytes, object]] = {}
#: The same for the objects that have been keys in this worker, and have no tag.
_untagged: dict[int, object] = {}


class Nameless(Exception):
    """The key has an object that no other process has. The argument is its id."""


class Unasked(Nameless):
    """The client has that object too, and has gone."""


def of(key: Any) -> Any:
    cls: Any = type(key)
    if cls in anatomy.ATOMS or key is caches.separator():
        return key
    if id(key) in _tags:
        return _OTHER, _tags[id(key)][0]
    if cls.__eq__ is tuple.__eq__:
        return tuple(map(of, tuple.__iter__(key)))
    if cls.__eq__ is frozenset.__eq__:
        return frozenset(map(of, key))
    for base in _VALUES:
        if issubclass(cls, base) and cls.__eq__ is base.__eq__:
            return base.__getnewargs__(key)[0]
    if cls is type and key in anatomy.ATOMS:
        return key
    return _OTHER, *_of_other(key)


def _of_other(obj: Any) -> tuple[Any, ...]:
    cls, kind = type(obj), kinds.of(type(obj))
    if issubclass(cls, _DEFINITIONS) and classes.is_importable(obj):
        return getattr(obj, "__module__", None), getattr(obj, "__qualname__", obj.__name__)
    if issubclass(cls, enum.Enum):
        return of(cls), obj.name, checksums.of(obj.value)
    if cls is types.MethodType:
        return of(obj.__func__), of(obj.__self__)
    if cls.__name__ == "device":
        return (str(obj),)
    is_value = anatomy.hashes_by_value(cls) and not kind.array and not kinds.is_model(obj)
    if kind.way is Way.CONSTANT and (is_value or str(cls.__module__) == "torch"):
        return of(cls), checksums.of(obj)
    if kind.way is Way.OPEN and is_value:
        parts = anatomy.attributes(obj)
        if dataclasses.is_dataclass(cls):
            parts = {e.name: parts.get(e.name) for e in dataclasses.fields(cls) if e.compare}
        held = *(parts[name] for name in sorted(parts)), *anatomy.members(obj)
        return of(cls), *(of(e) if isinstance(e, Hashable) else checksums.of(e) for e in held)
    return (_tag(obj),)


def tag_for(result: object) -> bytes:
    """For a new result, which may be an object that has one."""
    return _tags[id(result)][0] if id(result) in _tags else os.urandom(8)


def _tag(obj: object) -> bytes:
    if (known := _tags.get(id(obj))) is None:
        tag = _clients_tag(obj) if cached.is_in_worker() else None
        ledgers = (each.ledger for each in cached.all_caches() if each.ledger is not None)
        tag = tag or next(filter(None, (each.tag_of(obj) for each in ledgers)), None)
        if tag is None and cached.is_in_worker():
            _untagged[id(obj)] = _holder(obj, _untagged)
            raise Nameless(id(obj))
        return _give(obj, tag or os.urandom(8))
    return known[0]


def _give(obj: object, tag: bytes) -> bytes:
    _untagged.pop(id(obj), None)
    return _tags.setdefault(id(obj), (tag, _holder(obj, _tags)))[0]


def _holder(obj: object, table: dict[int, Any]) -> object:
    """What keeps an id in the table from passing to another object."""
    at = id(obj)
    return weakref.ref(obj, lambda _: table.pop(at, None)) if type(obj).__weakrefoffset__ else obj


def with_tags(value: object) -> object:
    """What to pickle for a value that leaves a worker, so that its copy is the same key."""
    tags = _tags_within([value])
    return Recipe(_tagged, (value, tags)) if tags else value


def _tags_within(values: list[Any]) -> list[tuple[object, bytes]]:
    parts = holders.parts_of(values) if _untagged else {}
    leaving = [parts[at] for at in parts.keys() & _untagged.keys()]
    return [(each, _give(each, os.urandom(8))) for each in leaving]


def _tagged(value: object, tags: list[tuple[object, bytes]]) -> object:
    for each in tags:
        _give(*each)
    return value


class _TagsOfTheSent:
    """Follows a call's changes in their pickle, and tags those objects that have really gone."""

    def __init__(self, tags: list[tuple[object, bytes]]) -> None:
        self._tags = tags

    def _gpud_reduce_(self, pickler: Any) -> Any:
        sent = pickler.memo.copy()
        return _tagged, (None, [each for each in self._tags if id(each[0]) in sent])


def members_with_tags(changed: list[Any]) -> list[tuple[Table, str, object]]:
    """The same for what a call has put in the client's objects, as a member of no table."""
    tags = _tags_within(changed)
    return [(Table(), "tags", _TagsOfTheSent(tags))] if tags else []


def shared_among(ids: KeysView[int]) -> set[int]:
    """Of objects that had no name, those that the client has by now."""
    linked = caller.side.links.by_id if (caller := find_caller()) else {}
    return (ids & _tags.keys()) | (ids & linked.keys())


def _clients_tag(obj: object) -> bytes | None:
    if (caller := find_caller()) is None:
        return None
    if (link := caller.side.links.by_id.get(id(obj))) is not None:
        theirs = Recipe(_linked, (link.number,))
    elif (place := _places.of(obj)) is not None:
        theirs = Recipe(_variable, place)
    else:
        return None
    # Local code would draw no numbers here, so the client need not hear of the generators.
    stream, caller.stream = caller.stream, None
    try:
        tag: bytes | None = caller.call("ask", _tag_for_a_worker, theirs)
    except Error:
        raise Unasked from None
    finally:
        caller.stream = stream
    return tag


def _linked(number: int) -> object:
    """In the client, while it loads a worker's question."""
    learner: Any = loading.receiver
    link = learner.context.side.links.by_number.get(number)
    return None if link is None else link.obj


def _variable(module: str, path: Path) -> object:
    return variables.look_up(sys.modules.get(module), path)


def _tag_for_a_worker(obj: object) -> bytes | None:
    return None if obj is None or obj is ABSENT else _tag(obj)


class _Places:
    """Where a worker's objects are in the modules that the client has too."""

    def __init__(self) -> None:
        self._sights: dict[str, Any] = {}
        #: By module and variable: its sight, and by id the path and the sight of each part.
        self._parts: dict[tuple[str, str], tuple[Any, dict[int, tuple[Path, Any]]]] = {}

    def of(self, obj: Any) -> tuple[str, Path] | None:
        if issubclass(type(obj), _DEFINITIONS):
            path = tuple(str(getattr(obj, "__qualname__", "")).split("."))
            if _variable("__main__", path) is obj:
                return "__main__", path
        if (sights := agreed_sights()) != self._sights:
            self._index(sights)
        for (module, _), (_, parts) in self._parts.items():
            if id(obj) in parts and parts[id(obj)][1].obj is obj:
                return module, parts[id(obj)][0]
        for module in sources.imported.keys() - sights.keys():
            for name, each in list(variables.attributes(sys.modules.get(module)).items()):
                if each is obj:
                    return module, (name,)
        return None

    def _index(self, sights: dict[str, Any]) -> None:
        before, self._parts, self._sights = self._parts, {}, sights
        for module, whole in sights.items():
            for name, sight in whole.parts.items():
                known = before.get((module, name))
                if known is None or known[0] is not sight:
                    parts = [((name,), sight), *sight.walk((name,))]
                    kept = (each for each in parts if type(each[1].obj) not in anatomy.ATOMS)
                    known = sight, {id(part.obj): (path, part) for path, part in kept}
                if known[1]:
                    self._parts[module, name] = known


_places = _Places()


def or_none(key: Any) -> Any:
    """None if it has no name. A key is never None itself."""
    with contextlib.suppress(Nameless, RecursionError):
        return of(key)
    return None
