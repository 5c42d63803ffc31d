"""Sums up all of a value, so that two processes can tell whether they have made the same.

Only what is each process's own is left out: devices, ranks, pids, addresses, hashes, and
connections.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import hashlib
import logging
import pickle
import types
import zlib
from collections.abc import Iterator
from typing import Any

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._mirror import holders, stamps, variables
from gpud._mirror.variables import ATOMS, MOST_PARTS
from gpud._pickling import anatomy
from gpud._system import sources

_DEFINITIONS = type, types.ModuleType, types.BuiltinFunctionType


def of(value: object) -> bytes | None:
    """None if a part's content cannot be read, as a generator's cannot."""
    try:
        return _Sum().of(value)
    except Exception:  # an odd object must not fail the user's call
        return None


class _Sum:
    def __init__(self) -> None:
        #: By id, each object that has been met, after its number. It is kept so that the id stays.
        self._seen: dict[int, tuple[int, object]] = {}
        #: The ids of the parts of libraries' objects that hold no connection.
        self._unconnected: set[int] = set()

    def of(self, value: object) -> bytes:
        total, pending = hashlib.blake2b(digest_size=16), [value]
        for obj in pending:
            if type(obj) in ATOMS:
                label = None if variables.is_per_process("", obj) else obj
            elif id(obj) in self._seen:
                label = "as before", self._seen[id(obj)][0]
            else:
                # Whether two equal constants are one object depends on how they were made.
                if kinds.of(type(obj)).way not in (Way.CONSTANT, Way.FRAME):
                    self._seen[id(obj)] = len(self._seen), obj
                own, parts = self._split(obj)
                label = type(obj).__name__ if not _is_array(obj) else "", own, len(parts)
                pending += parts
            total.update(_bytes_of(label))
        return total.digest()

    def _split(self, obj: Any) -> tuple[object, list[Any]]:
        """What it has by itself, and its parts."""
        cls, kind = type(obj), kinds.of(type(obj))
        if _is_array(obj):
            return (_content(obj), getattr(obj, "requires_grad", None) is True), []
        if cls is types.FunctionType:
            cells = gc.get_referents(*obj.__closure__ or ())
            return sources.digest(obj.__code__), [obj.__defaults__, obj.__kwdefaults__, *cells]
        if issubclass(cls, _DEFINITIONS):
            return obj.__name__, []
        if issubclass(cls, enum.Enum | logging.Logger):
            return obj.name, []
        if cls is types.MethodType:
            return None, [obj.__func__, obj.__self__]
        if kind.way is Way.STAND_IN:
            return stamps.checksum(obj), []
        if kind.way not in (Way.OPEN, Way.FRAME):
            total = None if cls.__name__ == "device" else _pickled(obj)
            if total is None and holders.is_only_an_iterator(cls):
                raise TypeError("no other can stand for it, since it gives each item once")
            return total, []
        members = anatomy.attributes(obj) if kind.way is Way.OPEN else {}
        addresses = {id(obj), *map(id, members.values())}
        members = {k: v for k, v in members.items() if type(v) is not int or v not in addresses}
        if kind.is_librarys and self._is_connected(obj):
            # What else it holds is about that connection.
            arrays = [each for each in holders.parts_of([obj]).values() if _is_array(each)]
            public = {k: v for k, v in members.items() if k[:1] != "_" and variables.is_plain(v)}
            return None, [*_named(public), *arrays]
        own, items = self._items(obj)
        return own, [*_named(members), *items]

    def _items(self, obj: Any) -> tuple[object, list[Any]]:
        items = [*obj] if issubclass(type(obj), tuple) else anatomy.members(obj)
        if issubclass(type(obj), set | frozenset):
            return sorted(map(_of_member, items)), []
        if len(items) > MOST_PARTS and set(map(type, items)) <= ATOMS:
            return stamps.checksum(items), []
        if not issubclass(type(obj), dict):
            return None, items
        pairs = zip(items[::2], items[1::2], strict=True)
        kept = ((k, v) for k, v in pairs if type(k) is not str or not _is_own(k, v))
        # Each process numbers its hooks for itself.
        return None, [e for k, v in kept for e in ((v,) if _is_hook(k, v) else (k, v))]

    def _is_connected(self, obj: Any) -> bool:
        if id(obj) in self._unconnected or kinds.is_model(obj):
            self._unconnected.update(
                () if id(obj) in self._unconnected else holders.parts_of([obj])
            )
            return False
        parts = holders.parts_of([obj])
        closed = (each for each in parts.values() if kinds.of(type(each)).way is Way.CLOSED)
        if any(not _is_array(each) and _pickled(each) is None for each in closed):
            return True
        self._unconnected.update(parts)
        return False


def _bytes_of(label: object) -> bytes:
    if type(label) in (str, bytes) and len(label) > MOST_PARTS:  # type: ignore[arg-type]
        label = "long", stamps.checksum(label)
    return (hex(label) if type(label) is int else ascii(label)).encode() + b"\0"


def _of_member(member: object) -> bytes:
    return _bytes_of(member) if type(member) in ATOMS else _Sum().of(member)


def _named(members: dict[str, Any]) -> Iterator[Any]:
    for name in sorted(members):
        if not _is_own(name, members[name]) and not name.endswith("_hash"):
            yield from (name, members[name])


def _is_own(name: str, value: object) -> bool:
    return variables.is_per_process(name, None) and variables.is_plain(value)


def _is_hook(key: object, value: object) -> bool:
    return type(key) is int and callable(value) and not kinds.is_model(value)


def _is_array(obj: object) -> bool:
    return bool((kind := kinds.of(type(obj))).array or kind.is_sealed)


def _content(array: Any) -> object:
    """The same on any device."""
    if getattr(array, "is_meta", False) is True:
        return str(array.dtype), tuple(array.shape)
    if hasattr(array, "to_sparse_coo") and "sparse" in str(array.layout):
        array = array.detach().to_sparse_coo().coalesce()
        return tuple(array.shape), _content(array.indices()), _content(array.values())
    return stamps.Stamp(array).fingerprint or stamps.checksum(array)


class _Summer(pickle.Pickler):
    def __init__(self, has_cycles: bool) -> None:
        self.total = 0
        super().__init__(self, 5)
        # Without a memo, it does not matter which parts are one object.
        self.fast = not has_cycles

    def write(self, part: Any) -> None:
        raw = part.raw() if type(part) is pickle.PickleBuffer else part
        self.total = zlib.crc32(raw, self.total)

    def reducer_override(self, obj: Any) -> Any:
        """A tensor's pickle has its address."""
        is_tensor = kinds.of(type(obj)).array is not None and hasattr(obj, "detach")
        return (tuple, (_content(obj),)) if is_tensor else NotImplemented


def _pickled(obj: object) -> int | None:
    """None for what has no pickle, as a connection has not."""
    for has_cycles in False, True:
        # Libraries refuse with all kinds of errors.
        with contextlib.suppress(Exception):
            (summer := _Summer(has_cycles)).dump(obj)
            return summer.total
    return None
