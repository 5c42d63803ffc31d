"""Notices that a value has been changed in place, without keeping a copy of it."""

from __future__ import annotations

import itertools
import types
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._wire import definitions

#: A larger value is only partly looked at, since this runs before or after calls.
_MOST_PARTS = 2000
_SCALARS = frozenset({type(None), bool, int, str, bytes})
#: These are followed in other ways, or cannot change.
_FIXED = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, range)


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
    """Without `modes`, switching a model between training and evaluation is no change."""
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
            before = len(pending)
            pending.extend(itertools.islice(members, _MOST_PARTS))
            parts.append(len(each) if cls in (list, dict, set) else len(pending) - before)
        else:
            parts.append(id(each))
            is_exact = False
    return Fingerprint(parts, is_exact)


def _members(value: Any) -> Any:
    cls = type(value)
    if issubclass(cls, dict):
        return itertools.chain.from_iterable(dict.items(value))
    if cls in (list, set, frozenset) or issubclass(cls, tuple):
        return value
    # A library's objects change as they work, which is no concern of the user's.
    if (
        cls.__module__ in ("__main__", "argparse")
        or cls is types.SimpleNamespace
        or "<locals>" in cls.__qualname__
        or id(cls) in definitions.arrived
    ):
        return getattr(value, "__dict__", {}).values()
    return None
