"""Finds how a module's variables differ from an earlier sight, and repeats that elsewhere."""

from __future__ import annotations

import collections
import contextlib
import enum
import pathlib
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gpud._mirror.watch import Watch, dict_of
from gpud._system import origins

#: Attributes' names, and items' keys as tuples of one.
Path = tuple[Any, ...]

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, pathlib.PosixPath, range})
_RECORDS = ("argparse", "types")
_DEEPEST = 8
#: A variable with more parts than this is too slow to go through before every call.
MOST_PARTS = 1000
ABSENT = object()


class Edit(NamedTuple):
    path: Path
    #: "fill" replaces what a list, a set or a dict holds, and "add" adds to a set.
    how: Literal["set", "fill", "add", "delete"]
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

    __slots__ = ("_held", "_is_weak", "members", "parts", "size")

    def __init__(self, obj: Any, module: str, open_ids: frozenset[int] = frozenset()) -> None:
        self._held, self._is_weak, self.size = obj, False, 1
        #: The attributes and the items, by their step in a path.
        self.parts: dict[Any, Sight] = {}
        #: What a list or a set holds. None for anything else.
        self.members: list[Sight] | None = None
        if type(obj) in _ATOMS:
            return
        with contextlib.suppress(TypeError):
            self._held, self._is_weak = weakref.ref(obj), True
        if id(obj) in open_ids or len(open_ids) > _DEEPEST:
            return
        inner = open_ids | {id(obj)}
        if issubclass(type(obj), list | set) or type(obj) is tuple:
            self.members = [Sight(each, module, inner) for each in list(obj)]
            self.size += sum(each.size for each in self.members)
        for step, each in _parts(obj, module, is_root=not open_ids):
            self.parts[step] = part = Sight(each, module, inner)
            self.size += part.size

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

    def watch(self, watch: Watch, module: str, is_large: bool = False) -> None:
        obj = self.obj
        if issubclass(type(obj), dict | list | set):
            watch.add(obj, is_large)
        if type(obj) not in _ATOMS and _is_open(obj, module) and type(obj) is not dict:
            watch.add(attributes(obj), is_large)
        for _, part in () if is_large else self.indexed():
            part.watch(watch, module)


def _parts(obj: Any, module: str, is_root: bool) -> Iterator[tuple[Any, Any]]:
    if issubclass(type(obj), dict):
        # A key must mean the same in another process.
        items = list(dict.items(obj))
        yield from (((k,), v) for k, v in items if is_atom(k) or isinstance(k, type | enum.Enum))
    if is_root or (type(obj) is not dict and _is_open(obj, module)):
        yield from (each for each in list(attributes(obj).items()) if is_public(each[0]))


def edits(now: Sight, before: Sight | None, path: Path = ()) -> Iterator[Edit]:
    if before is None or not now.is_of(before):
        yield Edit(path, "set", now.obj)
        return
    if now.members is not None and before.members is not None:
        is_as_long = len(now.members) == len(before.members)
        if not is_as_long or not all(map(Sight.is_of, now.members, before.members)):
            yield Edit(path, "fill", [each.obj for each in now.members])
            return
    earlier = dict(before.indexed())
    for step, part in now.indexed():
        yield from edits(part, earlier.pop(step, None), (*path, step))
    yield from (Edit((*path, step), "delete") for step in earlier)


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


def apply(module: types.ModuleType, edit: Edit) -> None:
    """Makes the edit, unless the worker lacks the object that it is to."""
    owner, step, now = look_up(module, edit.path[:-1]), edit.path[-1], look_up(module, edit.path)
    if edit.how == "add":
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
