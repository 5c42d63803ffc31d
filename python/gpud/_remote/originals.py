"""Remembers, in a worker, the learner's containers of which a client has copies.

If such a copy is passed back, the call gets the original. Lists and dicts allow no weak references,
so each is kept until the client drops its copy, or until a call ends in which the learner has.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from typing import Any

from gpud._pickling import anatomy
from gpud._remote import cycles

#: A batch is released as a proxy's object is. The top two bits tell its key from those of proxies,
#: which have 0b00, or with `lasting_keys` 0b11.
_OF_A_BATCH = 0b10
#: Up to this many are looked at after every call. With more, that takes this share of the time.
_FEW, _SHARE_OF_TIME = 256, 0.02

#: A batch's key, and a place in it.
Ticket = tuple[int, int]


class _Kept:
    __slots__ = ("obj", "tickets")

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.tickets: set[Ticket] = set()

    def references(self) -> int:
        return sys.getrefcount(self.obj)


_ALONE = _Kept([]).references()
#: By id, holders before their parts.
_kept: dict[int, _Kept] = {}
#: The containers of each result.
_batches: dict[int, list[_Kept]] = {}
#: The ids of those that are in a cycle, and of those that no sweep has looked at.
_cyclic: set[int] = set()
_fresh: list[int] = []
#: By batch, the places of those that the learner has dropped, until its client is told.
_lost: dict[int, list[int]] = {}
_due = 0.0


def keep(containers: list[Any]) -> tuple[int, list[list[Any]]]:
    """The key of a batch of a result's containers, and their cycles.

    It adds those that hold the elements of another, as a `UserDict`'s `data` does, and the tuples
    in a cycle.
    """
    for each in [each for each in containers if type(each) not in anatomy.CONTAINERS]:
        containers += (v for v in anatomy.attributes(each).values() if type(v) in (list, dict))
    key = _OF_A_BATCH << 62 | int.from_bytes(os.urandom(8), "little") >> 2
    return key, _begin(key, containers)


def _begin(key: int, containers: list[Any]) -> list[list[Any]]:
    known = set(map(id, containers))
    groups = [
        [each for each in group if id(each) in known or issubclass(type(each), tuple)]
        for group in cycles.among(containers)
    ]
    containers += (each for group in groups for each in group if id(each) not in known)
    _batches[key] = [_enter(each, (key, at)) for at, each in enumerate(containers)]
    _cyclic.update(id(each) for group in groups for each in group)
    _fresh.extend(map(id, containers))
    return groups


def _enter(obj: Any, ticket: Ticket) -> _Kept:
    if obj is None:
        return _Kept(None)
    kept = _kept.get(id(obj)) or _kept.setdefault(id(obj), _Kept(obj))
    kept.tickets.add(ticket)
    return kept


def find(ticket: Ticket) -> Any:
    """None if the learner no longer has it."""
    batch = _batches.get(ticket[0])
    return None if batch is None else batch[ticket[1]].obj


def has(ticket: Ticket) -> bool:
    """Whether this worker knows the batch, which one that is back from a crash may not."""
    return ticket[0] in _batches


def is_batch(key: int) -> bool:
    return key >> 62 == _OF_A_BATCH


def release(key: int) -> None:
    _lost.pop(key, None)
    for at, kept in enumerate(_batches.pop(key, ())):
        kept.tickets.discard((key, at))
        if not kept.tickets:
            _forget(kept)


def _forget(kept: _Kept) -> None:
    if kept.obj is not None:
        del _kept[id(kept.obj)]
        _cyclic.discard(id(kept.obj))
        kept.obj = None
        for key, at in kept.tickets:
            _lost.setdefault(key, []).append(at)


def take_lost(keys: set[int]) -> dict[int, list[int]]:
    """For each of these batches, the places of the containers that have gone since last time."""
    return {key: _lost.pop(key) for key in _lost.keys() & keys} if _lost else {}


def size(key: int) -> int:
    return len(_batches[key])


def sweep() -> None:
    """Lets go of those that the learner has dropped."""
    global _due
    fresh, _fresh[:] = _fresh.copy(), ()
    if not _kept:
        return
    if (began := time.perf_counter()) < _due and len(_kept) > _FEW:
        # What only a result held goes at once, since it may hold a GPU's memory.
        return _sweep(fresh)
    _sweep(list(_kept))
    _due = began + (time.perf_counter() - began) / _SHARE_OF_TIME


def _sweep(keys: list[int]) -> None:
    count = -1
    # One that is freed may have held another.
    while len(_kept) != count:
        count = len(_kept)
        for kept in filter(None, map(_kept.get, keys)):
            if kept.references() <= _ALONE:
                _forget(kept)
    if cyclic := _cyclic and _cyclic.intersection(keys):
        for key in cyclic & cycles.unheld((_kept[key].obj for key in cyclic), _kept):
            _forget(_kept[key])


def held(keys: Iterable[int]) -> Iterable[int]:
    """Those of these ids whose objects this module has a reference to."""
    return filter(_kept.__contains__, keys) if _kept else ()


def batches() -> dict[int, list[Any]]:
    """For a snapshot."""
    return {key: [each.obj for each in batch] for key, batch in _batches.items()}


def inherit(key: int, containers: list[Any]) -> None:
    _begin(key, containers)
