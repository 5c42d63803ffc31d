"""Refuses a running call whose loop watches something that another thread has since changed here.

The worker has a copy of it, so the loop would go on, perhaps for ever. A flag counts if the loop
reads it at all. Anything else does only if it decides when the loop ends, since threads also keep
measurements, logs and caches.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpud._links import changes
from gpud._links.client_side import Sharing, turn
from gpud._links.kinds import Way
from gpud._links.link import INERT, MODEL, UNKNOWN, Link, attributes_of, items_of
from gpud._mirror.context import Context
from gpud._system import origins
from gpud._system.errors import Conflict

#: Between two looks, at first and at most. A call that ends sooner might miss a flag locally too.
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 5.0
#: A look at many objects is made in slices, so that it does not hold up the reply.
_SLICE_SECONDS = 0.002
#: A larger array is data, and counts only for a loop that sleeps.
_MOST_BYTES = 1 << 20
#: Reading it holds up the reply, so that waits until the call has lasted far longer than it takes.
_PATIENCE_SECONDS, _BYTES_PER_SECOND = 2.0, 5 << 20
#: How much a loop must depend on a value, as an index into the worker's answer. What other calls
#: bring back counts least, since each of them makes its own at first use.
_READS, _ENDS_BY, _WAITS_FOR = range(3)


class _Changed(NamedTuple):
    title: str
    bar: int
    #: The name by which code reads it, and the link of what holds it. Either may be unknown.
    name: str | None
    number: int | None = None
    #: The other keys of the dict that holds it. A loop that names none of them computes its key.
    others: frozenset[str] | None = None

    def is_among(self, names: set[str], numbers: set[int]) -> bool:
        is_computed = self.others is not None and self.others.isdisjoint(names)
        is_named = self.name is None or self.name in names or is_computed
        return is_named and (self.number is None or self.number in numbers)


class Flags:
    """Watches during one call."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pause = _PAUSE_SECONDS
        self._began = time.monotonic()
        self._due = self._began + self._pause
        #: What the last look has found, and the present one.
        self._changed: list[_Changed] = []
        self._found: list[_Changed] = []
        self._look = self._find()

    def have_been_set(self) -> bool:
        """Call it now and then. If they have, ask the worker what its loops use."""
        if (began := time.monotonic()) < self._due or self._context.side.sharing is Sharing.NONE:
            return False
        # Another thread may change a container meanwhile.
        with contextlib.suppress(RuntimeError), turn:
            for some in self._look:
                self._found += some
                if (now := time.monotonic()) - began > _SLICE_SECONDS:
                    self._due = now + 20 * (now - began)
                    return False
        before, self._changed, self._found = self._changed, self._found, []
        self._look, is_lasting = self._find(), bool(before and self._changed)
        # Each answer takes the worker some milliseconds, and a log may grow for hours.
        longer = min(1.5 * self._pause, _LONGEST_PAUSE_SECONDS)
        self._pause = longer if is_lasting else _PAUSE_SECONDS
        self._due = (now := time.monotonic()) + max(self._pause, 20 * (now - began))
        return is_lasting

    def refuse(self, used: list[tuple[set[str], set[int]]]) -> None:
        for each in self._changed:
            if each.is_among(*used[each.bar]):
                raise Conflict(
                    f"the call was interrupted, because {each.title} has been changed here since "
                    "it began, and its loop would never see that",
                    "use `stop = threading.Event()`, with `stop.set()` here and `stop.is_set()` "
                    "there, or a `queue.Queue`",
                )

    def _find(self) -> Iterator[list[_Changed]]:
        side, main = self._context.side, origins.main()
        overtaken = side.overtaken if side.overtaken is not None else set()
        sent = dict(side.globals.agreed)
        for message in side.sent:
            sent |= message.globals
        for name, before in sent.items():
            if before is not UNKNOWN and (now := main.get(name, before)) is not before:
                yield [_Changed(f"`{name}`", _bar(now, before, name in overtaken), name)]
        noted = {each.link: each for message in side.sent for each in message.differences}
        for link in list(side.links.by_id.values()):
            if link.obj is None or link.role & (INERT | MODEL):
                continue
            if link.kind.way in (Way.OPEN, Way.FUNCTION):
                yield list(_changes_to(link, noted.get(link, link), link.number in overtaken))
            elif link.kind.array is not None and self._may_read(link):
                before = noted.get(link, link).content
                is_changed = before is not None and before != side.links.content_of(link)
                is_data = link.number in overtaken or _size(link) > _MOST_BYTES
                bar = _WAITS_FOR if is_data else _ENDS_BY
                yield [_Changed("an array", bar, None, link.number)] * is_changed
        for own, edit, before in self._context.patches.changed_since_the_call():
            bar = _bar(edit.value, before, f"{own.name}." in overtaken)
            keys = (step[0] if type(step) is tuple else step for step in edit.path)
            name = [each for each in keys if type(each) is str][-1]
            yield [_Changed(f"`{name}` of {own.name}", bar, name)]

    def _may_read(self, link: Link) -> bool:
        seconds = time.monotonic() - self._began - _PATIENCE_SECONDS
        return _size(link) <= max(_MOST_BYTES, seconds * _BYTES_PER_SECOND)


def _size(link: Link) -> int:
    return getattr(link.obj, "nbytes", 0)


def _bar(now: object, before: object, is_of_a_call: bool) -> int:
    if is_of_a_call:
        return _WAITS_FOR
    is_signal = before is None and issubclass(type(now), bool | str | BaseException)
    is_flag = is_signal or type(now) is type(before) is bool
    return _READS if is_flag else _ENDS_BY


def _changes_to(link: Link, noted: Any, is_of_a_call: bool) -> Iterator[_Changed]:
    obj, items, kind = link.obj, items_of(link), f"a {type(link.obj).__name__}"
    for key, now in changes.assignments(attributes_of(link), noted.attributes).items():
        name = key
        if link.kind.way is Way.FUNCTION and type(key) is not str:
            name = obj.__code__.co_freevars[key] if type(key) is int else key[0]
        bar = _bar(now, noted.attributes.get(key, False), is_of_a_call)
        yield _Changed(f"`{name}` of {kind}", bar, name, link.number)
    if items is None or noted.items is UNKNOWN or changes.are_same(items, noted.items):
        return
    if type(items) is not dict:
        # A list of one may be a box for a flag.
        boxed = (*items, *noted.items) if len(items) == len(noted.items) == 1 else (0, 1)
        yield _Changed(kind, _bar(boxed[0], boxed[1], is_of_a_call), None, link.number)
        return
    assigned = changes.assignments(items, noted.items)
    others = frozenset(key for key in items.keys() - assigned.keys() if type(key) is str)
    for key, now in assigned.items():
        bar = _bar(now, noted.items.get(key, False), is_of_a_call)
        if type(key) is str:
            yield _Changed(f"`{key}` of {kind}", bar, key, link.number, others)
        else:
            yield _Changed(kind, bar, None, link.number)
