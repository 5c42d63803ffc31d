"""Refuses a running call whose loop watches a flag that another thread has since set here.

The worker has a copy of the flag, so the loop would go on, perhaps for ever.
"""

from __future__ import annotations

import contextlib
import time
import types
from collections.abc import Iterator
from typing import Any

from gpud._links import changes
from gpud._links.client_side import Sharing, turn
from gpud._links.kinds import Way
from gpud._links.link import INERT, MISSING, MODEL, Link, attributes_of, items_of
from gpud._mirror.context import Context
from gpud._system import origins, sources
from gpud._system.errors import Conflict

#: Between two looks. A call that ends sooner after a flag was set might miss it locally too.
_PAUSE_SECONDS = 0.5
#: A look at many objects is made in slices, so that it does not hold up the reply.
_SLICE_SECONDS = 0.002

#: What to call a flag, and the names by which code could read it.
_Flag = tuple[str, set[str]]


class Flags:
    """Watches during one call."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._due = time.monotonic() + _PAUSE_SECONDS
        #: By each of its names, every flag that the last look has found, and the present one.
        self._set: dict[str, str] = {}
        self._found: dict[str, str] = {}
        self._look = self._find()

    def have_been_set(self) -> bool:
        """Call it now and then. If they have, ask the worker what its loops use."""
        if (began := time.monotonic()) < self._due or self._context.side.sharing is Sharing.NONE:
            return False
        # Another thread may change a container meanwhile.
        with contextlib.suppress(RuntimeError), turn:
            for flag, names in self._look:
                self._found |= dict.fromkeys(names, flag)
                if (now := time.monotonic()) - began > _SLICE_SECONDS:
                    self._due = now + 20 * (now - began)
                    return False
        before, self._set, self._found, self._look = self._set, self._found, {}, self._find()
        self._due = (now := time.monotonic()) + max(_PAUSE_SECONDS, 20 * (now - began))
        return not before.keys().isdisjoint(self._set)

    def refuse(self, used: set[str]) -> None:
        for name in sorted(used & self._set.keys()):
            raise Conflict(
                f"the call was interrupted, because {self._set[name]} has been set here since it "
                "began, and its loop would never see that",
                "use `stop = threading.Event()`, with `stop.set()` here and `stop.is_set()` there",
            )

    def _find(self) -> Iterator[_Flag]:
        """What other calls bring back is left out, since this one makes its own at first use."""
        side, main = self._context.side, origins.main()
        overtaken = side.overtaken if side.overtaken is not None else set()
        sent = dict(side.globals.agreed)
        for message in side.sent:
            sent |= message.globals
        for name, before in sent.items():
            if _is_flag(main.get(name, MISSING), before) and name not in overtaken:
                yield f"`{name}`", _readers(name, main)
        noted = {each.link: each for message in side.sent for each in message.differences}
        for link in list(side.links.by_id.values()):
            yield "", set()
            is_data = link.kind.way in (Way.OPEN, Way.FUNCTION) and not link.role & (INERT | MODEL)
            if is_data and link.obj is not None and link.number not in overtaken:
                owner = type(link.obj)
                for name in _flags_of(link, noted.get(link, link)):
                    readers = _readers(name, main, *map(vars, owner.__mro__))
                    yield f"`{name}` of a {owner.__name__}", readers
        for own, edit, before in self._context.patches.assigned_since_the_call():
            if _is_flag(edit.value, before) and f"{own.name}." not in overtaken:
                name = str(step[0] if type(step := edit.path[-1]) is tuple else step)
                yield f"`{name}` of {own.name}", _readers(name, main, vars(own.module))


def _is_flag(now: object, before: object) -> bool:
    """A count, a log or a cache that a thread keeps is none."""
    if before is None:
        return now is not None and now is not MISSING
    return type(now) is type(before) is bool and now is not before


def _flags_of(link: Link, noted: Any) -> Iterator[str]:
    obj, items = link.obj, items_of(link)
    for now, before in (attributes_of(link), noted.attributes), (items, noted.items):
        if type(now) is type(before) is dict and not changes.are_same(now, before):
            for key in (
                key for key, value in now.items() if _is_flag(value, before.get(key, False))
            ):
                is_cell = link.kind.way is Way.FUNCTION and type(key) is int
                yield obj.__code__.co_freevars[key] if is_cell else str(key)
    if type(items) is type(noted.items) is list and any(map(_is_flag, items, noted.items[:1])):
        yield from (name for name, value in list(origins.main().items()) if value is obj)


def _readers(name: str, *namespaces: Any) -> set[str]:
    """The name, and those of the functions and properties here that use it."""
    found = {name}
    for key, value in (each for members in namespaces for each in list(members.items())):
        function = value.fget if type(value) is property else value
        if type(function) is types.FunctionType and name in sources.words(function.__code__):
            found.add(key)
    return found
