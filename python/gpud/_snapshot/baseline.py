"""Tells a worker which of the objects in its fork server's modules it may have changed.

A worker and its trial worker mostly come from one fork server, and so begin with the very same
objects. The server lists them once. A parking then outlines only those that either has changed.

The server holds all that the listed objects refer to, so no address in the list is used again.
Everything is outlined after a cold start, or if the two workers have different servers.
"""

from __future__ import annotations

import array
import collections
import itertools
import os
import threading
import types
import weakref
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._mirror import watch
from gpud._pickling import anatomy, caches, standard
from gpud._snapshot import outline, records
from gpud._snapshot.modules import WHOLE, Modules, Namespace, reduced_of
from gpud._snapshot.outline import ABSENT, Common, Pair, Path
from gpud._system import origins

_FROZEN = (tuple, types.MethodType, types.BuiltinFunctionType, types.ModuleType, weakref.ref)
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__")


class Drift(NamedTuple):
    """How a process has moved on from a baseline, whose objects are known by their numbers."""

    token: bytes = b""
    #: Those that may have other entries now.
    changed: frozenset[int] = frozenset()
    #: Those that have another label, or that their path no longer leads to.
    loose: frozenset[int] = frozenset()


class Baseline:
    """The objects that an outline of the libraries would show, each with its path and its parts."""

    def __init__(self, view: Modules) -> None:
        self._token = os.urandom(16)
        self._pairs = [Pair(view.root(), 0, None, ())]
        self._labels: list[Any] = [None]
        self._by_id: dict[int, Pair] = {}
        #: For each object, the number of the first whose path leads through it, and how many do.
        self._first_child, self._child_count = array.array("I", [0]), array.array("I", [0])
        #: For each reference, the number of its holder and the id of what is held.
        self._holders, self._held = array.array("I"), array.array("Q")
        self._records: dict[tuple[records.Read, bool], records.Record] = {}
        #: The objects whose parts do not show all of their label, and all of their entries.
        self._opaque: list[int] = []
        self._unrecorded = {0}
        self._walk(view)
        for record in self._records.values():
            record.take()
        #: The user's modules, such as a `sitecustomize`. They are always compared in full.
        self._users = [p.number for p in self._children(0) if origins.is_users(p.obj.variables)]

    def _walk(self, view: Modules) -> None:
        pending = collections.deque(self._pairs)
        parts_of: dict[int, Any] = {}
        # Most labels and steps occur many times.
        once = {}.setdefault  # type: ignore[var-annotated]

        def visit(value: Any, parent: Pair, steps: Path) -> None:
            self._holders.append(parent.number)
            self._held.append(key := id(value))
            if key in self._by_id:
                return
            if (parts := parts_of.get(key)) is None and (fixed := view.fixed(value)) is not None:
                parts = parts_of[key] = fixed[1]
                self._record_fixed(value)
            if parts is None:
                self._by_id[key] = pair = Pair(value, len(self._pairs), parent, once(steps, steps))
                self._pairs.append(pair)
                self._labels.append(once(label := view.label(value), label))
                self._first_child.append(0)
                self._child_count.append(0)
                pending.append(pair)
            elif len(steps) <= outline.DEEPEST_PARTS:
                for at, part in enumerate(parts):
                    if type(part) not in anatomy.ATOMS:
                        visit(part, parent, (*steps, at))

        for pair in outline.in_order(pending):
            entries = view.entries(pair.obj) if pair.number else pair.obj
            self._record(pair, entries)
            first = self._first_child[pair.number] = len(self._pairs)
            for key, value in (entries or {}).items():
                if type(value) not in anatomy.ATOMS:
                    visit(value, pair, (key,))
            self._child_count[pair.number] = len(self._pairs) - first

    def _children(self, number: int) -> list[Pair]:
        first = self._first_child[number]
        return self._pairs[first : first + self._child_count[number]]

    def _want(self, read: records.Read, obj: Any, owner: Any) -> None:
        if (how := (read, records.shows_in_bytes(obj, obj is owner))) not in self._records:
            self._records[how] = records.Record(*how)
        self._records[how].add(obj, owner)

    def _record_fixed(self, value: Any) -> None:
        if type(value) is types.FunctionType:
            self._record_function(value)
        elif caches.is_cached_function(value):
            self._want(records.items, value.__dict__, value)
        elif type(value) is weakref.ref:
            # Its label names the class of its target, which therefore has to stay.
            self._want(records.referents, (value(),), value)
        elif not issubclass(type(value), _FROZEN):
            self._want(records.referents, value, value)

    def _record_function(self, function: Any) -> None:
        self._want(records.items, function.__dict__, function)
        self._want(records.referents, function, function)
        if function.__kwdefaults__ is not None:
            self._want(records.items, function.__kwdefaults__, function)

    def _record(self, pair: Pair, entries: dict[Any, Any] | None) -> None:
        cls = type(obj := pair.obj)
        if cls is Namespace:
            self._want(records.items, obj.variables, obj)
        elif cls is types.FunctionType:
            self._record_function(obj)
        elif issubclass(cls, type):
            if entries is not None:
                self._want(records.items, watch.dict_of(vars(obj)), obj)
                self._want(records.names, obj, obj)
        elif cls is types.CellType or (_shows_its_parts(obj) and WHOLE not in (entries or ())):
            if issubclass(cls, dict):
                self._want(records.items, obj, obj)
            if cls is not dict:
                self._want(records.referents, obj, obj)
        elif entries is not None:
            self._unrecorded.add(pair.number)
        elif _label_may_change(obj):
            self._opaque.append(pair.number)

    def drift(self, view: Modules) -> Drift:
        touched = {key for record in self._records.values() for key in record.changed()}
        changed = {self._by_id[key].number for key in touched if key in self._by_id}
        changed |= self._unrecorded | self._holders_of(touched - self._by_id.keys())
        pairs, labels = self._pairs, self._labels
        loose = [
            n for n in (*changed, *self._opaque) if n and view.label(pairs[n].obj) != labels[n]
        ]
        loose += self._users
        for number in filter(self._child_count.__getitem__, changed):
            entries = (view.entries(pairs[number].obj) if number else view.root()) or {}
            for child in self._children(number):
                key, *positions = child.steps
                if view.part(entries.get(key, ABSENT), positions) is not child.obj:
                    loose.append(child.number)
        found: set[int] = set()
        for number in loose:
            if number not in found:
                found.add(number)
                loose += (child.number for child in self._children(number))
        changed |= self._holders_of({id(pairs[number].obj) for number in found})
        return Drift(self._token, frozenset(changed), frozenset(found))

    def _holders_of(self, ids: set[int]) -> set[int]:
        return set(itertools.compress(self._holders, map(ids.__contains__, self._held)))

    def common(self, one: Drift, other: Drift) -> Common:
        loose, pairs = one.loose | other.loose, self._by_id.copy()
        for number in loose:
            del pairs[id(self._pairs[number].obj)]
        changed = sorted((one.changed | other.changed) - loose - {0})
        return Common(pairs, self._labels, [self._pairs[number] for number in changed])


def _shows_its_parts(obj: Any) -> bool:
    """Whether any change to it shows in the list of what it refers to."""
    cls = type(obj)
    if not anatomy.is_transparent(cls) or issubclass(cls, threading.local):
        return False
    # With an empty slot, the list would not show which slot has a value.
    slots = anatomy.layout(cls).slots
    return not slots or len(anatomy.slots(obj)) == len(slots)


def _label_may_change(obj: Any) -> bool:
    """For an object with native state. Its label is mostly a checksum of its pickle."""
    cls = type(obj)
    is_read = standard.is_file(obj) or _adapters.summary(obj, is_exact=False) is not None
    if is_read or caches.is_cached_function(obj):
        return True
    is_value = anatomy.hashes_by_value(cls) or hasattr(cls, "__get__")
    if is_value and not anatomy.is_written_in_python(cls):
        return False
    if (reduced := reduced_of(obj)) is None:
        return any(name in vars(base) for base in cls.__mro__[:-1] for name in _PICKLING)
    return type(reduced) is not str


_inherited: Baseline | None = None


def make(preloaded: list[str]) -> None:
    """In a fork server, once it has made its imports."""
    global _inherited
    view = Modules()
    # The user's own module may hold a data set, and listing that would gain nothing.
    if not any(origins.is_users(view.namespaces.get(name, {})) for name in preloaded):
        _inherited = Baseline(view)


def drift(view: Modules) -> Drift:
    return Drift() if _inherited is None else _inherited.drift(view)


def common(one: Drift, other: Drift) -> Common:
    """What two processes have in common. That is nothing unless they have one fork server."""
    if _inherited is None or one.token != other.token:
        return Common({}, [None], [])
    return _inherited.common(one, other)
