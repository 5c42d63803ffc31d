"""Tells which of many objects refer to other things than they did, by loops that run in C.

To look at an object changes its reference count, and in a forked process that copies its page. So
where an object's own bytes show every change, those are compared first.
"""

from __future__ import annotations

import array
import gc
import itertools
import operator
import struct
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gpud._mirror import watch
from gpud._system import memory

Read = Callable[[Sequence[Any]], list[Any]]

#: This many objects are compared in one go. Only a batch that differs is taken apart.
_BATCH = 32
#: Follows each object's parts in a batch.
_END = object()
_ENDS = itertools.repeat(_END)
#: All that these refer to is in their own bytes.
_FLAT = (types.FunctionType, types.CellType, staticmethod, classmethod, property)
_HEADER = object.__basicsize__
_flatten = itertools.chain.from_iterable


def referents(objects: Sequence[Any]) -> list[Any]:
    return gc.get_referents(*_flatten(zip(objects, itertools.repeat((_END,)))))


def items(dicts: Sequence[Any]) -> list[Any]:
    # The collector leaves out keys that are text, and from Python 3.13 an instance's values.
    parts = zip(map(dict.keys, dicts), map(dict.values, dicts), itertools.repeat((_END,)))
    groups: Iterable[Any] = _flatten(parts)
    return list(_flatten(groups))


def names(classes: Sequence[Any]) -> list[Any]:
    found = map(vars(type)["__qualname__"].__get__, classes)
    return list(_flatten(zip(found, _ENDS, strict=False)))


def shows_in_bytes(obj: Any, may_be_an_instances: bool = False) -> bool:
    if type(obj) is not dict:
        return type(type(obj)) is type and type(obj) in _FLAT
    # From Python 3.13, setting an attribute does not change the version of the instance's dict.
    return watch.HAS_VERSIONS and not (may_be_an_instances and sys.version_info >= (3, 13))


def _are_same(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _split(parts: Sequence[Any]) -> Iterator[Sequence[Any]]:
    ends = itertools.compress(itertools.count(1), map(operator.is_, parts, _ENDS))
    return (parts[start:end] for start, end in itertools.pairwise([0, *ends]))


class Record:
    """The parts of some objects. It holds them, so that no other object takes their addresses."""

    def __init__(self, read: Read, show_in_bytes: bool) -> None:
        self._read, self._show_in_bytes = read, show_in_bytes
        self._added: list[Any] = []
        self._addresses, self._owners = array.array("Q"), array.array("Q")

    def add(self, obj: Any, owner: Any) -> None:
        self._added.append(obj)
        self._addresses.append(id(obj))
        self._owners.append(id(owner))

    def take(self) -> None:
        """Once all objects have been added."""
        objects = [next(same) for _, same in itertools.groupby(sorted(self._added, key=id), id)]
        self._added.clear()
        self._batches = [objects[at : at + _BATCH] for at in range(0, len(objects), _BATCH)]
        self._parts = [tuple(self._read(batch)) for batch in self._batches]
        self._layouts = list(map(_layout, self._batches)) if self._show_in_bytes else []
        self._bytes = self._read_bytes()

    def _read_bytes(self) -> list[bytes]:
        return [b"".join(layout.unpack(span)) for layout, span in self._layouts]

    def changed(self) -> Iterator[int]:
        """The id of the owner of each object that has other parts now."""
        differ = map(operator.ne, self._read_bytes(), self._bytes) if self._layouts else _ENDS
        found: set[int] = set()
        for number in itertools.compress(range(len(self._batches)), differ):
            batch, before = self._batches[number], self._parts[number]
            if not _are_same(now := self._read(batch), before):
                are_same = map(_are_same, _split(now), _split(before))
                found.update(map(id, itertools.compress(batch, map(operator.not_, are_same))))
        return itertools.compress(self._owners, map(found.__contains__, self._addresses))


def _layout(batch: list[Any]) -> tuple[struct.Struct, memoryview]:
    """What picks these objects' bytes, less their reference counts, from the memory they span."""
    codes, at = [], id(batch[0])
    for obj in batch:
        size = type(obj).__basicsize__
        codes.append(f"{id(obj) + _HEADER - at}x{size - _HEADER}s")
        at = id(obj) + size
    return struct.Struct("".join(codes)), memory.view(id(batch[0]), at - id(batch[0]), None)
