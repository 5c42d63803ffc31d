"""Makes a list, set or dict of linked objects' ids hold those of their copies on the other side.

`stale_ids` deals with an id that is kept in any other way.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpud._adapters import Recipe
from gpud._links.changes import Change
from gpud._links.kinds import Way
from gpud._links.link import INERT, Link
from gpud._pickling import anatomy, stale_ids
from gpud._pickling.pickling import Pickler


class Table(NamedTuple):
    """It arrives as a plain tuple."""

    container: Any
    #: The object for each id in it.
    objects: dict[int, Any]

    def _gpud_reduce_(self, pickler: Pickler) -> tuple[Any, ...]:
        members = (each for each in anatomy.members(self.container) if type(each) is int)
        pickler.translated += [*filter(self.objects.__contains__, members), *self.objects]
        return tuple, (list(self),)


def tables(new: list[Link], older: Mapping[int, Link]) -> list[Table]:
    """The containers among these that begin with an id."""
    found = [each.obj for each in new if each.kind.base is not None and _begins_with_id(each)]
    known = {**older, **{id(each.obj): each for each in new}} if found else {}
    return [
        Table(each, {n: known[n].obj for n in anatomy.members(each) if _is_id(n, known)})
        for each in found
    ]


def _begins_with_id(link: Link) -> bool:
    if link.role & INERT or link.kind.base not in anatomy.OPEN_BASES:
        return False
    first = next(link.kind.base.__iter__(link.obj), None)
    return type(first) is int and anatomy.is_address(first)


def _is_id(value: object, known: Mapping[int, Link]) -> bool:
    return type(value) is int and value in known and not known[value].role & INERT


def linked(number: int, known: Mapping[int, Link]) -> Any:
    """The object with this id, if a pickle can refer to it by its link. Otherwise None."""
    link = known.get(number)
    return None if link is None or link.kind.way is Way.STAND_IN else link.obj


def are_in(data: bytes, *links: Mapping[int, Link]) -> bool:
    """Whether a pickle has the id of one of these, which only a `Pickler` deals with."""
    found = stale_ids.addresses_in((data,))
    return bool(found) and any(not each.keys().isdisjoint(found) for each in links)


def translate(table: tuple[Any, dict[int, Any]]) -> None:
    container, objects = table
    if objects:
        members = anatomy.members(container)
        own = [id(objects[e]) if type(e) is int and e in objects else e for e in members]
        anatomy.set_members(container, own)


def in_change(change: Change, known: Mapping[int, Link]) -> Change:
    """What to pickle for a change, which may add ids to a container or remove them."""
    if int not in map(type, change.items):
        return change
    items = [Recipe(id, (known[e].obj,)) if _is_id(e, known) else e for e in change.items]
    return change._replace(items=items)
