"""Finds the links whose objects nothing but links holds, so that a link keeps nothing alive.

Lists and dicts allow no weak references. So this counts references as Python's collector does:
an object is in use if it has more of them than the links and the objects in question account for.
An array's link also stays while a view of its memory is in use, which `lodgers` sees to.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gpud._adapters import backing
from gpud._links import lodgers, placing
from gpud._links.link import INERT, UNKNOWN, Link, changeable, children
from gpud._links.table import Links
from gpud._pickling import anatomy
from gpud._remote import cycles, originals

#: These lead to the whole process.
_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType)
_object_of = operator.attrgetter("obj")


def _counts(links: Iterable[Link]) -> list[int]:
    return list(map(sys.getrefcount, map(_object_of, links)))


def _count_alone() -> int:
    return _counts([Link([], None, INERT)])[0]  # type: ignore[arg-type]


#: What `_counts` gives for an object that only its link holds.
_ALONE = _count_alone()


class Collector:
    def __init__(
        self,
        links: Links,
        others: Callable[[], Sequence[Links]] = tuple,
        is_in_use: Callable[[object], bool] = lambda _: False,
        is_original: Callable[[Link], bool] = lambda link: link.number > 0,
    ) -> None:
        """`others` gives this process's other tables, which may hold the same objects."""
        self._links, self._others, self._is_in_use = links, others, is_in_use
        #: The links whose objects something else holds, and how many references each had then.
        self._anchors: list[Link] = []
        self._anchor_counts: list[int] = []
        self._suspects: list[Link] = []
        #: Those in a cycle that is held by one of its tuples, so no link's count shows its end.
        self._unanchored: set[Link] = set()
        self._lodgers = lodgers.Lodgers(links.by_number, is_original)

    def suspect(self, new: list[Link]) -> None:
        placing.note_derived(new)
        self._suspects += new

    @contextlib.contextmanager
    def noting(self, changed: list[Link]) -> Iterator[None]:
        """Wraps the noting of changes to these links, which may take parts out of their objects."""
        before = self._noted_ids(changed)
        yield
        gone = before and before - self._noted_ids(changed)
        self._suspects += filter(None, map(self._links.by_id.get, gone))

    def _noted_ids(self, links: list[Link]) -> set[int]:
        parts = [each for link in links for each in _noted(link)]
        if not {tuple, types.MethodType, memoryview}.isdisjoint(map(type, parts)):
            parts = changeable(parts)
        return self._links.by_id.keys() & map(id, parts)

    def drop(self, numbers: Iterable[int]) -> None:
        for link in filter(None, map(self._links.by_number.get, numbers)):
            self._suspect_parts(link)
            key = id(link.obj)
            self._links.drop(link)
            if (repeat := self._links.by_id.get(key)) is not None:
                self._suspects.append(repeat)

    def drop_unheld(self, links: list[Link]) -> list[Link]:
        """For new links, holders first: drops those that nothing else holds, and gives the rest."""
        left = []
        for link in links:
            if sys.getrefcount(link.obj) > _ALONE or _may_lodge(link):
                left.append(link)
            else:
                self._links.drop(link)
        return left

    def _suspect_parts(self, link: Link) -> None:
        parts = () if link.role & INERT else changeable(children(link.obj, link.kind))
        self._suspects += filter(None, map(self._links.by_id.get, map(id, [*parts, *_noted(link)])))

    def collect(self, may_drop: Callable[[Link], bool] = lambda _: True) -> list[int]:
        """Drops the links that are not needed, and returns their numbers."""
        dropped: list[int] = []
        spared = []
        self._suspects += self._unanchored
        self._unanchored = set()
        count = None
        # Only a drop can free a lodger. One that is evicted may lodge again, and so on for ever.
        while suspects := self._take_suspects(evicts=count != len(dropped)):
            count = len(dropped)
            # Holders come first, so a tree that no one holds goes without a search.
            rest, is_everything = [], len(set(suspects)) == len(self._links.by_id)
            arrays = []
            for link in suspects:
                if link.obj is None:
                    continue
                if sys.getrefcount(link.obj) > _ALONE or not may_drop(link):
                    rest.append(link)
                    continue
                if _may_lodge(link):
                    arrays.append(link)
                    continue
                if not is_everything:
                    self._suspect_parts(link)
                dropped.append(link.number)
                self._links.drop(link)
            for link in self._without_lodgers(list(dict.fromkeys(arrays))):
                self._suspect_parts(link)
                dropped.append(link.number)
                self._links.drop(link)
            dead, anchors = self.search([each for each in rest if each.obj is not None])
            dead = self._without_lodgers(dead)
            if not all(map(may_drop, dead)):
                spared += dead
                dead = []
            known = set(map(id, self._anchors)) if anchors else set()
            anchors = [each for each in anchors if id(each) not in known]
            self._anchors += anchors
            self._anchor_counts += _counts(anchors)
            dropped += [link.number for link in dead]
            list(map(self._links.drop, dead))
        self._suspects = spared
        return dropped

    def needless(self, spare: Iterable[int]) -> list[Link]:
        """The links that would go but for the references in `spare`, which is as for `search`."""
        unheld = self.search(list(self._links.by_id.values()), spare)[0]
        self._suspects += unheld
        return self._without_lodgers(unheld)

    def _without_lodgers(self, unheld: list[Link]) -> list[Link]:
        if not (arrays := list(filter(_may_lodge, unheld))):
            return unheld
        staying = set(self._lodgers.admit(arrays, self._linked()))
        return [each for each in unheld if each not in staying]

    def _linked(self) -> lodgers.Linked:
        return [each.by_id for each in (self._links, *self._others())]

    def _take_suspects(self, evicts: bool) -> list[Link]:
        suspects, self._suspects = self._suspects, []
        if evicts and self._lodgers:
            suspects += self._lodgers.evict(self._linked())
        if (counts := _counts(self._anchors)) != self._anchor_counts:
            is_same = list(map(operator.eq, counts, self._anchor_counts))
            suspects += itertools.compress(self._anchors, map(operator.not_, is_same))
            self._anchors = list(itertools.compress(self._anchors, is_same))
            self._anchor_counts = list(itertools.compress(counts, is_same))
        return suspects

    def search(self, suspects: list[Link], spare: Iterable[int] = ()) -> tuple[list[Link], ...]:
        """Of the links that these lead to: those not needed, and those that something else holds.

        `spare` has an object's id once for each reference to it that should not count.
        """
        if not suspects:
            return [], []
        tables = [self._links, *self._others()]
        objects, parts, own_dicts = self._explore(suspects, tables)
        counts = list(map(sys.getrefcount, objects.values()))
        explained = collections.Counter(itertools.chain(spare, *parts.values()))
        explained.update(itertools.chain(lodgers.held(objects), originals.held(objects)))
        for table in tables:
            explained.update(filter(table.by_id.__contains__, objects))
        # `objects` holds each once, as a link does in `_ALONE`.
        used = [
            k for k, count in zip(objects, counts, strict=True) if count - _ALONE > explained[k]
        ]
        links, held, alive = self._links.by_id, set(used), set(used)
        if tuples := {k for k in used if explained[k] and issubclass(type(objects[k]), tuple)}:
            for group in itertools.filterfalse(tuples.isdisjoint, cycles.groups(parts)):
                self._unanchored.update(filter(None, map(links.get, group)))
        for key in used:
            fresh = set(parts[key]) - alive
            alive |= fresh
            used += fresh
        # An object with no link can be freed unnoticed, so what it holds is watched.
        for key in alive:
            if key not in links and key not in own_dicts:
                held.update(parts[key])
        linked = [links[key] for key in objects if key in links]
        return (
            [each for each in linked if id(each.obj) not in alive],
            [each for each in linked if id(each.obj) in held],
        )

    def _explore(
        self, suspects: list[Link], tables: list[Links]
    ) -> tuple[dict[int, Any], dict[int, list[int]], set[int]]:
        """By id: the objects that these lead to, what each holds, and linked ones' own dicts."""
        objects = {id(link.obj): link.obj for link in suspects}
        parts: dict[int, list[int]] = {}
        pending, own_dicts, linked = list(objects), set(), self._links.by_id
        for key in pending:
            links = [link for table in tables if (link := table.by_id.get(key)) is not None]
            inner = [] if links and links[0].role & INERT else _held_by(objects[key])
            for link in links:
                inner += _noted(link)
            parts[key] = found = []
            for each in inner:
                if type(each) in anatomy.ATOMS or not (id(each) in linked or self._may_enter(each)):
                    continue
                found.append(id(each))
                if id(each) not in objects:
                    objects[id(each)] = each
                    pending.append(id(each))
                if links and type(each) is dict and id(each) not in linked:
                    own_dicts.add(id(each))
        return objects, parts, own_dicts

    def _may_enter(self, obj: object) -> bool:
        cls = type(obj)
        is_stand_in = hasattr(cls, "_gpud_reduce_")
        return not (issubclass(cls, _NOT_ENTERED) or is_stand_in or self._is_in_use(obj))


def _may_lodge(link: Link) -> bool:
    if link.kind.array is None or link.is_derived or link.role & INERT:
        return False
    return not backing.of(link.obj).is_alone(link.obj)


def _held_by(obj: Any) -> list[Any]:
    """A function's globals are left out, since they lead to the whole process."""
    outside = (obj.__globals__, vars(builtins)) if type(obj) is types.FunctionType else None
    found = gc.get_referents(obj)
    return [e for e in found if e is not outside[0] and e is not outside[1]] if outside else found


def _noted(link: Link) -> list[Any]:
    """What a link holds besides its object."""
    items = () if link.items is None or link.items is UNKNOWN else (link.items,)
    return gc.get_referents(link.attributes, *items)
