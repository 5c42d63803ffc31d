"""Decides which parts of a result are copied to the caller, and which stay behind proxies.

Data is copied. Containers keep their type and go element by element. Everything else stays.
"""

from __future__ import annotations

import collections
import dataclasses
import datetime
import decimal
import enum
import itertools
import numbers
import pathlib
import re
import types
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from gpud import _adapters
from gpud._pickling import pickling, sentinels
from gpud._remote import classes, lasting_keys, originals
from gpud._remote.protocols import ROOT, SPECIAL_METHODS
from gpud._remote.views import Views
from gpud._system.errors import Error

#: pickle writes these types without calling `reducer_override`.
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_DATA = (
    *(numbers.Number, decimal.Decimal, str, bytes, bytearray, range, slice, enum.Enum, type),
    *(pathlib.PurePath, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, re.Pattern),
    *(BaseException, types.NotImplementedType, types.EllipsisType),
)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque, collections.UserList)
_MAPPINGS = (dict, collections.UserDict)
#: A key is an object's id plus 1, so that it is not taken for an id. A number above these bits
#: tells workers' ids apart.
_ID_BITS = 48


def is_data(cls: type) -> bool:
    if issubclass(cls, _DATA) or hasattr(cls, "_gpud_reduce_"):
        return True
    adapter = _adapters.for_type(cls)
    return adapter is not None and adapter.is_data(cls)


def _is_container(cls: type) -> bool:
    """For a class whose instances are copied: whether they can change, and are not data."""
    if cls in (list, dict, bytearray):
        return True
    return not (issubclass(cls, tuple | frozenset) or is_data(cls))


def _is_record(value: object) -> bool:
    """Whether a value is only a bundle of fields. A dataclass that is also a model is not."""
    is_bundle = dataclasses.is_dataclass(value) or type(value) is types.SimpleNamespace
    return is_bundle and not callable(value)


@dataclasses.dataclass(eq=False)
class Box:
    """Is held in place of its value, which as a result is then still copied if it is data."""

    value: Any
    token: bytes


def _unboxed(held: object) -> Any:
    return held.value if type(held) is Box else held


class Objects:
    """The objects that one caller has proxies for."""

    def __init__(self, root: list[object]) -> None:
        #: The learner's own object, once it has been made. All clients share it.
        self._root = root
        #: By id: the object, and how many references to it have been sent and not released.
        self._held: dict[int, tuple[object, int]] = {}
        #: Objects from a snapshot keep their keys: the id for each key, and the key for each id.
        self._ids: dict[int, int] = {}
        self._keys: dict[int, int] = {}
        self._offset = 1
        self.views = Views()

    def get(self, key: int) -> Any:
        if key == ROOT:
            return self._root[0]
        try:
            return _unboxed(self._held[self._ids.get(key, key - self._offset)][0])
        except KeyError:
            message = "this proxy's object is not in the snapshot that its learner has gone back to"
            raise Error(message, "get it from the learner again") from None

    def by_key(self) -> dict[int, object]:
        return {self._key(each): each for each, _ in self._held.values()}

    def adopt(self, objects: dict[int, object]) -> None:
        """Takes over an earlier worker's `by_key`. `recount` must follow."""
        self._ids = {key: id(each) for key, each in objects.items()}
        self._keys = {id(each): key for key, each in objects.items()}
        self._held = {id(each): (each, 1) for each in objects.values()}
        taken = {key >> _ID_BITS for key in objects}
        self._offset = next(n for n in itertools.count(1) if n not in taken) << _ID_BITS | 1

    def recount(self, leases: dict[int, int]) -> None:
        """Takes the caller's counts of references, since a parked learner gets no releases."""
        for key in leases.keys() - self._ids.keys():
            if (part := lasting_keys.find(key)) is not None:
                self._ids[key], self._held[id(part)] = id(part), (part, 1)
        kept = {key: each for key in leases if (each := self._ids.get(key)) is not None}
        before, self._held = self._held, {}
        for key, each in kept.items():
            self._held[each] = (before[each][0], self._held.get(each, (None, 0))[1] + leases[key])
        self._ids, self._keys = kept, {each: key for key, each in kept.items()}

    def hold(self, objects: Iterable[object]) -> None:
        for each in objects:
            if not self.is_root(each):
                self._held[id(each)] = (each, self._held.get(id(each), (each, 0))[1] + 1)

    def release_all(self) -> None:
        self._held, self._ids, self._keys = {}, {}, {}

    def holds(self, value: object) -> bool:
        return id(value) in self._held or self.is_root(value)

    def release(self, key: int, count: int) -> None:
        if originals.is_batch(key):
            return self.views.release(key)
        own = self._ids.get(key, key - self._offset)
        each, sent = self._held.pop(own, (None, 0))
        if sent > count:
            self._held[own] = (each, sent - count)
        elif self._ids:
            self._ids.pop(key, None)
            self._keys.pop(own, None)

    def staying(
        self,
        result: object,
        copy_records: bool,
        data: list[object] | None = None,
        is_callers: Callable[[object], bool] | None = None,
        containers: list[object] | None = None,
    ) -> dict[int, object]:
        """The parts of a result that become proxies, by id.

        `data` gets libraries' data in it, and `containers` the other copied parts that can change.
        """
        found: dict[int, object] = {}
        seen: set[int] = set()
        pending = [result]
        while pending:
            value: Any = pending.pop()
            cls = type(value)
            if cls in _PLAIN or id(value) in seen:
                continue
            seen.add(id(value))
            if id(value) in self._held or (
                self.is_root(value) and cls not in (list, dict, set, tuple)
            ):
                found[id(value)] = value
            elif is_callers is not None and is_callers(value):
                continue
            elif is_data(cls):
                if data is not None and not issubclass(cls, _DATA) and _adapters.for_type(cls):
                    data.append(value)
            elif issubclass(cls, _MAPPINGS):
                pending.extend(itertools.chain(value.keys(), value.values()))
            elif issubclass(cls, _SEQUENCES):
                pending.extend(value)
            elif (adapter := _adapters.for_type(cls)) and (
                inside := adapter.elements(value)
            ) is not None:
                pending.extend(inside)
            elif copy_records and _is_record(value):
                fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
                pending.extend(getattr(value, field.name, None) for field in fields)
                pending.extend(getattr(value, "__dict__", {}).values())
            elif not sentinels.is_sentinel(value):
                found[id(value)] = value
            if containers is not None and id(value) not in found and _is_container(cls):
                containers.append(value)
        return found

    def reference(self, value: object) -> Any:
        """How an object that stays is pickled."""
        cls = type(_unboxed(value))
        special = tuple(name for name in SPECIAL_METHODS if _defines(cls, name))
        return pickling.resolve, (
            ROOT if self.is_root(value) else self._key(value),
            classes.name_of(cls),
            special,
        )

    def _key(self, value: object) -> int:
        if lasting_keys.are_wanted and not (id(value) in self._held and id(value) in self._keys):
            self._keys[id(value)] = key = lasting_keys.key_for(value)
            self._ids[key] = id(value)
        return self._keys.get(id(value), id(value) + self._offset)

    def is_root(self, value: object) -> bool:
        return bool(self._root) and self._root[0] is value


def _defines(cls: type, name: str) -> bool:
    method = _look_up(cls, name)
    if method is not None and method is not vars(object).get(name):
        return True
    # `print` falls back on the repr.
    return name == "__str__" and _defines(cls, "__repr__")


def _look_up(cls: type, name: str) -> object:
    """As Python finds a special method: on the class and its bases, never on the metaclass."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
