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

#: A batch is released as a proxy's object is. The top two bits tell its key from those of proxies,
#: which have 0b00, or with `lasting_keys` 0b11.
_OF_A_BATCH = 0b10
#: Up to this many are looked at after every call. With more, that takes this share of the time.
_FEW, _SHARE_OF_TIME = 256, 0.02

#: A batch's key, and a place in it.
Ticket = tuple[int, int]


class _Kept:
    __slots__ = ("batches", "obj")

    def __init__(self, obj: Any) -> None:
        self.obj, self.batches = obj, 0

    def references(self) -> int:
        return sys.getrefcount(self.obj)


_ALONE = _Kept([]).references()
#: By id, holders before their parts.
_kept: dict[int, _Kept] = {}
#: The containers of each result.
_batches: dict[int, list[_Kept]] = {}
_due = 0.0


def _count_when_held_twice() -> int:
    both = [[]] * 2  # type: ignore[var-annotated]
    return max(map(sys.getrefcount, both))


#: For a container that only the list of a result's containers holds, and its place in the result.
_TEMPORARY = _count_when_held_twice()


def keep(containers: list[Any]) -> int | None:
    """The key of a batch of a result's containers. None if all of them end with the call.

    It adds those that hold the elements of another, as a `UserDict`'s `data` does.
    """
    if not containers or max(map(sys.getrefcount, containers)) <= _TEMPORARY:
        return None
    for each in [each for each in containers if type(each) not in anatomy.CONTAINERS]:
        containers += (v for v in anatomy.attributes(each).values() if type(v) in (list, dict))
    key = _OF_A_BATCH << 62 | int.from_bytes(os.urandom(8), "little") >> 2
    _batches[key] = list(map(_enter, containers))
    return key


def _enter(obj: Any) -> _Kept:
    if obj is None:
        return _Kept(None)
    kept = _kept.get(id(obj)) or _kept.setdefault(id(obj), _Kept(obj))
    kept.batches += 1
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
    for kept in _batches.pop(key, ()):
        kept.batches -= 1
        if not kept.batches:
            _forget(kept)


def _forget(kept: _Kept) -> None:
    if kept.obj is not None:
        del _kept[id(kept.obj)]
        kept.obj = None


def sweep() -> None:
    """Lets go of those that the learner has."""
    global _due
    if not _kept or ((began := time.perf_counter()) < _due and len(_kept) > _FEW):
        return
    count = -1
    # One that is freed may have held another.
    while len(_kept) != count:
        count = len(_kept)
        for kept in list(_kept.values()):
            if kept.references() <= _ALONE:
                _forget(kept)
    _due = began + (time.perf_counter() - began) / _SHARE_OF_TIME


def held(keys: Iterable[int]) -> Iterable[int]:
    """Those of these ids whose objects this module has a reference to."""
    return filter(_kept.__contains__, keys) if _kept else ()


def batches() -> dict[int, list[Any]]:
    """For a snapshot."""
    return {key: [each.obj for each in batch] for key, batch in _batches.items()}


def inherit(key: int, containers: list[Any]) -> None:
    _batches[key] = list(map(_enter, containers))
