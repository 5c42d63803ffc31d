"""Finds the ids of linked objects in what is sent, since `stale_ids` knows nothing of links."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpud._adapters import Recipe
from gpud._links.changes import Change
from gpud._links.kinds import Way
from gpud._links.link import INERT, Link
from gpud._pickling import stale_ids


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


def in_change(change: Change, known: Mapping[int, Link]) -> Change:
    """What to pickle for a change, which may add ids to a container or remove them."""
    if int not in map(type, change.items):
        return change
    items = [Recipe(id, (known[e].obj,)) if _is_id(e, known) else e for e in change.items]
    return change._replace(items=items)
