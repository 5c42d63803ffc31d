"""Finds the arrays and tensors of one value that share host memory, so that their copies do too.

The first pass of the pickler notes them. If any overlap, a second sends each common region once.
"""

from __future__ import annotations

import bisect
import gc
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gpud._adapters import Recipe, data
from gpud._adapters.protocols import Pickler
from gpud._system import memory

#: Keys in the pickler's scratch.
_NOTED, _REGIONS = "noted", "regions"
#: Among more arrays than this, those whose bounds overlap are taken to share elements.
_MOST_COMPARED = 8
_ALIGNMENT = 64


#: Gives the addresses of the first byte of an array or a storage, and of the one after its last.
Bounds = Callable[[Any], tuple[int, int]]


class _Stretch(NamedTuple):
    start: int
    end: int
    owner: Any


def note(pickler: Pickler, owner: Any, bounds: Bounds, is_borrowed: bool) -> None:
    pickler.scratch.setdefault(_NOTED, {})[id(owner)] = owner, bounds
    # Those that own their memory cannot overlap each other.
    if is_borrowed:
        pickler.second_passes.add(_find)


def region_of(pickler: Pickler, owner: Any, bounds: Bounds) -> tuple[Recipe, int] | None:
    """In a second pass: the buffer that has its bytes for several owners, and their place."""
    if (regions := pickler.scratch.get(_REGIONS)) is None:
        return None
    (starts, found, apart), (start, end) = regions, bounds(owner)
    at = bisect.bisect_right(starts, start) - 1
    if at < 0 or not start < end <= found[at][0] or id(owner) in apart:
        return None
    return found[at][2], start - found[at][1]


def _find(pickler: Pickler) -> bool:
    if len(owners := pickler.scratch[_NOTED].values()) < 2:
        return False
    noted = [_Stretch._make((*bounds(owner), owner)) for owner, bounds in owners]
    noted = sorted((each for each in noted if each.start < each.end), key=lambda each: each.start)
    if all(one.end <= other.start for one, other in itertools.pairwise(noted)):
        return False
    apart = _in_tables(pickler.seen)
    groups: list[list[_Stretch]] = []
    end = 0
    for each in noted:
        if id(each.owner) not in apart:
            if each.start >= end:
                groups.append([])
            groups[-1].append(each)
            end = max(end, each.end)
    groups = list(filter(_shares, groups))
    pickler.scratch[_REGIONS] = [g[0].start for g in groups], list(map(_region, groups)), apart
    return bool(groups)


def _shares(group: list[_Stretch]) -> bool:
    numpy: Any = sys.modules.get("numpy")
    owners = [each.owner for each in group]
    arrays = [each for each in owners if numpy and isinstance(each, numpy.ndarray)]
    if len(owners) < 2 or len(arrays) < len(owners):
        return len(owners) > 1
    if not any(each.flags.writeable for each in arrays):
        return False
    if len(arrays) > _MOST_COMPARED:
        return True
    # Two columns of a large table lie between each other, but have no element in common.
    try:
        return any(
            numpy.shares_memory(*pair, max_work=10_000)
            for pair in itertools.combinations(owners, 2)
        )
    except RuntimeError:  # too hard to tell
        return True


def _region(group: list[_Stretch]) -> tuple[int, int, Recipe]:
    first, end = group[0].start - group[0].start % _ALIGNMENT, max(each.end for each in group)
    return (
        end,
        first,
        Recipe(_buffer, (pickle.PickleBuffer(memory.view(first, end - first, group)),)),
    )


def _buffer(contents: Any) -> memoryview:
    return memoryview(contents)


def _in_tables(seen: list[Any]) -> set[int]:
    """The arrays of a pandas that shares memory only until a write, which a copy forgets."""
    if "pandas" not in sys.modules or not data.copies_on_write():
        return set()
    pending = [each for each in seen if _is_of_pandas(each)]
    found = set(map(id, pending))
    while pending:
        for each in gc.get_referents(pending.pop()):
            if id(each) not in found and not isinstance(each, type):
                found.add(id(each))
                if type(each) in (tuple, list, dict) or _is_of_pandas(each):
                    pending.append(each)
    return found


def _is_of_pandas(obj: object) -> bool:
    return any(str(each.__module__).partition(".")[0] == "pandas" for each in type(obj).__mro__)
