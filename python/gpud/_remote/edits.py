"""Repeats in a worker the changes that a client has made to its copies of the worker's values."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpud import _adapters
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
