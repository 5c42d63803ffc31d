"""Keeps what a client writes to its arrays and closed objects during a call that writes them too.

Each has a stamp from before it was sent, so a write by anyone shows. The call's version then never
replaces it: only the elements that the call has changed are written, or nothing is and `Conflict`
is raised. Telling which those are takes a copy of the array as it was sent. One is kept of a small
array, and only when other code is likely to run here, since most calls would have no use for it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import copy
import itertools
import threading
import types
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._links import changes, generators
from gpud._links.changes import Change, Elements
from gpud._links.link import INERT, LIBRARYS, MISSING, MODEL, Link, attributes_of, items_of
from gpud._links.rivals import Rivals
from gpud._links.table import Links


class Room(NamedTuple):
    """How much may be copied: the bytes of one array and of all, and how many arrays."""

    each: int
    total: float
    arrays: int | None


#: A learner's calls are short, and its copies last.
LITTLE = Room(4 << 20, 32 << 20, 256)
#: Calls that run side by side often each write their own part of one array.
AMPLE = Room(256 << 20, float("inf"), None)
_SERVICES = ("ipykernel", "IPython", "tqdm")
_SIGNALS = tuple(_signal.valid_signals())


class _Copy(NamedTuple):
    #: It is what the worker has for as long as its link has this stamp.
    stamp: object
    values: Any
    nbytes: int


class Meanwhile:
    def __init__(self, links: Links) -> None:
        self._links, self._rivals = links, Rivals(links)
        self._copies: dict[Link, _Copy] = {}
        #: The closed objects that have changed here, each with a copy if it is a generator.
        self._written: dict[Link, Any] = {}
        #: Of this write-back: the arrays that it has changed in part, each with the call's values,
        #: and those with fields that have changed here, each with their names.
        self._in_part: list[tuple[Link, Any]] = []
        self._unsent: list[tuple[Link, list[Any]]] = []

    def keep_copies(self, room: Room, pending: Mapping[Link, object]) -> None:
        """Copies the newest arrays. `pending` has the stamps of changes that are on their way."""
        kept, used = {}, 0
        for link in itertools.islice(reversed([*self._links.arrays.values()]), room.arrays):
            stamp, old = pending.get(link, link.content), self._copies.get(link)
            if old is None or old.stamp != stamp:
                old = self._copy(link, stamp, min(room.each, room.total - used))
            if old is not None and used + old.nbytes <= room.total:
                kept[link], used = old, used + old.nbytes
        self._copies = kept

    def _copy(self, link: Link, stamp: object, most_bytes: float) -> _Copy | None:
        array: Any = link.kind.array
        if stamp is None or (nbytes := _size(link.obj)) > most_bytes:
            return None
        values = array.copy(link.obj)
        # Stamped afterwards, since another thread may be writing to it.
        is_as_sent = values is not None and array.are_alike(stamp, array.stamp(link.obj))
        return _Copy(stamp, values, nbytes) if is_as_sent else None

    def keep_outlines(self, links: Iterable[Link]) -> None:
        """Notes tables and the like, whose pickles may change when they are only read."""
        for link in links:
            if link.kind.is_sealed and not link.role & INERT:
                adapter: Any = _adapters.for_type(type(link.obj))
                link.original = adapter.snapshot(link.obj)

    def note_rewritten(self, link: Link, as_sent: Any) -> None:
        link.content = MISSING
        self._copies[link] = _Copy(MISSING, as_sent, 0)

    def let_go(self) -> None:
        """Frees the copies that are of no more use."""
        if self._copies:
            pairs = self._copies.items()
            self._copies = {e: c for e, c in pairs if c.stamp == e.content is not MISSING}

    def before_loading(self, links: Iterable[Link]) -> None:
        """Loading the call's copy of a closed object may change a part that the two have in common.

        A `RandomState` does that to its bit generator.
        """
        self._written = {
            link: copy.deepcopy(link.obj) if generators.is_generator(link.obj) else None
            for link in links
            if link.is_closed and link.kind.array is None and self._links.has_new_values(link)
        }

    def merged(self, change: Change, link: Link, overtaken: Container[object]) -> Change | None:
        """The change, made to undo nothing that was done here. None if that cannot be done.

        `overtaken` has the links that other calls have written to. Ask for all of a call's changes
        before making any, since arrays may share their memory.
        """
        is_overtaken = link.number in overtaken
        if link.kind.array is not None:
            if not self._keeps_fields(change, link):
                return None
            return change if change.content is None else self._of_values(change, link)
        if change.content is not None:
            return self._of_whole(change, link, is_overtaken)
        # A model may have changes here that wait until it is passed again.
        is_waiting = link.role & MODEL and not is_overtaken
        if is_waiting or (own := self._links.compare(link)) is None:
            return change
        if link.role & LIBRARYS:
            return self._rivals.joined(change, own.change, link)
        return None if changes.clash(change, own.change, link) else change

    def _keeps_fields(self, change: Change, link: Link) -> bool:
        own = changes.assignments(attributes_of(link), link.attributes)
        for name in link.kind.array.places if link.kind.array else ():
            own.pop(name, None)
        if names := [name for name in own if name not in change.attributes]:
            self._unsent.append((link, names))
        return not changes.overlap(own, change.attributes)

    def _of_values(self, change: Change, link: Link) -> Change | None:
        array: Any = link.kind.array
        old, mask = self._copies.get(link), None
        if old is not None and old.stamp != link.content:
            old = None
        # A write may yet come between the look at the stamp and the last element's change.
        is_racing = not link.role & MODEL and may_be_interrupted()
        if is_racing and old is None and change.move is None:
            mask = array.written(link.obj, change.content)
        is_written = self._links.has_new_values(link)
        # Each of the calls side by side may begin with `model.half()`.
        if is_written and array.converts(change.move):
            is_done = array.have_same_values(link.obj, change.content)
            return change._replace(content=None, move=None) if is_done else None
        if is_written and array.is_in_a_file(link.obj):
            return change if change.move else change._replace(content=None)
        if (is_written or is_racing) and old is not None and change.move is None:
            mask = array.written(old.values, change.content)
        if is_written and (old is None or mask is None):
            return None
        if is_written and not array.agree_at(mask, link.obj, old and old.values):
            return None
        if mask is None:
            return change
        self._in_part.append((link, change.content))
        return change._replace(content=Elements(change.content, mask))

    def _of_whole(self, change: Change, link: Link, is_overtaken: bool) -> Change | None:
        """For a closed object, whose state can only be replaced."""
        is_written = link in self._written
        if link.kind.is_sealed:
            if not is_written:
                return change
            if link.original is None:
                return None
            adapter: Any = _adapters.for_type(type(link.obj))
            if adapter.edit_since(change.content, link.original) is None:
                return change._replace(content=None)
            return None if adapter.edit_since(link.obj, link.original) else change
        if (generator := self._written.get(link)) is not None:
            changes.apply_content(link, generator)
            return None
        if link.role & LIBRARYS:
            if not (is_written or (is_overtaken and _has_new_parts(link))):
                return change
            is_alike = self._links.has_content(link, change.content)
            may_stand = self._rivals.may_replace(link, change.content, is_alike)
            return change if may_stand or (is_alike and not is_overtaken) else None
        return None if is_overtaken or is_written or _has_new_parts(link) else change

    def after_writing(self) -> None:
        """Has the next call send what was done here, although the links have been noted afresh."""
        for link, values in self._in_part:
            array: Any = link.kind.array
            if link.obj is not None and not array.have_same_values(link.obj, values):
                link.content = MISSING
        for link, names in self._unsent:
            if link.obj is not None:
                self._links.set_lag(link, names, False, False)
        self._written, self._in_part, self._unsent = {}, [], []
        self.let_go()


def _has_new_parts(link: Link) -> bool:
    has_items = changes.of_items(link.kind.base, items_of(link), link.items)[0] is not None
    return has_items or bool(changes.assignments(attributes_of(link), link.attributes))


def may_be_interrupted() -> bool:
    """Whether the program has another thread, or a signal handler of its own."""
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None)
        home = getattr(target, "__module__", None) or type(thread).__module__
        is_service = home.partition(".")[0] in _SERVICES or home == "gpud._client.idle_output"
        if thread is not threading.current_thread() and not is_service:
            return True
    # `signal.getsignal` would take ten times as long.
    handlers = filter(callable, map(_signal.getsignal, _SIGNALS))
    return any(type(each) is not types.BuiltinFunctionType for each in handlers)


def _size(array: Any) -> int:
    try:
        return int(array.nbytes if hasattr(array, "nbytes") else memoryview(array).nbytes)
    except (TypeError, RuntimeError):  # it is sparse, say, and has no copy
        return 0
