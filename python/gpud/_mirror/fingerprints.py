"""Notices that a value has been changed in place, without keeping a copy of it."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

from gpud import _adapters
from gpud._pickling import definitions
from gpud._pickling.pickling import Pickler

#: A larger value is only partly looked at, since this runs before or after calls.
_MOST_PARTS = 2000
_SCALARS = frozenset({type(None), bool, int, str, bytes})
#: Values of these types cannot change, or their changes are tracked elsewhere.
_FIXED = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, range)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


class Fingerprint(NamedTuple):
    parts: list[object]
    #: Whether every change would show.
    is_exact: bool


def is_fixed(value: object) -> bool:
    cls = type(value)
    return (
        cls in _SCALARS or cls is float or issubclass(cls, _FIXED) or hasattr(cls, "_gpud_reduce_")
    )


def fingerprint(value: object, modes: bool = True) -> Fingerprint:
    """Sums up a value's contents. Without `modes`, a switch between train and eval is ignored."""
    parts: list[object] = []
    pending, seen, is_exact = [value], set(), True
    while pending:
        if len(parts) > _MOST_PARTS:
            return Fingerprint(parts, False)
        each: Any = pending.pop()
        cls = type(each)
        if cls in _SCALARS:
            parts.append(each)
        elif cls is float:
            parts.append(each.hex())  # NaN must equal itself
        elif id(each) in seen or is_fixed(each):
            parts.append(id(each))
        elif (adapter := _adapters.for_type(cls)) and (own := adapter.fingerprint(each, modes)):
            parts.append(own[0])
            is_exact &= own[1]
        elif (members := _members(each)) is not None:
            seen.add(id(each))
            # Any other class may hold more than shows from outside.
            is_exact &= cls in _CONTAINERS
            before = len(pending)
            pending.extend(itertools.islice(members, _MOST_PARTS))
            parts.append(len(each) if cls in (list, dict, set) else len(pending) - before)
        else:
            parts.append(id(each))
            is_exact = False
    return Fingerprint(parts, is_exact)


def _members(value: Any) -> Iterable[Any] | None:
    """The items and attributes to compare. None for an object that is not looked into."""
    cls = type(value)
    if cls in (list, tuple, set, frozenset):
        return cast(Iterable[Any], value)
    base: Any = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
    # Only the user's objects have their attributes compared. A library's change as they work.
    is_users = (
        cls.__module__ in ("__main__", "argparse")
        or cls is types.SimpleNamespace
        or "<locals>" in cls.__qualname__
        or id(cls) in definitions.arrived
    )
    if base is None and not is_users:
        return None
    # Through the base class, so that none of the user's code runs.
    items = () if base is None else base.__iter__(value)
    if base is dict:
        items = itertools.chain.from_iterable(dict.items(value))
    return itertools.chain(items, _attributes(value) if is_users else ())


def _attributes(value: object) -> Iterator[Any]:
    for base in type(value).__mro__:
        for member in vars(base).values() if "__slots__" in vars(base) else ():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield member.__get__(value)
    with contextlib.suppress(AttributeError):
        yield from object.__getattribute__(value, "__dict__").values()


class _Digester(Pickler):
    keep_devices = True

    def reducer_override(self, obj: Any) -> Any:
        is_definition = isinstance(obj, types.FunctionType | type)
        if is_definition and self.reduce_definition(obj) is NotImplemented:
            return NotImplemented
        # Changes to definitions, proxies and handles are tracked elsewhere.
        if is_definition or hasattr(type(obj), "_gpud_reduce_"):
            return int, (id(obj),)
        if (adapter := _adapters.for_type(type(obj))) and (sample := adapter.sample(obj)):
            return _adapters.same, (sample,)
        return super().reducer_override(obj)


def digest(value: object) -> int | None:
    """A checksum of what would be sent of a value, for when its fingerprint is inexact."""
    try:
        parts = _Digester().pickle(value)
    except Exception:
        return None
    return functools.reduce(
        lambda crc, part: zlib.crc32(part, crc), parts.stream + parts.buffers, 0
    )
