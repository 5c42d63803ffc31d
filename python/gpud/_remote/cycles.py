"""Finds the containers that lead back to themselves, as a tree's nodes with parents do.

Their counts of references never fall to nothing, and none can be replaced without the others.
"""

from __future__ import annotations

import collections
import gc
import itertools
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any

from gpud._pickling import anatomy

#: By id: the ids of what each object holds, once for each reference.
_Parts = dict[int, list[int]]


def _explore(
    containers: Iterable[Any], holders: Callable[[Any], Iterable[Any]] = lambda obj: (obj,)
) -> tuple[dict[int, Any], _Parts]:
    """It also enters what may lie between them: tuples, and an instance's own dict or list."""
    objects = {id(each): each for each in containers}
    parts: _Parts = {}
    for key in (pending := list(objects)):
        parts[key] = found = []
        # What the collector does not track is in no cycle.
        for each in filter(gc.is_tracked, anatomy.referents(*holders(objects[key]))):
            if id(each) not in objects:
                if not (type(each) in anatomy.CONTAINERS or issubclass(type(each), tuple)):
                    continue
                objects[id(each)] = each
                pending.append(id(each))
            found.append(id(each))
    return objects, parts


def among(containers: list[Any]) -> list[list[Any]]:
    """The groups in which each leads to all, with what lies between them."""
    objects, parts = _explore(containers)
    return [[objects[key] for key in group] for group in groups(parts)]


def groups(parts: _Parts) -> list[list[int]]:
    """The same by ids, with Kosaraju's algorithm."""
    order = _parts_first(parts)
    holders = collections.defaultdict(list)
    for key in order:
        for part in parts[key]:
            holders[part].append(key)
    found = []
    seen: set[int] = set()
    for key in reversed(order):
        if key not in seen:
            group = _reach([key], holders, seen)
            if len(group) > 1 or key in parts[key]:
                found.append(group)
    return found


def _parts_first(parts: _Parts) -> list[int]:
    """The objects that hold any, in the order in which a depth-first search leaves them."""
    order, seen = [], set()
    stack = [(0, iter(parts))]
    while stack:
        for key in stack[-1][1]:
            if parts[key] and key not in seen:
                seen.add(key)
                stack.append((key, iter(parts[key])))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def _reach(roots: list[int], edges: _Parts, seen: set[int]) -> list[int]:
    seen.update(roots)
    for key in roots:
        fresh = set(edges[key]) - seen
        seen |= fresh
        roots += fresh
    return roots


def _counts(objects: dict[int, Any]) -> list[int]:
    return list(map(sys.getrefcount, objects.values()))


_ALONE = _counts({0: []})[0]


def unheld(
    containers: Iterable[Any],
    noted: Container[int],
    holders: Callable[[Any], Iterable[Any]] = lambda obj: (obj,),
) -> set[int]:
    """The ids of those that only each other hold, and the caller once if they are in `noted`.

    `holders` gives an object, and the caller's copies of it, whose references count as its own.
    """
    objects, parts = _explore(containers, holders)
    inward = collections.Counter(itertools.chain.from_iterable(parts.values()))
    counts = zip(objects, _counts(objects), strict=True)
    held = [key for key, count in counts if count - _ALONE > inward[key] + (key in noted)]
    return objects.keys() - _reach(held, parts, set())
