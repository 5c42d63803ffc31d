"""Describes an object's parts, so that they can be compared with those of another."""

from __future__ import annotations

from typing import Any

from gpud._mirror import variables
from gpud._mirror.sights import Sight
from gpud._mirror.variables import Path
from gpud._mirror.watch import base_of


def of(sight: Sight, path: Path) -> dict[Path, object]:
    """What each part of an object is, other than for the contents of arrays."""
    return {at: label(part) for at, part in ((path, sight), *sight.walk(path))}


def label(sight: Sight) -> object:
    if variables.is_atom(obj := sight.obj):
        return repr(obj)
    size = len(sight.large.items or ()) if sight.large else len(sight.members or ())
    items = [(k, part) for k, part in sight.parts.items() if type(k) is tuple and base_of(obj)]
    keys = [None if is_hook(step, part) else repr(step) for step, part in items]
    return (
        type(obj).__qualname__,
        (size, keys),
        sight.stamp and sight.stamp.fields.get("requires_grad"),
    )


def is_hook(step: Any, part: Sight) -> bool:
    """Each process numbers its hooks for itself."""
    return type(step) is tuple and type(step[0]) is int and callable(part.obj)
