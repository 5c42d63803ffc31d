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
from gpud._mirror import stamps
from gpud._mirror.context import Context
from gpud._system import origins
from gpud._system.errors import Conflict

#: Between two looks, at first and at most. A call that ends sooner might miss a flag locally too.
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 5.0
#: A look at many objects is made in slices, so that it does not hold up the reply.
_SLICE_SECONDS = 0.002
#: Reading an array holds up the reply, so that waits until the call has lasted far longer.
_BYTES_PER_SECOND = 50 << 20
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
                bar = _WAITS_FOR if name in overtaken else _bar(now, before)
                yield [_Changed(f"`{name}`", bar, name)]
        noted = {each.link: each for message in side.sent for each in message.differences}
        new = {link for message in side.sent for link in message.links}
        for link in list(side.links.by_id.values()):
            # A change to a model that an earlier call passed waits until it is passed again.
            is_resting = link.role & MODEL and link not in new and not side.links.is_watched(link)
            if link.obj is None or link.role & INERT or is_resting:
                continue
            before, is_of_a_call = noted.get(link, link), link.number in overtaken
            least = _WAITS_FOR if is_of_a_call else _ENDS_BY if link.role & MODEL else _READS
            if link.kind.way in (Way.OPEN, Way.FUNCTION):
                yield list(_changes_to(link, before, least))
            if before.content is not None and self._may_read(link):
                changed = _Changed(_title(link), max(least, _ENDS_BY), None, link.number)
                yield [changed] * self._has_new_content(link, before.content)
        for own, edit, before in self._context.patches.changed_since_the_call():
            if edit.how not in ("lack", "order"):
                bar = _WAITS_FOR if f"{own.name}." in overtaken else _bar(edit.value, before)
                keys = (step[0] if type(step) is tuple else step for step in edit.path)
                name = [each for each in keys if type(each) is str][-1]
                yield [_Changed(f"`{name}` of {own.name}", bar, name)]

    def _may_read(self, link: Link) -> bool:
        # A learner's weights are its own, and a thread that draws has other numbers than the call.
        if (link.role & MODEL and link.kind.array) or stamps.is_generator(link.obj):
            return False
        size = getattr(link.obj, "nbytes", 0) if link.kind.array else 0
        return size <= (time.monotonic() - self._began) * _BYTES_PER_SECOND

    def _has_new_content(self, link: Link, before: object) -> bool:
        links = self._context.side.links
        # A pickle that is never the same twice says nothing of the object.
        return before != (now := links.content_of(link)) and (
            link.kind.array is not None or now == links.content_of(link)
        )


def _title(link: Link) -> str:
    return "an array" if link.kind.array else f"a {type(link.obj).__name__}"


def _bar(now: object, before: object) -> int:
    is_signal = before is None and issubclass(type(now), bool | str | BaseException)
    is_flag = is_signal or type(now) is type(before) is bool
    return _READS if is_flag else _ENDS_BY


def _changes_to(link: Link, noted: Any, least: int) -> Iterator[_Changed]:
    obj, items, kind = link.obj, items_of(link), _title(link)
    for key, now in changes.assignments(attributes_of(link), noted.attributes).items():
        name = key
        if link.kind.way is Way.FUNCTION and type(key) is not str:
            name = obj.__code__.co_freevars[key] if type(key) is int else key[0]
        bar = max(least, _bar(now, noted.attributes.get(key, False)))
        yield _Changed(f"`{name}` of {kind}", bar, name, link.number)
    if items is None or noted.items is UNKNOWN or changes.are_same(items, noted.items):
        return
    if type(items) is not dict:
        # A list of one may be a box for a flag.
        boxed = (*items, *noted.items) if len(items) == len(noted.items) == 1 else (0, 1)
        yield _Changed(kind, max(least, _bar(*boxed)), None, link.number)
        return
    assigned = changes.assignments(items, noted.items)
    others = frozenset(key for key in items.keys() - assigned.keys() if type(key) is str)
    for key, now in assigned.items():
        bar = max(least, _bar(now, noted.items.get(key, False)))
        if type(key) is str:
            yield _Changed(f"`{key}` of {kind}", bar, key, link.number, others)
        else:
            yield _Changed(kind, bar, None, link.number)
