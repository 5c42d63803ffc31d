"""Gives a worker's objects keys that still mean the same once it has gone back to a snapshot.

An `id` would not do, since another object may have had it then. And a proxy of `learn.model` that
is newer than the snapshot must find its object too, so a snapshot has keys for the learner's parts.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from gpud._pickling import anatomy

#: How many parts get a key ahead, nearest first, and how many values are looked at to find them.
_MOST_PARTS, _MOST_VALUES = 5_000, 200_000
#: Of a longer container, only the start is looked at.
_MOST_ITEMS = 1_000
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)

#: Whether the learner was made with `recover`.
are_wanted = False
#: The objects that have a key, by key, and the key for each id.
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_keys: dict[int, int] = {}


def key_for(value: object) -> int:
    key = _keys.get(id(value))
    if key is None or _objects.get(key) is not value:
        # The top bits keep it apart from every `id`.
        key = int.from_bytes(os.urandom(8), "little") | 0b11 << 62
        adopt({key: value})
    return key


def find(key: int) -> Any:
    return _objects.get(key)


def adopt(objects: dict[int, Any]) -> None:
    for key, value in objects.items():
        # One that takes no weak reference keeps its key only while a client has its proxy.
        with contextlib.suppress(TypeError):
            _objects[key] = value
            _keys[id(value)] = key


def of_parts(roots: Iterable[Any], is_data: Callable[[type], bool]) -> dict[int, Any]:
    """By key, the objects that attributes and items lead to, and that could become proxies."""
    for stale in [at for at, key in _keys.items() if key not in _objects]:
        del _keys[stale]
    pending, seen, found = list(roots), set(), dict[int, Any]()
    for value in itertools.islice(pending, _MOST_VALUES):
        cls = type(value)
        if cls in anatomy.ATOMS or id(value) in seen or issubclass(cls, _CODE) or is_data(cls):
            continue
        seen.add(id(value))
        if issubclass(cls, dict):
            pending += itertools.islice(dict.values(value), _MOST_ITEMS)
        elif issubclass(cls, list | tuple):
            base: Any = list if issubclass(cls, list) else tuple
            pending += itertools.islice(base.__iter__(value), _MOST_ITEMS)
        elif not str(cls.__module__).startswith("gpud._") and cls.__weakrefoffset__:
            found[key_for(value)] = value
            pending += (anatomy.dictionary(value) or {}).values()
        if len(found) == _MOST_PARTS:
            break
    return found
