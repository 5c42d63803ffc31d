"""Repeats in a worker the changes that a client has made to its copies of the worker's values."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._system.errors import Error

#: ("attribute", name) or ("item", key).
Step = tuple[str, Any]


class Edit(NamedTuple):
    #: The key of the object from which `path` starts.
    owner: int
    path: tuple[Step, ...]
    how: str
    what: Any


def describe(path: tuple[Step, ...]) -> str:
    return "".join(f".{key}" if kind == "attribute" else f"[{key!r}]" for kind, key in path)


def _follow(value: Any, path: tuple[Step, ...]) -> Any:
    for kind, key in path:
        value = getattr(value, key) if kind == "attribute" else value[key]
    return value


def apply(owner: object, edit: Edit) -> None:
    try:
        _apply(owner, edit)
    except Exception as error:
        raise Error(
            f"your change to {describe(edit.path)} could not be made in the worker: {error}",
            "read it again and repeat the change, or make it there with gpud.apply",
        ) from error


def _apply(owner: object, edit: Edit) -> None:
    if edit.how == "replace":
        parent, (kind, key) = _follow(owner, edit.path[:-1]), edit.path[-1]
        (setattr if kind == "attribute" else operator.setitem)(parent, key, edit.what)
        return
    target = _follow(owner, edit.path)
    if edit.how == "extend":
        target.extend(edit.what)
    elif edit.how == "rearrange":
        length, recipe = edit.what
        if len(target) != length:
            raise ValueError("its length has changed since you read it")
        # Elements that the client did not replace stay the worker's own, on their own device.
        old = list(target)
        target.clear()
        target.extend([old[each] if is_old else each for is_old, each in recipe])
    elif edit.how == "update":
        removed, assigned = edit.what
        for key in removed:
            target.discard(key) if isinstance(target, set) else target.pop(key, None)
        target.update(assigned)
    else:
        adapter = _adapters.for_type(type(target))
        assert adapter is not None
        adapter.overwrite(target, edit.what)
