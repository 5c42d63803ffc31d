"""Sends an object that has no link as what the other side has of it already.

A view of a linked array becomes the same view of that array's copy. A copy that was read from the
learner becomes the learner's own object again, and a view of such a copy a view of that. Only the
worker can tell whether a copy is out of date, so its values travel too, and stand if it is.
"""

from __future__ import annotations

import operator
import weakref
from typing import TYPE_CHECKING, Any

from gpud import _adapters
from gpud._adapters import Recipe, backing
from gpud._adapters.protocols import loading
from gpud._links import kinds
from gpud._links.digests import digest
from gpud._links.kinds import Way
from gpud._links.link import Link
from gpud._pickling import anatomy
from gpud._pickling.pickling import Pickler, dumps
from gpud._remote import originals, places, views
from gpud._remote.places import Place
from gpud._remote.read_copies import ReadCopies
from gpud._system.errors import Conflict

if TYPE_CHECKING:
    from gpud._links.table import Links

#: By id, the arrays that have just been made on memory which is followed anyway.
_derived: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _ByValue:
    """Pickles as a list of the objects themselves, and not of what stands for them."""

    def __init__(self, objects: list[Any], open_ids: set[int], is_end: bool = False) -> None:
        self._objects, self._open, self._is_end = objects, open_ids, is_end

    def _gpud_reduce_(self, pickler: Pickler) -> tuple[Any, ...]:
        if self._is_end:
            self._open.difference_update(map(id, self._objects))
            return tuple, ()
        self._open.update(map(id, self._objects))
        return operator.getitem, ((self._objects, _ByValue(self._objects, self._open, True)), 0)


class Placer:
    """Serves one pickler."""

    def __init__(self, links: Links, copies: ReadCopies | None, is_call: bool) -> None:
        """In a client's call, the worker has all changes to the linked arrays by then."""
        self._links, self._copies, self._is_call = links, copies or None, is_call
        #: By id, each object that has been looked at, and what stands for it.
        self._found: dict[int, tuple[object, Recipe | None]] = {}
        self._open: set[int] = set()
        #: By id, how to make the views whose values need not travel.
        self.bare: dict[int, Any] = {}

    def find(self, obj: Any) -> Recipe | None:
        """A persistent id for the object, if it needs one."""
        if (found := self._found.get(id(obj))) is not None:
            return None if id(obj) in self._open else found[1]
        recipe = None
        if self._copies is not None and (cycle := self._copies.cycle_of(obj)):
            offers = list(map(self._copies.offer, cycle))
            whole = Recipe(_cycle_passed_back, (_ByValue(cycle, self._open), offers))
            for at, each in enumerate(cycle):
                self._found[id(each)] = each, Recipe(operator.getitem, (whole, at))
            return self._found[id(obj)][1]
        if self._copies is not None and (offer := self._copies.offer(obj)) is not None:
            recipe = Recipe(_passed_back, (self._by_value(obj), True, *offer))
        elif kinds.of(type(obj)).array is None:
            return None
        elif (layout := places.layout_of(obj)) is not None:
            recipe = self._as_view(obj, *layout.bounds())
        self._found[id(obj)] = obj, recipe
        return recipe

    def _by_value(self, obj: object) -> Recipe:
        return Recipe(operator.getitem, (_ByValue([obj], self._open), 0))

    def _as_view(self, obj: Any, start: int, end: int) -> Recipe | None:
        links, values = self._links, self._by_value(obj)
        # It may have been given other memory since it was linked.
        for each in backing.of(obj).beneath(obj):
            if (link := links.by_id.get(id(each))) is not None and link.kind.array is not None:
                links.spans.add(link)
        if (link := links.spans.around(start, end)) and (place := Place.of(obj, link.obj)):
            # Only an original's copy is sure to be laid out as it is.
            if self._is_call and link.number > 0 and places.module_of(obj).is_bare(obj):
                self.bare[id(obj)] = _view, (link.obj, place)
                return None
            return Recipe(_view, (link.obj, place, values))
        offer = self._copies.offer_view(obj, start, end) if self._copies is not None else None
        return offer and Recipe(_passed_back, (values, False, *offer))


def note_derived(new: list[Link]) -> None:
    for link in new if _derived else ():
        link.is_derived = _derived.pop(id(link.obj), None) is not None


def _view(base: Any, place: Place, copy: Any = None) -> Any:
    if (view := place.on(base)) is None and copy is None:
        raise Conflict(
            "the learner has laid out its copy of an array otherwise, and cannot make your view",
            "pass a copy of the view, such as view.clone()",
        )
    return copy if view is None else _in_place_of(copy, view)


def _in_place_of(copy: Any, view: Any) -> Any:
    module = places.module_of(view)
    made = view if copy is None or module.is_bare(copy) else module.move_onto(copy, view)
    _derived[id(made)] = made
    return made


def _passed_back(copy: Any, is_whole: bool, serial: int, origin: Any, place: Place | None) -> Any:
    """In a worker: what a call gets for a copy that was read from here, or for a view of one."""
    find = views.find_object if type(origin) is views.View else originals.find
    if is_whole and (own := find(origin)) is not None and _are_alike(copy, own, {}):
        outcome, value = views.OWN, own
    elif place is not None and (view := _current_view(copy, origin, place)) is not None:
        outcome, value = views.SHARED, _in_place_of(copy, view)
    else:
        outcome, value = views.SEPARATE, copy
    receiver: Any = loading.receiver
    receiver.side.call.passed_back[serial] = outcome, value
    return value


def _cycle_passed_back(copies: list[Any], offers: list[Any]) -> list[Any]:
    """The same for containers that lead to each other. The call gets all originals, or none."""
    own = [originals.find(ticket) for _, ticket, _ in offers]
    by_copy = dict(zip(map(id, copies), own, strict=True))
    is_own = all(_are_alike(each, by_copy[id(each)], by_copy) for each in copies)
    outcome, values = (views.OWN, own) if is_own else (views.SEPARATE, copies)
    receiver: Any = loading.receiver
    for (serial, *_), value in zip(offers, values, strict=True):
        receiver.side.call.passed_back[serial] = outcome, value
    return values


def _current_view(copy: Any, origin: views.View, place: Place) -> Any:
    """The same view of the learner's memory, if that still has these values."""
    try:
        base = views.find(origin)
    except views.Unknown:
        return None
    view = None if base is None else place.on(base)
    is_current = view is not None and places.module_of(view).have_same_values(copy, view)
    return view if is_current else None


def _are_alike(copy: Any, own: Any, by_copy: dict[int, Any]) -> bool:
    """The parts of the copy that can change have been replaced by the learner's, if they could.

    `by_copy` has the originals of those in its cycle, by the id of each copy.
    """
    kind, adapter = kinds.of(type(own)), _adapters.for_type(type(own))
    if type(copy) is not type(own):
        return adapter is not None and adapter.is_sent_as(own, copy)
    if kind.way in (Way.OPEN, Way.FRAME):
        if kind.base is set:
            return bool(set.__eq__({by_copy.get(id(e), e) for e in set.__iter__(copy)}, own))
        mine, theirs = anatomy.attributes(copy), anatomy.attributes(own)
        return (
            mine.keys() == theirs.keys()
            and all(_are_same(each, theirs[name], by_copy) for name, each in mine.items())
            and _are_all_same(_members(copy), _members(own), by_copy)
        )
    if kind.array is None:
        if adapter is not None and (before := adapter.snapshot(copy)) is not None:
            return adapter.edit_since(own, before) is None
    elif places.layout_of(own) and places.layout_of(copy):
        module = places.module_of(own)
        return bool(module.have_same_fields(copy, own) and module.have_same_values(copy, own))
    return digest(copy, {}) == digest(own, {}) is not None


def _members(obj: Any) -> list[Any]:
    return list(tuple.__iter__(obj)) if isinstance(obj, tuple) else anatomy.members(obj)


def _are_all_same(some: Any, others: Any, by_copy: dict[int, Any]) -> bool:
    pairs = zip(some, others, strict=True)
    return len(some) == len(others) and all(_are_same(*pair, by_copy) for pair in pairs)


def _are_same(one: Any, other: Any, by_copy: dict[int, Any]) -> bool:
    """Whether no program could tell one from the other, but by `is` on a constant."""
    one = by_copy.get(id(one), one)
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is int or type(one) is str or (type(one) is float and one and one == other):
        return bool(one == other)
    if isinstance(one, frozenset):
        return bool(one == other)
    if (way := kinds.of(type(one)).way) is Way.FRAME:
        return _are_all_same(anatomy.referents(one), anatomy.referents(other), by_copy)
    return way is Way.CONSTANT and dumps(one) == dumps(other)
