"""Makes `learn.cbs.append(cb)` and `model.state_dict()["bias"].zero_()` reach the worker.

A list, dict, set or record of the learner's arrives as an ordinary copy, as does data whose memory
the learner still holds. It is remembered for as long as the user holds it, and a change to it is
sent ahead of the next call. Beyond a few, the copies are checked in bulk.

A copy that is passed back says where it came from, so that the call gets the learner's own object.
A link follows it from then on.
"""

from __future__ import annotations

import collections
import itertools
import operator
import sys
import time
import weakref
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from gpud import _adapters
from gpud._adapters import watches
from gpud._pickling import anatomy
from gpud._remote import cycles, edits, originals, places, views
from gpud._remote.edits import Edit, Step, Write
from gpud._remote.places import Place, Spans
from gpud._remote.protocols import ROOT
from gpud._remote.proxy import Lease, Proxy
from gpud._remote.settled import Settled
from gpud._system.errors import Error

#: Up to this many copies are looked at one by one before every call.
_FEW_COPIES = 64
#: With more, the search for those that have been dropped takes at most this share of the time.
_SHARE_OF_TIME = 0.02
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_LEARNER = Lease(ROOT, None)


@dataclass(eq=False)
class _Batch:
    """The containers of one result."""

    lease: Lease
    #: The places of those that the learner does not hold. A change to one would reach no one.
    lost: set[int]


@dataclass(eq=False)
class _Copy:
    value: Any
    #: The object that it was read from, and how. What a call has returned has no path.
    owner: Lease = _LEARNER
    path: tuple[Step, ...] = ()
    #: For a container: its elements, as the worker has them.
    before: Any = None
    #: The same for its attributes, if it is a record or of a container's subclass.
    fields: dict[str, Any] | None = None
    #: The ids of the containers that it leads to and that lead to it.
    cycle: tuple[int, ...] = ()
    #: For data: its place in the worker, and what notices a write.
    view: views.View | None = None
    watch: watches.Watch | None = None
    #: Whether no call has been made since this copy was read.
    is_fresh: bool = True
    #: For a container that the learner holds: how the worker finds it, and what keeps it there.
    ticket: originals.Ticket | None = None
    batch: _Batch | None = None
    #: Whether it has been passed back, and the worker has yet to say what became of it.
    is_offered: bool = False
    #: The ids of its views, or its own, that have been linked to views of the learner's memory.
    shared: frozenset[int] = frozenset()


def _contents(value: Any) -> Any:
    """The list, dict or set that holds a mutable container's elements, else None."""
    if isinstance(value, list | dict | set | collections.deque):
        return value
    if isinstance(value, collections.UserDict | collections.UserList):
        return value.data
    adapter = _adapters.for_type(type(value))
    return adapter and adapter.elements(value)


def _snapshot(contents: Any) -> Any:
    return dict(contents) if isinstance(contents, dict) else list(contents)


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _difference(now: Any, before: Any) -> tuple[str, Any] | None:
    if isinstance(now, dict):
        if _same(now, before) and _same(now.values(), before.values()):
            return None
        assigned = {k: v for k, v in now.items() if k not in before or before[k] is not v}
        return "update", ([key for key in before if key not in now], assigned)
    if _same(now, before):
        return None
    if isinstance(now, set):
        return "update", (set(before) - now, now - set(before))
    if _same(list(now)[: len(before)], before):
        return "extend", list(now)[len(before) :]
    places = {id(each): at for at, each in enumerate(before) if type(each) not in _SCALARS}
    recipe = [(True, places[id(each)]) if id(each) in places else (False, each) for each in now]
    return "rearrange", (len(before), recipe)


def _has_changed(copy: _Copy) -> bool:
    if copy.watch is not None:
        return copy.watch.has_changed(copy.value)
    return bool(_edit_of(copy) or _edit_of_fields(copy))


def _edit_of(copy: _Copy) -> tuple[str, Any] | None:
    return None if copy.before is None else _difference(_contents(copy.value), copy.before)


def _edit_of_fields(copy: _Copy) -> tuple[str, Any] | None:
    found = copy.fields is not None and _difference(anatomy.attributes(copy.value), copy.fields)
    return ("fields", found[1]) if found else None


def _have_new_fields(copies: list[_Copy]) -> list[bool]:
    return [_edit_of_fields(each) is not None for each in copies]


def _is_held(copy: _Copy, is_linked: bool) -> bool:
    # Lists and dicts allow no weak references, so count: `copy` and the argument make two.
    if sys.getrefcount(copy.value) > 2 + is_linked:
        return True
    return copy.watch is not None and copy.watch.has_aliases(copy.value)


def _watches(library: str | None, values: list[Any]) -> list[watches.Watch | None]:
    if library is not None:
        return list(views.module(library).watch(values))
    return [watches.plain(each) for each in values]


def _place(copy: _Copy) -> object:
    """The same for the copies of tied weights, which change together and need one write."""
    library = views.library_of(copy.value)
    owner = copy.value if library is None else views.module(library).locate(copy.value)[0]
    return id(owner), copy.view and (copy.view.token, copy.view.layout)


def _write(copy: _Copy, is_linked: bool) -> Write | Error:
    """The change to a copy of data, or why it cannot be sent."""
    assert copy.watch is not None
    assert copy.view is not None
    value, checksum = copy.value, copy.watch.checksum if copy.view.layout else None
    is_rebuilt = copy.watch.is_rebuilt(value)
    copy.watch.reset(value)
    what = edits.describe(copy.path, value)
    if is_rebuilt:
        return Error(
            f"you gave a copy of {what} another shape or other memory",
            "the worker's value is as it was; change it with gpud.apply, or clone() it first",
        )
    if checksum is None and not copy.is_fresh:
        return Error(
            f"you changed a copy of {what} from before an earlier call",
            "the worker's value is as it was; read it again to change it, or copy it first",
        )
    if copy.view.library is not None:
        value = views.module(copy.view.library).sendable(value)
    return Write(value, copy.view, checksum, is_linked)


class ReadCopies:
    """The copies that have been read from one learner. Its connection's lock guards them."""

    def __init__(self, linked: Container[int]) -> None:
        """`linked` has the ids of the objects that have links to this learner."""
        self._linked = linked
        #: Containers come before the containers in them.
        self._copies: list[_Copy] = []
        #: Those whose originals the worker can find, by the value's id.
        self._known: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()
        #: By serial, each that is being passed back, and the id of its value or of a view of that.
        self._offered: dict[int, tuple[weakref.ref[_Copy], int]] = {}
        #: The copies by each id in their `shared`.
        self._sharing: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self.spans: Spans[_Copy] = Spans(lambda copy: places.layout_of(copy.value))
        #: The memory that the learner still holds. A write to any other would reach no one.
        self._alive: set[views.Token] = set()
        self._batches: weakref.WeakValueDictionary[int, _Batch] = weakref.WeakValueDictionary()
        #: From the last news, which comes before its call's result.
        self._lost: dict[int, list[int]] = {}
        #: Each with the leases that keep its target in the worker.
        self._unsent: list[tuple[Edit, object]] = []
        #: The first this many copies are checked in bulk, by `_settled`.
        self._settled_count = 0
        self._settled = Settled()
        #: When all copies are next looked at one by one.
        self._due = 0.0

    def __bool__(self) -> bool:
        return bool(self._copies)

    def take_news(self, news: views.News) -> None:
        self._alive.update(news[0])
        self._alive.difference_update(news[1])
        self._lost = news[3]
        for key, lost in self._lost.items():
            if (batch := self._batches.get(key)) is not None:
                batch.lost.update(lost)
        linked = set()
        for serial, outcome in news[2].items():
            reference, key = self._offered.pop(serial, (lambda: None, 0))
            if (copy := reference()) is None:
                continue
            copy.is_offered &= key != id(copy.value)
            if outcome == views.OWN:
                linked.add(copy)
            elif outcome == views.SHARED:
                copy.shared = frozenset((key, *filter(self._linked.__contains__, copy.shared)))
                self._sharing[key] = copy
        if linked:
            self._unsettle()
            self._copies = [each for each in self._copies if each not in linked]
        for copy in linked:
            self.spans.discard(copy)
            if copy.watch is not None and copy.view is not None:
                copy.watch.end(copy.value, is_writable=bool(copy.view.layout))

    def take_written(self, values: Iterable[Any]) -> None:
        """For linked values that a call has changed: what the learner has already is no edit."""
        written = map(self._sharing.get, map(id, values)) if self._sharing else ()
        if tokens := {each.view.token for each in written if each and each.view}:
            self._unsettle()
            for copy in self._copies:
                watch = copy.watch if copy.view and copy.view.token in tokens else None
                if watch and watch.has_changed(copy.value) and not watch.is_rebuilt(copy.value):
                    watch.reset(copy.value)

    def knows(self, value: object) -> bool:
        return id(value) in self._known

    def offer(self, value: object) -> tuple[int, object, Place | None] | None:
        """For a copy that is being passed back: a serial, where it came from, and its layout."""
        if (copy := self._known.get(id(value))) is None or self._is_orphan(copy):
            return None
        copy.is_offered, place = True, self._place(value, copy) if copy.view else None
        return self._serial(value, copy), copy.view or copy.ticket, place

    def cycle_of(self, value: object) -> list[Any]:
        """The copies that this one leads to and that lead to it."""
        copy = self._known.get(id(value))
        if copy is None or self._is_orphan(copy):
            return []
        found = (e for e in map(self._known.get, copy.cycle) if e and e.cycle is copy.cycle)
        return [each.value for each in found if not self._is_orphan(each)]

    def offer_view(self, view: Any, start: int, end: int) -> tuple[int, object, Place] | None:
        """The same for an array with these bounds, if it lies on a copy."""
        copy = self.spans.around(start, end)
        if copy is None or self._is_orphan(copy) or (place := self._place(view, copy)) is None:
            return None
        return self._serial(view, copy), copy.view, place

    def _serial(self, value: object, copy: _Copy) -> int:
        self._sharing.pop(id(value), None)
        copy.shared -= {id(value)}
        self._offered[serial := next(self._serials)] = weakref.ref(copy), id(value)
        return serial

    def _place(self, view: Any, copy: _Copy) -> Place | None:
        is_rebuilt = copy.watch is not None and copy.watch.is_rebuilt(copy.value)
        return None if is_rebuilt else Place.of(view, copy.value)

    def _is_awaited(self, copy: _Copy) -> bool:
        """Whether its link may be taking its changes to the original, as for a submitted call."""
        return copy.is_offered and id(copy.value) in self._linked

    def follow_containers(
        self,
        release: Callable[[int, int], None],
        key: int,
        containers: list[Any],
        groups: list[list[Any]],
    ) -> None:
        """Notes which of a result's containers the worker keeps in the batch with this key.

        Each of the `groups` is a cycle of them.
        """
        if len(lost := set(self._lost.pop(key, ()))) == len(containers):
            return
        self._batches[key] = batch = _Batch(Lease(key, release, 1), lost)
        seen = set()
        for at, value in enumerate(containers):
            if not (at in lost or id(value) in self._known or id(value) in self._linked):
                self._known[id(value)] = copy = _Copy(value, ticket=(key, at), batch=batch)
                self._copies.append(copy)
                # A `UserList` and its `data` have the same elements, and need one edit.
                if (contents := _contents(value)) is not None and id(contents) not in seen:
                    seen.add(id(contents))
                    copy.before = _snapshot(contents)
                if type(value) not in anatomy.CONTAINERS:
                    copy.fields = anatomy.attributes(value)
        for cycle in (tuple(map(id, group)) for group in groups):
            for copy in filter(None, map(self._known.get, cycle)):
                copy.cycle = cycle

    def follow_views(self, found: list[tuple[Any, views.View]]) -> None:
        """Follows the data of a result, as it arrives."""
        by_library = collections.defaultdict(list)
        for value, view in found:
            if view.token in self._alive:
                by_library[views.library_of(value)].append(_Copy(value, view=view))
        for library, copies in by_library.items():
            made = _watches(library, [copy.value for copy in copies])
            for copy, watch in zip(copies, made, strict=True):
                if watch is not None:
                    copy.watch, self._known[id(copy.value)] = watch, copy
                    self.spans.add(copy)
                    self._copies.append(copy)

    def follow(self, value: object, owner: Lease, path: tuple[Step, ...]) -> None:
        """Notes the path to each part of a value, for a worker that does not know its ticket."""
        pending = collections.deque([(value, path)])
        seen: set[int] = set()
        while pending:
            each, path = pending.popleft()
            if type(each) in _SCALARS or isinstance(each, Proxy) or id(each) in seen:
                continue
            seen.add(id(each))
            if (copy := self._known.get(id(each))) is not None:
                copy.owner, copy.path = owner, path
                if copy.view is None and (contents := _contents(each)) is not None:
                    copy.before = _snapshot(contents)
            elif id(each) in self._linked:
                continue
            members = each if isinstance(each, tuple) else _contents(each)
            if members is not None and not isinstance(members, set):
                pairs = members.items() if isinstance(members, dict) else enumerate(members)
                pending.extend(
                    (v, (*path, ("item", k))) for k, v in pairs if type(v) not in _SCALARS
                )

    def take_edits(self) -> list[tuple[Edit, object]]:
        """The changes since last time, elements before the containers that may have moved them."""
        if not self._copies and not self._unsent:
            return []
        began = time.perf_counter()
        if began >= self._due or self._settled.has_changed():
            self._unsettle()
        is_thorough = not self._settled_count
        refusals = self._collect_writes()
        refusals += self._collect_edits()
        self._forget_from(self._settled_count)
        if len(self._copies) > _FEW_COPIES:
            self._settle()
            if is_thorough:
                self._due = began + (time.perf_counter() - began) / _SHARE_OF_TIME
        if refusals:
            raise refusals[0]
        found, self._unsent = self._unsent, []
        return found

    def put_back(self, unsent: list[tuple[Edit, object]]) -> None:
        self._unsent = unsent + self._unsent

    def forget_dropped(self) -> None:
        """Lets go of the unchanged copies that no one else holds, and of the proxies in them."""
        self._unsettle()
        self._forget_from(0)
        # The worker never hears of a message that could not be pickled.
        self._offered = {key: each for key, each in self._offered.items() if each[0]()}

    def _is_orphan(self, copy: _Copy) -> bool:
        if copy.batch is not None and copy.ticket is not None:
            return copy.ticket[1] in copy.batch.lost
        return copy.view is not None and copy.view.token not in self._alive

    def _collect_writes(self) -> list[Error]:
        refusals, sent = [], set()
        for copy in itertools.filterfalse(self._is_awaited, self._copies[self._settled_count :]):
            if copy.watch is not None and not self._is_orphan(copy) and _has_changed(copy):
                is_linked = any(each in self._linked for each in copy.shared)
                if isinstance(write := _write(copy, is_linked), Error):
                    refusals.append(write)
                elif (place := _place(copy)) not in sent:
                    sent.add(place)
                    edit = Edit(copy.owner.key, copy.path, "overwrite", write)
                    self._unsent.append((edit, copy.owner))
            copy.is_fresh = False
        return refusals

    def _collect_edits(self) -> list[Error]:
        found: list[tuple[_Copy, tuple[str, Any]]] = []
        rearranged = []
        for copy in reversed(self._copies[self._settled_count :]):
            if self._is_awaited(copy) or self._is_orphan(copy):
                continue
            if how := _edit_of_fields(copy):
                found.append((copy, how))
                copy.fields = anatomy.attributes(copy.value)
            if how := _edit_of(copy):
                found.append((copy, how))
                copy.before = _snapshot(_contents(copy.value))
                rearranged += [copy] if how[0] == "rearrange" and copy.path else []
        refusals = []
        rounds = edits.rounds([(copy.value, how[1]) for copy, how in found], self._linked)
        for (copy, how), number in zip(found, rounds, strict=True):
            if number is None:
                refusals.append(edits.put_inside_itself(copy.path, copy.value))
            else:
                edit = Edit(copy.owner.key, copy.path, *how, copy.ticket, number)
                self._unsent.append((edit, (copy.owner, copy.batch)))
        for copy in rearranged:
            self._refollow(copy)
        return refusals

    def _dropped_cycles(self, copies: Iterable[_Copy]) -> set[int]:
        """The ids of the values that only their cycles hold."""
        by_id = {id(each.value): each for each in copies if each.cycle}

        def holders(value: object) -> tuple[object, ...]:
            copy = by_id.get(id(value))
            return (value,) if copy is None else (value, copy.before, copy.fields)

        values = (each.value for each in by_id.values())
        return by_id.keys() & cycles.unheld(values, by_id, holders) if by_id else set()

    def _forget_from(self, start: int) -> None:
        # Containers first, since one that has been dropped still holds its data.
        pending = collections.deque(sorted(self._copies[start:], key=lambda c: c.view is not None))
        del self._copies[start:]
        dropped = self._dropped_cycles(pending)
        while pending:
            copy = pending.popleft()
            key = id(copy.value)
            is_held = key not in dropped and _is_held(copy, key in self._linked)
            if not self._is_orphan(copy) and (is_held or _has_changed(copy)):
                self._copies.append(copy)
            else:
                self.spans.discard(copy)

    def _settle(self) -> None:
        for copy in self._copies[self._settled_count :]:
            if copy.watch is not None:
                self._settled.add_probe(copy.watch.probe(copy.value))
            elif copy.before is not None:
                self._settled.add(_contents(copy.value), copy.before)
            if copy.fields is not None:
                self._settled.add_probe((_have_new_fields, copy, False))
        self._settled_count = len(self._copies)

    def _unsettle(self) -> None:
        if self._settled_count:
            self._settled_count, self._settled = 0, Settled()

    def _refollow(self, copy: _Copy) -> None:
        """Follows a list anew once its elements have moved."""
        self._unsettle()
        owner, path = copy.owner, copy.path
        for each in self._copies:
            if each.owner is owner and each.path[: len(path)] == path:
                each.owner, each.path = _LEARNER, ()
        self.follow(copy.value, owner, path)
