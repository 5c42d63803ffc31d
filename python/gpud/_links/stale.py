"""Notices a reset of a trained model that would leave the client's stale copy as it was."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from gpud._links.link import Link
from gpud._links.table import Links, unbundle


class Gradients:
    """The weights whose gradients are in one learner."""

    def __init__(self) -> None:
        self._holds: dict[Link, Any] = {}
        #: Those of modules' variables, by module and path. `_mirror.trained` keeps them.
        self.in_modules: dict[tuple[str, Any], Any] = {}
        #: The optimisers of those, each with its module.
        self.optimizers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def hold(self, links: Iterable[Link]) -> None:
        for link in links:
            if link.kind.array is not None:
                self._holds[link] = link.kind.array.hold_gradient(link.obj)

    def release(self, links: Iterable[Link]) -> None:
        for link in links:
            self._holds.pop(link, None)

    def release_all(self) -> None:
        self._holds, self.in_modules = {}, {}

    @property
    def are_held(self) -> bool:
        return bool(self._holds)

    def cleared(self) -> dict[int, str]:
        """By the number of its weight, how each gradient has been cleared here."""
        if not self._holds:
            return {}
        self.release([link for link in self._holds if link.obj is None])
        return {link.number: how for link, hold in self._holds.items() if (how := hold.clearing())}


def set_outdated(links: Iterable[Link], is_outdated: bool) -> None:
    for link in links:
        if link.kind.array is not None:
            link.kind.array.set_outdated(link.obj, is_outdated)


def expose_resets(link: Link, tables: list[Links]) -> None:
    """Has an optimiser show a reset, in a way that no learner takes for a change."""
    if (adapter := link.kind.adapter) is None:
        return
    reached = [(table, each) for table in tables for each in table.reach([link.obj])]
    unchanged = [e for table, e in reached if isinstance(e.obj, dict) and not table.compare(e)]
    adapter.expose_resets(link.obj)
    for each in unchanged:
        each.note_parts()
        unbundle(each)
