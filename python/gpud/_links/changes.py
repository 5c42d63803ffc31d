"""Describes how one object has changed, and makes the same change to its copy."""

from __future__ import annotations

import collections
import itertools
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpud._links.kinds import Way
from gpud._links.link import MISSING, UNKNOWN, Link
from gpud._pickling import anatomy, counters
from gpud._pickling.pickling import dumps

#: How a container's items change: some are assigned or removed, some are appended, or all are new.
ASSIGN, APPEND, REPLACE = range(3)
_SETTINGS = (bool, str, type(None), type(MISSING))


class Change(NamedTuple):
    number: int
    #: By name, each new value or MISSING.
    attributes: dict[Any, Any]
    how: int | None
    #: Keys and values in turn. Or, to append to a list or to replace a list or a set, the members.
    items: list[Any]
    #: A copy, if the object is an array whose values have changed, or is closed.
    content: Any
    #: With an array's values: what `Contents.move` must do first.
    move: Any = None

    def values(self) -> list[Any]:
        return [*self.attributes.values(), *self.items]

    def with_values(self, convert: Callable[[Any], Any]) -> Change:
        attributes = {name: convert(each) for name, each in self.attributes.items()}
        return self._replace(attributes=attributes, items=list(map(convert, self.items)))


class Elements(NamedTuple):
    """In place of an array's content: only those of its values that the mask picks."""

    values: Any
    mask: Any


def are_same(now: Any, before: Any) -> bool:
    """Whether two lists, or two dicts, hold the very same objects in the same order."""
    if before is UNKNOWN or len(now) != len(before) or not all(map(operator.is_, now, before)):
        return False
    return type(before) is not dict or all(map(operator.is_, now.values(), before.values()))


def assignments(now: dict[Any, Any], before: dict[Any, Any]) -> dict[Any, Any]:
    if are_same(now, before):
        return {}
    found: dict[Any, Any] = {key: MISSING for key in before if key not in now}
    for key, value in now.items():
        old = before.get(key, MISSING)
        if value is not old and not (type(value) is str and type(old) is str and value == old):
            found[key] = value
    return found


def of_items(base: type, now: Any, before: Any) -> tuple[int | None, list[Any]]:
    if now is None or are_same(now, before):
        return None, []
    if type(now) is dict:
        if before is UNKNOWN or not _keeps_order(now, before):
            return REPLACE, flat(now)
        found = assignments(now, before)
    elif before is UNKNOWN:
        return REPLACE, list(now)
    elif base is set:
        found = assignments(dict.fromkeys(now, True), dict.fromkeys(before, True))
    elif len(now) == len(before):
        found = {at: each for at, each in enumerate(now) if each is not before[at]}
    elif len(now) > len(before) and all(map(operator.is_, now, before)):
        return APPEND, now[len(before) :]
    else:
        return REPLACE, list(now)
    return (ASSIGN, flat(found)) if found else (None, [])


def _keeps_order(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return all(map(operator.is_, now, filter(now.__contains__, before)))


def flat(entries: dict[Any, Any]) -> list[Any]:
    return [each for pair in entries.items() for each in pair]


def pairs(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)


def without_nones(change: Change) -> Change:
    attributes = {name: each for name, each in change.attributes.items() if each is not None}
    if change.how != ASSIGN:
        return change._replace(attributes=attributes)
    items = flat({key: each for key, each in pairs(change.items) if each is not None})
    return change._replace(attributes=attributes, how=ASSIGN if items else None, items=items)


def clash(one: Change, other: Change, link: Link) -> bool:
    """Whether two changes to an object would each undo something of the other's."""
    contents = [each for each in (one, other) if each.content is not None]
    # An array's content is only its values. Any other object's is all of it.
    if len(contents) == 2 or (contents and link.kind.array is None):
        return True
    return overlap(one.attributes, other.attributes) or _items_clash(one, other)


def _items_clash(one: Change, other: Change) -> bool:
    if one.how is None or other.how is None:
        return False
    if one.how == other.how == ASSIGN:
        return overlap(dict(pairs(one.items)), dict(pairs(other.items)))
    return REPLACE in (one.how, other.how)


def overlap(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    # Equal numbers do clash, since each side may have added one to a count.
    return any(
        type(value) not in _SETTINGS or type(other[key]) is not type(value) or value != other[key]
        for key, value in one.items()
        if key in other
    )


def apply_parts(link: Link, change: Change) -> None:
    """Changes the attributes and items, and notes that the other side has them so."""
    obj, kind = link.obj, link.kind
    if change.attributes:
        for name, value in change.attributes.items():
            _assign(link, name, value)
        noted = link.attributes | change.attributes
        link.attributes = {name: each for name, each in noted.items() if each is not MISSING}
    if change.how is not None:
        _change_items(obj, kind.base, change)
        if link.items is UNKNOWN and change.how == REPLACE:
            link.items = {} if kind.base in anatomy.MAPPINGS else []
        if kind.base is set:
            link.items = list(set.__iter__(obj))
        elif link.items is not UNKNOWN and link.items is not None:
            _change_items(link.items, type(link.items), change)


def _assign(link: Link, name: Any, value: Any) -> None:
    obj, kind = link.obj, link.kind
    if name == "__class__" and value is type(obj):
        return
    if kind.way is Way.FUNCTION and type(name) is tuple:
        variables = obj.__globals__
        variables.pop(*name, None) if value is MISSING else variables.update({name[0]: value})
        return
    if kind.way is Way.FUNCTION and type(name) is int:
        obj, name = obj.__closure__[name], "cell_contents"
    if kind.array is not None and value is MISSING:
        kind.array.remove_field(obj, name)
    elif kind.array is not None:
        kind.array.set_field(obj, name, value)
    elif kind.way is Way.FUNCTION or name == "__class__":
        object.__delattr__(obj, name) if value is MISSING else object.__setattr__(obj, name, value)
    elif value is not MISSING:
        anatomy.set_attribute(obj, name, value)
    elif name in anatomy.slots(obj):
        object.__delattr__(obj, name)
    else:
        (anatomy.dictionary(obj) or {}).pop(name, None)


def _change_items(obj: Any, base: Any, change: Change) -> None:
    if change.how == REPLACE:
        anatomy.set_members(obj, change.items)
    elif change.how == APPEND:
        base.extend(obj, change.items)
    else:
        for key, value in pairs(change.items):
            if base is set:
                (set.discard if value is MISSING else set.add)(obj, key)
            elif value is not MISSING:
                base.__setitem__(obj, key, value)
            elif base.__contains__(obj, key):
                base.__delitem__(obj, key)


def apply_content(link: Link, content: Any, move: Any = None) -> bool:
    """Makes the object like this copy. False if its class has no way to do that in place."""
    obj = link.obj
    if (array := link.kind.array) is not None:
        if move is not None:
            array.move(obj, move)
        if type(content) is Elements:
            array.overwrite_at(content.mask, obj, content.values)
        else:
            array.overwrite(obj, content)
        return True
    if (taken := _steps_between(obj, content)) is not None:
        collections.deque(itertools.islice(obj, max(0, taken)), maxlen=0)
        return taken >= 0
    if type(content) is not type(obj):
        return False
    is_open = anatomy.is_transparent(type(obj))
    if hasattr(type(obj), "__setstate__"):
        arguments, state = _reduced(content)
        if state is not None and (is_open or _are_equal(arguments, _reduced(obj)[0])):
            obj.__setstate__(state)
            if link.kind.base in anatomy.OPEN_BASES:
                anatomy.set_members(obj, anatomy.members(content))
            return True
    if is_open:
        _take_parts(obj, content, link.kind.base)
    return is_open


def _steps_between(iterator: Any, later: Any) -> int | None:
    """How many items an iterator must give to be like its copy, if that shows."""
    if type(iterator) is itertools.count:
        (start, step), (end, _) = map(counters.start_and_step, (iterator, later))
        steps: int = round((end - start) / step)
        return steps
    if hasattr(type(iterator), "__next__") and hasattr(type(iterator), "__length_hint__"):
        return operator.length_hint(iterator) - operator.length_hint(later)
    return None


def _reduced(obj: Any) -> tuple[tuple[Any, ...], Any]:
    """The arguments that it would be made with, and its state."""
    reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return reduced[1], reduced[2] if len(reduced) > 2 else None


def _are_equal(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """Whether two objects were made alike, so that their state is all that differs."""
    return len(one) == len(other) and all(
        a is b or dumps(a) == dumps(b) for a, b in zip(one, other, strict=True)
    )


def _take_parts(obj: Any, copy: Any, base: Any) -> None:
    own = anatomy.attributes(obj)
    for name, value in anatomy.attributes(copy).items():
        # A pickle often has None for what cannot travel, such as a connection.
        if value is not None or type(own.get(name)) in anatomy.ATOMS | anatomy.CONTAINERS:
            anatomy.set_attribute(obj, name, value)
    if base in anatomy.OPEN_BASES:
        anatomy.set_members(obj, anatomy.members(copy))
