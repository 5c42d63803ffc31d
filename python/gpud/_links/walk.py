"""Chooses the objects of a message that get links."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from gpud._links import kinds
from gpud._links.kinds import CONTAINERS, Way
from gpud._links.link import DATA, HAS_GLOBALS, INERT, LIBRARYS, MODEL, Link, changeable, children
from gpud._links.table import Links


class Walk:
    """An object gets a link if it was pickled as itself, and can change."""

    def __init__(
        self,
        links: Links,
        pickled: Container[int] | None,
        functions: Mapping[int, list[Any]] = MappingProxyType({}),
        lent: Container[int] = (),
    ) -> None:
        """`functions` went by value, with these globals. With no `pickled`, all objects did."""
        self._links, self._pickled = links, pickled
        self._functions, self._lent = functions, lent
        #: By id, holders before their parts.
        self.found: dict[int, Link] = {}
        self._passed: set[int] = set()
        self._models: list[Any] = []

    def add(self, roots: Iterable[Any], role: int = DATA) -> None:
        """`finish` must follow."""
        # A stand-in needs a link only so that its holder can refer to it.
        given = [each for each in changeable(roots) if not self._stands_in(each)]
        self._visit(given, role)

    def add_hooks(self, root: object) -> None:
        """Links only what the functions inside this object hold, such as a list that one fills."""
        pending, seen = [root], set()
        for obj in pending:
            if id(obj) in seen or id(obj) in self._links.by_id or not self._was_pickled(obj):
                continue
            seen.add(id(obj))
            if (kind := kinds.of(type(obj))).way is Way.FUNCTION:
                self.add([obj])
            else:
                pending += changeable(children(obj, kind))

    def look_again(self, pickled: Container[int], functions: Mapping[int, list[Any]]) -> None:
        """Call this when more has been pickled."""
        self._pickled, self._functions = pickled, functions

    def finish(self) -> None:
        """Models come last, so that what they share with other objects counts as data."""
        while self._models:
            models, self._models = self._models, []
            self._visit(models, MODEL | LIBRARYS)

    def _visit(self, roots: list[Any], role: int) -> None:
        pending = collections.deque([(roots, role)])
        found, known = self.found, self._links.by_id
        while pending:
            objects, inherited = pending.popleft()
            for obj in objects:
                if (key := id(obj)) in found or key in known or key in self._passed:
                    continue
                kind, role = kinds.of(type(obj)), inherited
                if type(obj) not in CONTAINERS:
                    if self._stands_in(obj):
                        found[key] = Link(obj, kind, INERT)
                        continue
                    if not self._was_pickled(obj):
                        continue
                    if not role & MODEL and kinds.is_model(obj):
                        self._models.append(obj)
                        continue
                    if kind.array is not None and not kind.array.is_followed(obj):
                        found[key] = Link(obj, kind, INERT)
                        continue
                    if kind.way is Way.FUNCTION:
                        role = DATA
                    elif kind.is_librarys:
                        role |= LIBRARYS
                parts = changeable(children(obj, kind))
                if kind.way is Way.FUNCTION and (copied := self._functions.get(key)):
                    parts += changeable(filter(self._was_pickled, copied))
                    found[key] = Link(obj, kind, HAS_GLOBALS)
                elif self._was_pickled(obj) and (kind.way is not Way.FUNCTION or _has_state(obj)):
                    found[key] = Link(obj, kind, role)
                else:
                    self._passed.add(key)
                if parts:
                    pending.append((parts, role))

    def _stands_in(self, obj: object) -> bool:
        return id(obj) in self._lent or kinds.of(type(obj)).way is Way.STAND_IN

    def _was_pickled(self, obj: object) -> bool:
        if kinds.of(type(obj)).way is Way.FUNCTION:
            return id(obj) in self._functions
        return self._pickled is None or id(obj) in self._pickled


def _has_state(function: Any) -> bool:
    """A method's only variable is often its class, which a link would keep alive."""
    return bool(function.__dict__ or set(function.__code__.co_freevars) - {"__class__"})
