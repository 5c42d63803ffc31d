"""Defines what the two sides tell each other about links, and how a pickle refers to one."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpud._adapters import Adapter, Recipe, active, same
from gpud._links import absent, addresses, kinds
from gpud._links.changes import Change
from gpud._links.kinds import Way
from gpud._links.link import MISSING, Link
from gpud._links.placing import Placer
from gpud._links.table import Difference, Links
from gpud._pickling import anatomy
from gpud._pickling.pickling import Pickler
from gpud._pickling.way import Optional
from gpud._remote.read_copies import ReadCopies

#: How a client's value for a global comes: for the first time, as a change, or by `gpud.push`.
#: Or it is a built-in, for which the worker has a stand-in.
FIRST, CHANGED, PUSHED, BUILT_IN = range(4)


class NewLinks(NamedTuple):
    """It ends a message, so `objects` are the very ones that the rest of the message holds."""

    numbers: range
    objects: list[Any]
    roles: bytes

    @classmethod
    def of(cls, links: list[Link], first: int, step: int) -> NewLinks:
        numbers = range(first, first + step * len(links), step)
        for number, link in zip(numbers, links, strict=True):
            link.number = number
        objects, roles = [each.obj for each in links], bytes(each.role for each in links)
        return cls(numbers, objects, roles)

    def adopt(self, table: Links) -> list[Link]:
        found = []
        for number, obj, role in zip(self.numbers, self.objects, self.roles, strict=True):
            # Such as a logger, which pickles by name and so is not copied each time.
            if id(obj) not in table.by_id:
                found.append(link := Link(obj, kinds.of(type(obj)), role))
                link.number = number
                link.note_parts()
                table.add((link,))
        return found


class Tail(NamedTuple):
    """What a client adds to a message."""

    serial: int
    #: Its changes to the models among a call's arguments.
    late_changes: list[Change]
    new: NewLinks
    #: The links of those models.
    given: list[int]
    #: The links of the models that the message's globals lead to.
    followed: list[int]
    #: Random generators that calls beside this one have too, each with a seed of its own.
    reseeded: list[tuple[Any, int]]
    #: The globals to bring back after the call, and whether only if they are data.
    #: None if nothing at all is to come back.
    pulled: tuple[list[str], bool] | None


class WriteBack(NamedTuple):
    """What a call has changed."""

    changes: list[Change]
    #: Whole states, which replace the client's own.
    pulled: list[Change]
    globals: dict[str, Any]
    #: A class or a table, a name and a value.
    members: list[tuple[Any, Any, Any]]
    new: NewLinks
    #: Why a change is missing, for each that is.
    missing: list[str]
    #: The links whose changes lack values that the client has sent.
    refused: Sequence[int] = ()


class Report(NamedTuple):
    """The worker's last word on a call. It holds no object of the user's, so it always loads."""

    #: The serials of the messages that it has loaded.
    loaded: list[int]
    #: The links that it has dropped, and those that the `WriteBack` changes or makes.
    dropped: list[int]
    touched: list[int]
    #: Why its changes could not be sent.
    failure: str | None
    #: The globals that have become its own, and those that it would need to be sent again.
    own: Sequence[str] = ()
    forgotten: Sequence[str] = ()
    #: The globals that it has from an earlier connection of this client.
    known: Sequence[str] = ()
    #: How to name each model that it has begun to change.
    trained: Sequence[str] = ()
    #: The links of those models' optimisers, and of trained weights that have got a gradient.
    optimizers: Sequence[int] = ()
    gradients: Sequence[int] = ()
    #: Those of the weights that the two sides have alike again.
    fresh: Sequence[int] = ()
    #: Those that the result refers to.
    returned: Sequence[int] = ()
    #: Those of the arrays of the models that it has begun to change.
    outdated: Sequence[int] = ()


class Later:
    """Pickles as what a function returns once the pickler has come this far."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make

    def _gpud_reduce_(self, pickler: Pickler) -> tuple[Any, ...]:
        return same, (self._make(),)


def weakly(pickler: Pickler) -> Pickler:
    """For a `Later` that needs its own pickler, which must not be in a cycle.

    It would keep the objects until a collection, and CPython can crash in one that frees a buffer.
    """
    found: Pickler = weakref.proxy(pickler)
    return found


class References:
    """Has a pickler write linked objects as their numbers."""

    def __init__(self, links: Links, otherwise: Callable[[Any], object] | None = None) -> None:
        """`otherwise` may give an object to pickle in place of one that has no link."""
        self._links, self._by_id, self._otherwise = links, links.by_id, otherwise
        self._whole: object = MISSING
        #: In a client: the copies that it has read, and whether the message is a call.
        self.copies: ReadCopies | None = None
        self.is_call = False
        self._tracers: list[Adapter] = []

    def install(self, pickler: Pickler) -> None:
        self._whole = MISSING
        if self._by_id or self._otherwise or self.copies:
            self._placer = Placer(self._links, self.copies, self.is_call)
            views = self._placer.bare
            self._tracers = [
                each for each in active() if pickler.keep_devices and each.is_tracing()
            ]
            pickler.referenced, pickler.refer = views, lambda obj: views[id(obj)]
            pickler.find_linked = lambda number: addresses.linked(number, self._by_id)
            pickler.persistent_id = self._find  # type: ignore[method-assign]

    def _find(self, obj: Any) -> object:
        if type(obj) in anatomy.ATOMS:
            return None
        if obj is self._whole:
            return None
        link = self._by_id.get(id(obj))
        # The pickler checks only the arrays that it copies.
        for tracer in self._tracers:
            for each in [e.obj for e in self._links.reach([obj])] if link else [obj]:
                tracer.check_untraced(each)
        if link is None:
            return (self._otherwise and self._otherwise(obj)) or self._placer.find(obj)
        return None if link.kind.way is Way.STAND_IN else link.number

    def whole(self, change: Change) -> Change:
        """A change whose content is pickled by value, although it is the linked object."""

        def begin() -> object:
            self._whole = change.content
            return change.content

        def end() -> None:
            self._whole = MISSING

        change = addresses.in_change(change, self._by_id)
        content = Recipe(operator.getitem, ((Later(begin), Later(end)), 0))
        return change if change.content is None else change._replace(content=content)


def resolver(links: Links) -> Callable[[Any], object]:
    """Loads what `References` has written."""
    return lambda found: links.by_number[found].obj if type(found) is int else found


def without_unsendable(difference: Difference, why: Callable[[object], object]) -> Change:
    """A change without the values for which `why` gives a reason.

    An attribute that was None stays so, since it is typically a file that is opened at first use.
    """

    def convert(value: object) -> object:
        reason = type(value) not in anatomy.ATOMS and value is not MISSING and why(value)
        return absent.for_unsendable(value, reason) if reason else value

    change, before = difference.change.with_values(convert), difference.link.attributes
    array = difference.link.kind.array
    attributes = {
        name: value
        for name, value in change.attributes.items()
        if type(value) is not absent.Absent
        or before.get(name) is not None
        or (array is not None and array.is_hooks(name))
    }
    return change._replace(attributes=attributes)


def without_transient(difference: Difference, pickler: Callable[[], Pickler]) -> Difference:
    """Leaves out the new attributes that a copy of the object would lack, by its `__getstate__`."""
    obj, change = difference.link.obj, difference.change
    own_way = getattr(type(obj), "__getstate__", None)
    if difference.link.kind.way is not Way.OPEN or own_way is getattr(object, "__getstate__", None):
        return difference
    with contextlib.suppress(Exception):
        if change.attributes and type(state := obj.__getstate__()) is dict:
            own = anatomy.dictionary(obj) or {}
            kept = {
                name: value
                for name, value in change.attributes.items()
                if name not in own
                or type(value) in anatomy.ATOMS
                or state.get(name) is not None
                or (name not in state and pickler().can_send(Optional(value, is_limited=True)))
            }
            return difference._replace(change=change._replace(attributes=kept))
    return difference
