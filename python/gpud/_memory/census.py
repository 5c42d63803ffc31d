"""Takes a census, the size of each large holder by name, and finds which holders have grown."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpud._memory import heap as kinds
from gpud._memory.survey import Survey
from gpud._system.units import format_bytes

_SMALLEST_BYTES = 64 << 10
#: The least growth between two censuses that counts: of tensors, and of objects of any kind. The
#: second is higher, since a growing log of numbers is normal and takes long to matter.
_TENSOR_BYTES, _OBJECT_BYTES = 1 << 20, 16 << 20
#: Roughly what an object takes besides its data. Tensors and graph nodes are mostly C++.
_OVERHEAD = collections.defaultdict(lambda: 64, {kinds.TENSOR: 400, kinds.NODE: 500})
_MOST_DEPTH = 24
_LRU_CACHE: Any = type(functools.lru_cache(len))


class Entry(NamedTuple):
    parent: str | None
    tensor_bytes: int
    #: The tensors' bytes plus, on the host, those of the Python objects themselves.
    nbytes: int
    graph_bytes: int


@dataclass
class Census:
    entries: dict[str, Entry]
    #: The bytes in containers that have a limit, and so will stop growing.
    bounded: int


def take(survey: Survey, on_gpu: bool, capacity: int) -> Census:
    heap, total = survey.heap, len(survey.heap.kinds)
    tensors, graphs, objects = [0] * total, [0] * total, [0] * total
    for block in survey.blocks:
        if (block.span.device != "cpu") == on_gpu:
            tensors[block.users[0]] += block.span.nbytes
    bounded, capped = 0, set()
    for number in range(total - 1, -1, -1):
        if not on_gpu:
            objects[number] += _OVERHEAD[heap.kinds[number]] + heap.small_bytes.get(number, 0)
        size = tensors[number] + objects[number]
        if heap.kinds[number] == kinds.NODE:
            graphs[number] = size
        if size >= _SMALLEST_BYTES and _will_stop(heap.objects[number], size, capacity):
            bounded += size
            capped.add(number)
        elif (parent := heap.parents[number]) >= 0:
            tensors[parent] += tensors[number]
            objects[parent] += objects[number]
            graphs[parent] += graphs[number]
    entries: dict[str, Entry] = {}
    named: dict[int, tuple[str | None, int]] = {-1: (None, 0)}
    for number, parent in enumerate(heap.parents):
        size = tensors[number] + objects[number]
        if size < _SMALLEST_BYTES or parent not in named or number in capped:
            continue
        above, depth = named[parent]
        if heap.kinds[number] != kinds.NODE and depth < _MOST_DEPTH:
            name = survey.paths.name(number)
            named[number] = (name, depth + 1)
            entry = Entry(above, tensors[number], size, graphs[number])
            if name in entries and parent < 0:
                # Proxies of one type share a name.
                entry = Entry(None, *map(sum, zip(entry[1:], entries[name][1:], strict=True)))
            if name not in entries or parent < 0:
                entries[name] = entry
    return Census(entries, bounded)


def _will_stop(value: Any, size: int, capacity: int) -> bool:
    """Whether `value` is a bounded deque or cache that will be full before the device is."""
    if issubclass(type(value), collections.deque):
        deque: Any = collections.deque
        length, limit = deque.__len__(value), deque.maxlen.__get__(value)
    elif type(value) is _LRU_CACHE:
        _, _, limit, length = _LRU_CACHE.cache_info(value)
    else:
        return False
    return limit is not None and size * limit <= capacity * length


def is_steady(calls: Sequence[int], sizes: Sequence[int], least: int = 1) -> bool:
    """Whether the size rose at each census, and is not levelling off."""
    steps = [b - a for a, b in itertools.pairwise(sizes)]
    rates = [step / (b - a) for step, (a, b) in zip(steps, itertools.pairwise(calls), strict=True)]
    return min(steps) >= least and rates[-1] >= 0.7 * rates[0]


def growing(calls: Sequence[int], censuses: Sequence[Census]) -> dict[str, int]:
    """The innermost holders that have grown steadily, and by how much, the fastest first."""
    last, nothing = censuses[-1].entries, Entry(None, 0, 0, 0)
    grown = {}
    for name in last:
        entries = [census.entries.get(name, nothing) for census in censuses]
        # A name that the first census lacks is a new item. Its container is what grows.
        if entries[0] is not nothing and (
            is_steady(calls, [each.tensor_bytes for each in entries], _TENSOR_BYTES)
            or is_steady(calls, [each.nbytes for each in entries], _OBJECT_BYTES)
        ):
            grown[name] = entries[-1].nbytes - entries[0].nbytes
    outer = {last[name].parent for name in grown}
    # If a container that began empty explains its owner's growth, wait and name the container.
    first, before = censuses[0].entries, censuses[-2].entries
    for name in last.keys() & before.keys() - first.keys():
        if (parent := last[name].parent) in grown and parent in before:
            own, whole = (last[each].nbytes - before[each].nbytes for each in (name, parent))
            outer |= {parent} if own >= 0.9 * whole else set()
    return {name: grown[name] for name in sorted(grown.keys() - outer, key=lambda n: -grown[n])}


def describe(grown: dict[str, int], calls: int, census: Census) -> str:
    findings = []
    for name in itertools.islice(grown, 3):
        entry = census.entries[name]
        rate, size = format_bytes(grown[name] // calls), format_bytes(entry.nbytes)
        findings.append(f"`{name}` gains {rate} a call, and holds {size}")
        if entry.graph_bytes * 2 > entry.nbytes:
            findings[-1] += ", mostly autograd graphs (keep `x.detach()` or `x.item()` instead)"
    return "; ".join(findings)
