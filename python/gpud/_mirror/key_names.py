"""Gives each key of a cache a name, which is equal in every process where the key is.

A name is made of built-in values, so it travels with no import. A key that is made of those is its
own name. An object that is equal only to itself is named by a tag, which the client gives out.
One that a worker has made has none until it leaves that worker, or its proxy is used in a key.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, KeysView
from typing import Any

from gpud._adapters import Recipe
from gpud._adapters.protocols import loading
from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._links.members import Table
from gpud._mirror import cached, checksums, holders, key_places, variables
from gpud._mirror.key_places import DEFINITIONS
from gpud._mirror.variables import ABSENT, Path
from gpud._pickling import anatomy, caches, classes
from gpud._remote.proxy import Proxy
from gpud._system.errors import Error

#: It begins the name of what is not a built-in value.
_OTHER = ...
_VALUES = int, float, str, bytes
#: In a worker: the client that is calling, or that called last.
find_caller: Callable[[], Any] = lambda: None  # noqa: E731
#: By id, each object's tag, and what keeps the id its own.
_tags: dict[int, tuple[bytes, object]] = {}
#: The same for the objects that have been keys in this worker, and have no tag.
_untagged: dict[int, object] = {}
#: Those of both that allow no weak reference, by id, and how many there were at the last sweep.
_held: dict[int, object] = {}
_held_before = 0


class Nameless(Exception):
    """The key has an object that no other process has. The argument is its id."""


class Unasked(Nameless):
    """The client has that object too, and has gone."""


def of(key: Any) -> Any:
    cls: Any = type(key)
    if cls in anatomy.ATOMS or key is caches.separator():
        return key
    if cls is tuple:
        return tuple([each if type(each) in anatomy.ATOMS else of(each) for each in key])
    if id(key) in proxies.names:
        return proxies.names[id(key)][0]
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
    if issubclass(cls, DEFINITIONS) and classes.is_importable(obj):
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
        else:
            parts = _compared(obj, parts)
        held = tuple(sorted(parts)), *(parts[e] for e in sorted(parts)), *anatomy.members(obj)
        return of(cls), *(of(e) if isinstance(e, Hashable) else checksums.of(e) for e in held)
    return (_tag(obj),)


def _compared(obj: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Leaves out those without which a copy is still the same key."""
    cls = type(obj)
    if hasattr(cls, "__del__"):
        return attributes
    for name in sorted(attributes):
        rest = {k: v for k, v in attributes.items() if k != name}
        with contextlib.suppress(Exception):
            copy = object.__new__(cls)
            for each in rest.items():
                object.__setattr__(copy, *each)
            if copy in {obj} and obj in {copy}:
                attributes = rest
    return attributes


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
        proxies.are_keys |= issubclass(type(obj), Proxy) and not cached.is_in_worker()
        return _give(obj, tag or os.urandom(8))
    return known[0]


def _give(obj: object, tag: bytes) -> bytes:
    _untagged.pop(id(obj), None)
    return _tags.setdefault(id(obj), (tag, _holder(obj, _tags)))[0]


def _holder(obj: object, table: dict[int, Any]) -> object:
    """What keeps an id in the table from passing to another object."""
    at = id(obj)
    if type(obj).__weakrefoffset__:
        return weakref.ref(obj, lambda _: table.pop(at, None))
    if len(_held) > 1.1 * _held_before:
        _sweep()
    _held[at] = obj
    return None


def _sweep() -> None:
    """Lets go of the objects that nothing else has."""
    global _held_before
    with cached.lock:
        for at in [at for at in list(_held) if sys.getrefcount(_held[at]) <= 2]:
            for table in _tags, _untagged, _held:
                table.pop(at, None)
        _held_before = len(_held)


def with_tags(value: object) -> object:
    """What to pickle for a value that leaves a worker, so that its copy is the same key."""
    parts = holders.parts_of([value]) if _tags or _untagged else {}
    _tags_among(parts)
    tags = [(parts[at], _tags[at][0]) for at in parts.keys() & _tags.keys()]
    return Recipe(_first, (value, _TagsOfTheSent(tags))) if tags else value


def _tags_among(parts: dict[int, Any]) -> list[tuple[object, bytes]]:
    """Gives one to each that has been a key without."""
    leaving = [parts[at] for at in parts.keys() & _untagged.keys()]
    return [(each, _give(each, os.urandom(8))) for each in leaving]


def _first(value: object, _: object) -> object:
    return value


def _take_tags(tags: list[tuple[object, bytes]]) -> None:
    for each in tags:
        _give(*each)


class _TagsOfTheSent:
    """Follows a value in its pickle, and tags those objects that have really gone."""

    def __init__(self, tags: list[tuple[object, bytes]]) -> None:
        self._tags = tags

    def _gpud_reduce_(self, pickler: Any) -> Any:
        sent = pickler.memo.copy()
        return _take_tags, ([each for each in self._tags if id(each[0]) in sent],)


def members_with_tags(changed: list[Any]) -> list[tuple[Table, str, object]]:
    """The same for what a call has put in the client's objects, as a member of no table."""
    tags = _tags_among(holders.parts_of(changed)) if _untagged else []
    return [(Table(), "tags", _TagsOfTheSent(tags))] if tags else []


def shared_among(ids: KeysView[int]) -> set[int]:
    """Of objects that had no name, those that the client has by now."""
    linked = caller.side.links.by_id if (caller := find_caller()) else {}
    return (ids & _tags.keys()) | (ids & linked.keys())


def _clients_tag(obj: Any) -> bytes | None:
    if (caller := find_caller()) is None:
        return None
    asked = [obj]
    theirs: object
    if (link := caller.side.links.by_id.get(id(obj))) is not None:
        theirs = Recipe(_linked, (link.number,))
    elif issubclass(type(obj), Proxy) and obj._gpud_state.peer is caller:
        theirs = [obj]
    elif (place := key_places.find(obj)) is not None:
        module, found = place
        theirs = Recipe(_variables, (module, [path for path, _ in found]))
        asked = [each for _, each in found]
    elif proxies.are_keys and caller.operations.objects.holds(obj) and id(obj) not in proxies.asked:
        proxies.asked.add(id(obj))
        theirs = Recipe(_proxy_that_is_a_key, (caller.operations.objects.reference(obj)[1][0],))
    else:
        return None
    # Local code would draw no numbers here, so the client need not hear of the generators.
    stream, caller.stream = caller.stream, None
    try:
        tags = caller.call("ask", _tags_for_a_worker, theirs)
    except Error:
        raise Unasked from None
    finally:
        caller.stream = stream
    for each, tag in zip(asked, tags, strict=True):
        if tag is not None:
            _give(each, tag)
    return _tags[id(obj)][0] if id(obj) in _tags else None


def _linked(number: int) -> list[object]:
    """In the client, while it loads a worker's question. So are the next two."""
    learner: Any = loading.receiver
    link = learner.context.side.links.by_number.get(number)
    return [None if link is None else link.obj]


def _variables(module: str, paths: list[Path]) -> list[object]:
    return [variables.look_up(sys.modules.get(module), path) for path in paths]


def _proxy_that_is_a_key(key: int) -> list[object]:
    learner: Any = loading.receiver
    found = (each for each in learner.proxies() if each._gpud_state.key == key)
    return [next((each for each in found if id(each) in _tags), None)]


def _tags_for_a_worker(objects: list[object]) -> list[bytes | None]:
    return [None if each is None or each is ABSENT else _tag(each) for each in objects]


class _Proxies:
    """A learner's object has a tag only if the client has used its proxy in a key."""

    def __init__(self) -> None:
        self.are_keys = False
        #: In a worker, the ids of the objects about which it has asked since it last heard so.
        self.asked: set[int] = set()
        #: In the client, by id: the name of each proxy whose object is compared by its value.
        self.names: dict[int, tuple[Any, object]] = {}

    def note_keys(self) -> None:
        self.are_keys, self.asked = True, set()

    def introduce(self, arguments: Iterable[Any]) -> bool:
        """In the client, gives each its object's name. The learner's reply tells of its results.

        Returns whether there are any.
        """
        found = [each for each in _unpacked(arguments) if issubclass(type(each), Proxy)]
        for each in found:
            # A learner that has ended has no results.
            with contextlib.suppress(Error):
                if id(each) not in _tags and id(each) not in self.names:
                    self._ask_about(each)
        return bool(found)

    def _ask_about(self, proxy: Proxy) -> None:
        state, self.are_keys = proxy._gpud_state, True
        tag, name = pickle.loads(state.peer.call("apply", state.key, _name_for_a_client, (), {}))
        if tag:
            _give(proxy, tag)
        else:
            self.names[id(proxy)] = name, _holder(proxy, self.names)


proxies = _Proxies()


def _unpacked(arguments: Iterable[Any]) -> list[Any]:
    found = list(arguments)
    for each in found:
        found += each if type(each) in (tuple, frozenset) else ()
    return found


def _name_for_a_client(obj: object) -> bytes:
    """Its tag if it is named by one, and its name."""
    proxies.note_keys()
    if (name := or_none(obj)) is None:
        _give(obj, os.urandom(8))
    return pickle.dumps((_tags[id(obj)][0] if id(obj) in _tags else None, name))


def or_none(key: Any) -> Any:
    """None if it has no name. A key is never None itself."""
    with contextlib.suppress(Nameless, RecursionError):
        return of(key)
    return None
