"""Finds how a module's variables differ from an earlier sight, and repeats that elsewhere."""

from __future__ import annotations

import collections
import enum
import marshal
import pathlib
import sys
import types
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gpud._mirror.watch import Watch, dict_of
from gpud._system import origins, sources

#: Attributes' names, and items' keys as tuples of one.
Path = tuple[Any, ...]

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, pathlib.PosixPath, range})
_RECORDS = ("argparse", "types")
_DEEPEST = 8
#: Larger containers are too slow to go through before every call: one, and all of a variable's.
MOST_PARTS, _MOST_IN_ALL = 1000, 10_000
ABSENT = object()
#: In a worker, by module and path: the definitions whose places an edit has given to others.
_displaced: dict[tuple[str, Path], object] = {}


class Edit(NamedTuple):
    path: Path
    #: "fill" replaces what a list, a set or a dict holds, and "add" adds to a set. "configure"
    #: goes through the owner's own `__setattr__`. "reset" puts back the module's own definition.
    how: Literal["set", "fill", "add", "configure", "reset", "delete"]
    value: Any = None


def is_atom(value: Any) -> bool:
    cls = type(value)
    return cls in _ATOMS or (cls in (tuple, frozenset) and all(map(is_atom, value)))


def is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether it is made of numbers, text and paths, in built-in containers."""
    if type(value) not in (dict, list, set, tuple) or not depth:
        return is_atom(value)
    parts = (*value, *value.values()) if type(value) is dict else value
    return all(is_plain(each, depth - 1) for each in parts)


def is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and is_plain(one) and repr(one) == repr(other))


def attributes(obj: Any) -> dict[str, Any]:
    """An object's own dict, read without running its code."""
    try:
        get: Any = type.__getattribute__ if issubclass(type(obj), type) else object.__getattribute__
        found = dict_of(get(obj, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    return found if issubclass(type(found), dict) else {}


def is_public(name: object) -> bool:
    """Whether it is a program's name, and not one of Python's own notes."""
    return type(name) is str and not name.startswith(("__", "_abc_", "@"))


def _is_open(obj: Any, module: str) -> bool:
    """Whether an object's attributes are followed. A library's change as it works."""
    cls = type(obj)
    if issubclass(cls, enum.Enum | enum.EnumMeta) or hasattr(cls, "_gpud_reduce_"):
        return False
    if issubclass(cls, type):
        return bool(obj.__module__ == module)
    home = str(cls.__module__)
    is_record = home in _RECORDS or issubclass(cls, dict)
    return is_record or origins.is_users(attributes(sys.modules.get(home)))


class Sight:
    """An object and its parts, as they were. It keeps alive no object that it need not."""

    __slots__ = ("_held", "_is_weak", "large", "members", "parts")

    def __init__(self, obj: Any) -> None:
        self._held, self._is_weak = obj, False
        #: The attributes and the items, by their step in a path.
        self.parts: dict[Any, Sight] = {}
        #: What a list, a tuple or a set holds.
        self.members: list[Sight] | None = None
        #: In place of those, for a large container: a watch of its top level, and a checksum.
        self.large: tuple[Watch, int | None] | None = None
        if type(obj).__weakrefoffset__:
            self._held, self._is_weak = weakref.ref(obj), True

    @property
    def obj(self) -> Any:
        if not self._is_weak:
            return self._held
        return ABSENT if (obj := self._held()) is None else obj

    def is_of(self, other: Sight) -> bool:
        own, theirs = self.obj, other.obj
        return own is theirs or (is_atom(own) and is_same(own, theirs))

    def indexed(self) -> Iterator[tuple[Any, Sight]]:
        yield from self.parts.items()
        if self.members and not issubclass(type(self.obj), set):
            yield from (((at,), each) for at, each in enumerate(self.members))


class Look:
    """Goes through one variable of a module, and watches the containers in it."""

    def __init__(self, value: Any, module: str) -> None:
        self._module, self._room = module, _MOST_IN_ALL
        self.watch = Watch()
        #: Whether it has a container that is too large to go through before every call.
        self.is_large = False
        self.sight = self._see(value, ())

    def _see(self, obj: Any, outer: tuple[int, ...]) -> Sight:
        sight, cls = Sight(obj), type(obj)
        if cls in _ATOMS or id(obj) in outer or len(outer) > _DEEPEST:
            return sight
        outer = (*outer, id(obj))
        if issubclass(cls, dict | list | set) or cls is tuple:
            self._see_contents(sight, obj, outer)
        if cls is not dict and self._room > 0 and _is_open(obj, self._module):
            self.watch.add(members := attributes(obj))
            self._room -= len(members)
            for name, each in list(members.items()):
                if is_public(name):
                    sight.parts[name] = self._see(each, outer)
        return sight

    def _see_contents(self, sight: Sight, obj: Any, outer: tuple[int, ...]) -> None:
        base: Any = next(each for each in (dict, list, set, tuple) if issubclass(type(obj), each))
        is_large = base.__len__(obj) > min(MOST_PARTS, self._room)
        if base is not tuple:
            self.watch.add(obj, is_large)
        if is_large and base is not tuple:
            self.is_large, sight.large = True, (Watch(), _checksum(obj))
            sight.large[0].add(obj)
        elif not is_large:
            self._room -= base.__len__(obj)
            if base is not dict:
                sight.members = [self._see(each, outer) for each in list(base.__iter__(obj))]
            for key, each in list(dict.items(obj)) if base is dict else ():
                # A key must mean the same in another process.
                if is_atom(key) or issubclass(type(key), type | enum.Enum):
                    sight.parts[key,] = self._see(each, outer)


def _checksum(container: Any) -> int | None:
    """Shows changes further down. None unless all of it is of built-in types."""
    try:
        return zlib.crc32(marshal.dumps(container, 2))
    except ValueError:
        return None


def edits(now: Sight, before: Sight | None, path: Path = ()) -> Iterator[Edit]:
    if now is before:
        return
    if before is None or not now.is_of(before):
        yield Edit(path, "set", now.obj)
    elif now.large or before.large:
        is_alike = now.large and before.large and now.large[1] == before.large[1]
        if not is_alike or (before.large and before.large[0].has_changed()):
            is_dict = issubclass(type(now.obj), dict)
            yield Edit(path, "fill", dict(dict.items(now.obj)) if is_dict else list(now.obj))
    elif not _has_same_members(now.members or [], before.members or []):
        yield Edit(path, "fill", [each.obj for each in now.members or ()])
    else:
        earlier = dict(before.indexed())
        for step, part in now.indexed():
            yield from edits(part, earlier.pop(step, None), (*path, step))
        yield from (Edit((*path, step), "delete") for step in earlier)


def _has_same_members(now: list[Sight], before: list[Sight]) -> bool:
    return len(now) == len(before) and all(map(Sight.is_of, now, before))


def look_up(obj: Any, path: Path) -> Any:
    for step in path:
        if type(step) is not tuple:
            obj = attributes(obj).get(step, ABSENT)
        elif issubclass(type(obj), dict):
            obj = dict.get(obj, step[0], ABSENT)
        else:
            is_there = issubclass(type(obj), list | tuple) and step[0] in range(len(obj))
            obj = obj[step[0]] if is_there else ABSENT
    return obj


def is_at_home(module: str, path: Path, value: Any) -> bool:
    """Whether it is a definition that is pickled as this very path."""
    is_code = issubclass(type(value), type | types.FunctionType) or sources.wrapped_by(value)
    is_named = is_code and tuple(str(getattr(value, "__qualname__", "")).split(".")) == path
    return bool(is_named and getattr(value, "__module__", None) == module)


def apply(module: types.ModuleType, edit: Edit) -> None:
    """Makes the edit, unless the worker lacks the object that it is to."""
    owner, step, now = look_up(module, edit.path[:-1]), edit.path[-1], look_up(module, edit.path)
    if is_at_home(module.__name__, edit.path, now):
        _displaced[module.__name__, edit.path] = now
    if edit.how == "reset":
        if (own := _displaced.pop((module.__name__, edit.path), now)) is not now:
            apply(module, Edit(edit.path, "set", own))
    elif edit.how == "configure":
        if not is_same(getattr(owner, step), edit.value):
            setattr(owner, step, edit.value)
    elif edit.how == "add":
        if issubclass(type(now), set):
            now.add(edit.value)
    elif edit.how == "fill":
        if issubclass(type(now), dict | list | set):
            now.clear()
            (now.extend if issubclass(type(now), list) else now.update)(edit.value)
    elif owner is ABSENT or (now is ABSENT if edit.how == "delete" else is_same(now, edit.value)):
        return
    elif type(step) is not tuple and issubclass(type(owner), type):
        is_set = edit.how == "set"
        type.__setattr__(owner, step, edit.value) if is_set else type.__delattr__(owner, step)
    elif type(step) is not tuple:
        _put(attributes(owner), step, edit)
    elif issubclass(type(owner), dict) or (issubclass(type(owner), list) and now is not ABSENT):
        _put(owner, step[0], edit)


def _put(container: Any, key: Any, edit: Edit) -> None:
    bases = collections.OrderedDict, dict, list
    base: Any = next(each for each in bases if issubclass(type(container), each))
    if edit.how == "set":
        base.__setitem__(container, key, edit.value)
    else:
        base.__delitem__(container, key)


def name_of(module: str, path: Path) -> str:
    return module + "".join(f"[{s[0]!r}]" if type(s) is tuple else f".{s}" for s in path)
