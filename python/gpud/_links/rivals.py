"""Decides whether a call's change to a model or a library's object can join one made meanwhile.

Two changes to one value clash, as in any object. But libraries also rebuild values and fill caches
when they are only used, so a value that is as it was, or that both have made alike, is no rival.
"""

from __future__ import annotations

import functools
import json
import numbers
import weakref
from typing import Any

from gpud._links import changes, kinds
from gpud._links.changes import ASSIGN, REPLACE, Change
from gpud._links.digests import digest
from gpud._links.link import MISSING, UNKNOWN, Link, attributes_of, items_of
from gpud._links.table import Links

_DEEPEST = 6


class Rivals:
    def __init__(self, links: Links) -> None:
        self._links = links

    def __contains__(self, key: object) -> bool:
        """Whether this is the id of an object that the client has sent."""
        link = self._links.by_id.get(key) if type(key) is int else None
        return link is not None and link.number > 0

    def joined(self, change: Change, own: Change, link: Link) -> Change | None:
        """The call's change, without what would undo `own`. None if the two clash."""
        if own.content is not None:
            return None
        ours = _lasting(own.attributes, link)
        attributes = self._joined(change.attributes, ours, link.attributes, type(link.obj))
        if attributes is None:
            return None
        change = change._replace(attributes=attributes)
        if change.how is None or own.how is None:
            return change
        if REPLACE in (change.how, own.how) or link.items is UNKNOWN:
            return None
        if change.how == own.how == ASSIGN and link.kind.base is not set:
            sent = link.items if type(link.items) is dict else dict(enumerate(link.items))
            theirs, ours = (dict(changes.pairs(each.items)) for each in (change, own))
            if (items := self._joined(theirs, ours, sent, object)) is None:
                return None
            return change._replace(items=changes.flat(items))
        return change

    def may_replace(self, link: Link, content: Any, is_alike: bool) -> bool:
        """For a closed object that has changed here: whether the call's copy can stand."""
        if type(content).__module__ == "tokenizers" and hasattr(content, "enable_truncation"):
            return _vocabulary(content) == _vocabulary(link.obj)
        if not is_alike or link.kind.way is not kinds.Way.OPEN:
            return False
        # The two are alike, so what has changed here has changed there too.
        own = _lasting(changes.assignments(attributes_of(link), link.attributes), link)
        is_filled = self._joined(own, own, link.attributes, type(link.obj)) is not None
        return is_filled and changes.of_items(link.kind.base, items_of(link), link.items)[0] is None

    def _joined(
        self, theirs: dict[Any, Any], ours: dict[Any, Any], sent: dict[Any, Any], cls: type
    ) -> dict[Any, Any] | None:
        found = dict(theirs)
        for key in theirs.keys() & ours.keys():
            old, value, own = sent.get(key, MISSING), theirs[key], ours[key]
            if self._are_alike(value, old):
                del found[key]
            elif not self._are_alike(own, old):
                is_cached = isinstance(getattr(cls, str(key), None), functools.cached_property)
                if not ((is_cached or _is_no_count(value, old)) and self._are_alike(value, own)):
                    return None
        return found

    def _are_alike(self, one: Any, other: Any, depth: int = _DEEPEST) -> bool:
        if one is other or type(one) is not type(other):
            return one is other
        if type(one) is weakref.ref:
            return one() is other()
        if type(one) is dict and depth:
            return self._are_alike([*one.items()], [*other.items()], depth)
        if type(one) in (list, tuple) and depth:
            are_alike = functools.partial(self._are_alike, depth=depth - 1)
            return len(one) == len(other) and all(map(are_alike, one, other))
        if (array := kinds.of(type(one)).array) is not None:
            return array.have_same_values(one, other)
        return digest([one], self) == digest([other], self) is not None


def _lasting(attributes: dict[Any, Any], link: Link) -> dict[Any, Any]:
    if (adapter := link.kind.adapter) is None:
        return attributes
    return {
        name: each for name, each in attributes.items() if not adapter.is_scratch(link.obj, name)
    }


def _is_no_count(value: object, old: object) -> bool:
    """Two calls that each add one to a count also come to the same value."""
    if old is None or type(value) in (bool, str):
        return True
    if old is MISSING:
        return not isinstance(value, numbers.Number)
    return kinds.of(type(value)).way is kinds.Way.CONSTANT and not hasattr(value, "__add__")


def _vocabulary(tokenizer: Any) -> object:
    """transformers sets the rest anew whenever it encodes."""
    return json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
