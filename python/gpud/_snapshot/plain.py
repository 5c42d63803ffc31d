"""Finds the data that needs no steps: numbers, text, and containers and records of those.

Data sets are often millions of these, so each level is checked by loops that run in C.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any

from gpud._pickling import anatomy
from gpud._snapshot import placement

#: The search goes this many levels into a container, if that has at least this many members.
_DEPTH, _MANY = 8, 32
_NUMBERS = anatomy.ATOMS - {str, bytes}
_dictionary = operator.attrgetter("__dict__")


class Plain:
    def __init__(
        self, special: Container[int] = (), is_record: Callable[[type], bool] = lambda _: False
    ) -> None:
        """Objects with `special` ids are never plain. A record's state is its dict or tuple."""
        self._special, self._is_record = special, is_record
        #: By id, each large container that is plain, with the classes of the records in it.
        self._known: dict[int, tuple[Any, set[type]]] = {}
        #: By id, the sets that it has met.
        self.sets: dict[int, Any] = {}
        #: The texts and the small plain containers that other objects hold.
        self.small: list[Any] = []

    def classes_in(self, container: Any) -> set[type] | None:
        """The classes of the records in a built-in container. None if it is not plain."""
        self._note_sets([container])
        if len(container) < _MANY:
            inner = anatomy.referents(container)
            if not (set(map(type, inner)) <= anatomy.ATOMS and _is_portable(inner)):
                return None
            self.small.append(container)
            return set()
        classes: set[type] = set()
        level: Collection[Any] = [container]
        large: list[Any] = []
        for _ in range(_DEPTH):
            classes.update(*(self._known[id(e)][1] for e in level if id(e) in self._known))
            level = [each for each in level if id(each) not in self._known]
            large += [e for e in level if type(e) in anatomy.CONTAINERS and len(e) >= _MANY]
            inner = _inside(level)
            kinds = set(map(type, inner))
            records = kinds - anatomy.ATOMS - anatomy.CONTAINERS
            if not all(map(self._is_record, records)) or (int in kinds and not _is_portable(inner)):
                return None
            # Hashing a record needs its class, which may not be whole yet.
            if records and not records.isdisjoint(map(type, _keys(level))):
                return None
            if _names_a_device(level):
                return None
            classes |= records
            if kinds <= anatomy.ATOMS:
                self._known.update((id(each), (each, classes)) for each in large)
                return classes
            by_id = {id(each): each for each in inner if type(each) not in anatomy.ATOMS}
            if any(map(self._special.__contains__, by_id)):
                return None
            level = by_id.values()
            if set in kinds or frozenset in kinds:
                self._note_sets(level)
        return None

    def _note_sets(self, found: Collection[Any]) -> None:
        self.sets.update((id(each), each) for each in found if type(each) in (set, frozenset))

    def find(self, ids: set[int]) -> list[Any]:
        """The plain objects with these ids, but no numbers, whose identity pickle does not keep."""
        found: dict[int, Any] = {}
        level = [*self.small, *(each for each, _ in self._known.values())] if ids else []
        while level:
            found.update((id(each), each) for each in level if id(each) in ids)
            holders = {id(each): each for each in level if type(each) not in anatomy.ATOMS}.values()
            inner = itertools.chain(_inside(holders), *(e for e in holders if type(e) is dict))
            level = [e for e in inner if type(e) not in _NUMBERS and id(e) not in self._known]
        return list(found.values())


def _is_portable(values: list[Any]) -> bool:
    return not anatomy.addresses(values)


def _inside(level: Collection[Any]) -> list[Any]:
    built_in = [each for each in level if type(each) in anatomy.CONTAINERS]
    inner = anatomy.referents(*built_in)
    if len(built_in) < len(level):
        for each in level:
            if type(each) not in anatomy.CONTAINERS:
                inner += each if isinstance(each, tuple) else (each.__dict__,)
    return inner


def _keys(level: Collection[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(e for e in level if type(e) in (dict, set, frozenset))


def _names_a_device(level: Collection[Any]) -> bool:
    records = (e for e in level if type(e) not in anatomy.CONTAINERS and not isinstance(e, tuple))
    return not all(map(placement.NAMES.isdisjoint, map(_dictionary, records)))


def reduce_record(obj: Any) -> Any:
    if isinstance(obj, tuple):
        return _new_tuple, (type(obj), tuple(obj))
    return _new_record, (type(obj), obj.__dict__)


def _new_tuple(cls: Any, members: tuple[Any, ...]) -> Any:
    return tuple.__new__(cls, members)


def _new_record(cls: Any, attributes: dict[str, Any]) -> Any:
    obj = object.__new__(cls)
    object.__setattr__(obj, "__dict__", attributes)
    return obj
