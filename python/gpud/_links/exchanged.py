"""Remembers what a client and its worker have told each other since the learner's last snapshot.

After a crash the worker has forgotten all that. The client's objects are right, so it sends them.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from gpud._links.changes import Change
from gpud._links.table import Links, unbundle


@dataclass
class _Parts:
    """Those of one object that have changed."""

    attributes: set[Any] = field(default_factory=set)
    items: bool = False
    content: bool = False


class Exchanged:
    """The changes that have gone in one direction."""

    def __init__(self) -> None:
        self.links: dict[int, _Parts] = {}
        self.globals: set[str] = set()

    def note(self, changes: Iterable[Change], names: Iterable[str]) -> None:
        self.globals.update(names)
        for change in changes:
            parts = self.links.setdefault(change.number, _Parts())
            parts.attributes.update(change.attributes)
            parts.items |= change.how is not None
            parts.content |= change.content is not None

    def add(self, later: Exchanged) -> None:
        self.globals |= later.globals
        for number, theirs in later.links.items():
            parts = self.links.setdefault(number, _Parts())
            parts.attributes |= theirs.attributes
            parts.items |= theirs.items
            parts.content |= theirs.content

    def send_again(self, links: Links, but: Container[object] = ()) -> None:
        """Has those parts differ from what the worker is known to have."""
        for number, parts in self.links.items():
            if (link := links.by_number.get(number)) is not None and number not in but:
                places = link.kind.array.places if link.kind.array else ()
                names = [name for name in parts.attributes if name not in places]
                links.set_lag(link, names, parts.items, parts.content)
                unbundle(link)
