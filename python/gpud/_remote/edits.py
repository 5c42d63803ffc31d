"""Repeats in a worker the changes that a client has made to its copies of the worker's values."""

from __future__ import annotations

import collections
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._pickling import anatomy
from gpud._remote import originals, views
from gpud._system.errors import Error

#: ("attribute", name) or ("item", key).
Step = tuple[str, Any]


class Edit(NamedTuple):
    #: The key of the object from which `path` starts.
    owner: int
    path: tuple[Step, ...]
    how: str
    what: Any
    #: Finds a container even if its path now leads to another.
    ticket: originals.Ticket | None = None
    #: It is sent once the worker has made the edits of earlier rounds.
    round: int = 0


class Write(NamedTuple):
    """New contents for a tensor, an array, a table or an image."""

    value: Any
    view: views.View
    #: The checksum of the contents as they were read, if the worker can compute the same.
    before: int | None
    #: Whether a link may have brought the same change just before.
    is_linked: bool


def describe(path: tuple[Step, ...], value: object) -> str:
    if not path:
        return f"the learner's {type(value).__name__} that a call returned"
    return "".join(f".{key}" if kind == "attribute" else f"[{key!r}]" for kind, key in path)


def rounds(changes: list[tuple[Any, Any]], linked: Container[int]) -> list[int | None]:
    """For each changed copy and what has been put in it: the round in which to send that.

    A copy in an edit arrives as its original only if the two are equal, so its own edits go first.
    None if no order does that.
    """
    by_target = collections.defaultdict(list)
    for at, (target, _) in enumerate(changes):
        by_target[id(target)].append(at)
    waiting = {
        at: {other for key in _inside(what, linked) for other in by_target.get(key, ())}
        for at, (_, what) in enumerate(changes)
    }
    found: list[int | None] = [None] * len(changes)
    number = 0
    while ready := [at for at, needs in waiting.items() if waiting.keys().isdisjoint(needs)]:
        for at in ready:
            found[at] = number
            del waiting[at]
        number += 1
    return found


def _inside(value: object, linked: Container[int]) -> Iterator[int]:
    """The ids of the containers and instances that travel with it."""
    pending, seen = [value], set()
    for each in pending:
        cls = type(each)
        if cls in anatomy.ATOMS or id(each) in seen or id(each) in linked:
            continue
        seen.add(id(each))
        yield id(each)
        if cls in (*anatomy.CONTAINERS, types.MethodType):
            pending += anatomy.referents(each)
        elif anatomy.is_transparent(cls) and not hasattr(cls, "_gpud_reduce_"):
            pending += (*anatomy.attributes(each).values(), *anatomy.members(each))


def put_inside_itself(path: tuple[Step, ...], value: object) -> Error:
    return Error(
        f"you put a copy of {describe(path, value)} inside itself",
        "the worker's value is as it was; make that change with gpud.apply, and read it again",
    )


def _follow(value: Any, path: tuple[Step, ...]) -> Any:
    for kind, key in path:
        value = getattr(value, key) if kind == "attribute" else value[key]
    return value


def apply(owner: object, edit: Edit) -> None:
    try:
        _apply(owner, edit)
    except Exception as error:
        value = originals.find(edit.ticket) if edit.ticket else getattr(edit.what, "value", None)
        what = describe(edit.path, value)
        raise Error(
            f"your change to {what} could not be made in the worker: {error}",
            "read it again and repeat your changes since the last call, or use gpud.apply; "
            "to change only your own, copy it first",
        ) from error


def _apply(owner: object, edit: Edit) -> None:
    if edit.how == "overwrite":
        return _overwrite(owner, edit.path, edit.what)
    if edit.ticket is not None and (originals.has(edit.ticket) or not edit.path):
        if (target := originals.find(edit.ticket)) is None:
            return
    else:
        target = _follow(owner, edit.path)
    if edit.how == "fields":
        _set_fields(target, *edit.what)
    elif edit.how == "extend":
        target.extend(edit.what)
    elif edit.how == "rearrange":
        length, recipe = edit.what
        if len(target) != length:
            raise ValueError("its length has changed since you read it")
        # Elements that the client did not replace stay the worker's own, on their own device.
        old = list(target)
        target.clear()
        target.extend([old[each] if is_old else each for is_old, each in recipe])
    else:
        removed, assigned = edit.what
        for key in removed:
            target.discard(key) if isinstance(target, set) else target.pop(key, None)
        if isinstance(target, set):
            target.update(assigned)
        else:
            # A Counter's `update` would add them.
            for key, value in assigned.items():
                target[key] = value


def _set_fields(target: object, removed: list[str], assigned: dict[str, Any]) -> None:
    """The class's own `__setattr__` has run on the copy."""
    for name in anatomy.attributes(target).keys() & removed:
        object.__delattr__(target, name)
    for name, value in assigned.items():
        anatomy.set_attribute(target, name, value)


def _overwrite(owner: object, path: tuple[Step, ...], write: Write) -> None:
    try:
        target = views.find(write.view)
    except views.Unknown:
        if not path:
            raise
        target = _follow(owner, path)
    if target is None:
        return
    if write.before is not None and write.view.library is not None:
        module = views.module(write.view.library)
        if (now := module.checksum(target)) != write.before:
            if write.is_linked and now == module.checksum(write.value):
                return
            raise ValueError("it has changed there since you read it")
    adapter = _adapters.for_type(type(target))
    assert adapter is not None
    adapter.overwrite(target, write.value)
