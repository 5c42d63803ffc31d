"""Reads and writes what an object really holds, without running any code of its class.

`__getstate__`, `__getattr__`, `__setitem__` and the like are written for other purposes. They drop
state, count accesses, or fail on an object that is only half restored.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpud._system.heap import LOWEST_ADDRESS

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
CONTAINERS = frozenset({dict, list, set, tuple, frozenset})
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
SEQUENCES = (list, collections.deque)
#: The built-in bases whose instances can be taken apart and put together from outside.
OPEN_BASES = (object, types.SimpleNamespace, threading.local, set, *MAPPINGS, *SEQUENCES)
#: The same, but their contents are fixed when they are made.
FIXED_BASES = (tuple, frozenset, str, bytes, int, float)
#: An instance of these cannot be given another `__dict__`.
KEEP_THEIR_DICT = (types.SimpleNamespace, threading.local)

_NO_INSTANCES, _IMMUTABLE, _HEAP_TYPE = 1 << 7, 1 << 8, 1 << 9
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_ADDRESS_SPACE = 1 << 48


class Layout(NamedTuple):
    #: The nearest base that is not written in Python.
    base: Any
    slots: dict[str, Any]
    #: The descriptor of `__dict__`, if instances have one.
    dictionary: Any


#: By id, since a metaclass can make classes unhashable. Each class is kept with its layout.
layouts: dict[int, tuple[type, Layout]] = {}


def layout(cls: type) -> Layout:
    if (known := layouts.get(id(cls))) is not None:
        return known[1]
    base: Any = cls
    while is_written_in_python(base):
        base = base.__base__
    slots = {
        name: member
        for each in reversed(cls.__mro__)
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if type(member) is types.MemberDescriptorType and member.__objclass__ is each
    }
    if base is collections.defaultdict:
        slots["default_factory"] = vars(base)["default_factory"]
    dictionaries = (vars(each).get("__dict__") for each in cls.__mro__)
    found = Layout(base, slots, next((d for d in dictionaries if type(d) in _DESCRIPTORS), None))
    layouts[id(cls)] = cls, found
    return found


def is_written_in_python(cls: type) -> bool:
    is_mutable = cls.__flags__ & (_NO_INSTANCES | _IMMUTABLE | _HEAP_TYPE) == _HEAP_TYPE
    own_new = vars(cls).get("__new__")
    return is_mutable and getattr(own_new, "__self__", None) is not cls


def is_transparent(cls: type) -> bool:
    """Whether this module sees all of an instance's state."""
    base, _, dictionary = layout(cls)
    is_hidden = cls.__dictoffset__ and dictionary is None
    return (base in OPEN_BASES or base in FIXED_BASES) and not is_hidden


def hashes_by_value(cls: Any) -> bool:
    return cls.__hash__ not in (None, object.__hash__)


def dictionary(obj: Any) -> dict[str, Any] | None:
    base, _, descriptor = layout(type(obj))
    if base is threading.local:
        return base.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    return None if descriptor is None else descriptor.__get__(obj)


def set_dictionary(obj: Any, value: dict[str, Any]) -> None:
    """Gives the object this very dict, where its type allows that, since others may share it."""
    base, _, descriptor = layout(type(obj))
    if base in KEEP_THEIR_DICT:
        for name, each in list(value.items()):
            set_attribute(obj, name, each)
    else:
        descriptor.__set__(obj, value)


def slots(obj: Any) -> dict[str, Any]:
    found = {}
    for name, descriptor in layout(type(obj)).slots.items():
        with contextlib.suppress(AttributeError):
            found[name] = descriptor.__get__(obj)
    return found


def attributes(obj: Any) -> dict[str, Any]:
    own = dictionary(obj)
    return ({} if own is None else dict(dict.items(own))) | slots(obj)


def set_attribute(obj: Any, name: str, value: object) -> None:
    if (descriptor := layout(type(obj)).slots.get(name)) is not None:
        descriptor.__set__(obj, value)
    else:
        own: Any = dictionary(obj)
        dict.__setitem__(own, name, value)


def members(obj: Any) -> list[Any]:
    """What a container holds. For a mapping, that is each key followed by its value."""
    base = layout(type(obj)).base
    if base in MAPPINGS:
        return list(itertools.chain.from_iterable(base.items(obj)))
    return list(base.__iter__(obj)) if base in CONTAINERS or base in SEQUENCES else []


def referents(*objects: Any) -> list[Any]:
    """As `gc.get_referents`, which from Python 3.13 shows nothing in an instance's `__dict__`."""
    found = gc.get_referents(*objects)
    if sys.version_info >= (3, 13):
        for each in objects:
            if type(each) is dict and each and not gc.get_referents(each):
                found += each.values()
    return found


def set_members(obj: Any, new: list[Any]) -> None:
    base = layout(type(obj)).base
    base.clear(obj)
    if base in MAPPINGS:
        for key, value in zip(new[::2], new[1::2], strict=True):
            base.__setitem__(obj, key, value)
    else:
        (base.update if base is set else base.extend)(obj, new)


def is_address(value: object) -> bool:
    """Whether this could be an `id` or a pointer, which means nothing in another process."""
    return type(value) is int and LOWEST_ADDRESS <= value < _ADDRESS_SPACE and value % 8 == 0


def addresses(values: Iterable[Any]) -> list[int]:
    large = [v for v in values if type(v) is int and v >= LOWEST_ADDRESS]
    return list(filter(is_address, large))
