"""Keeps a client's links to one worker, and makes the changes that the worker's calls have made."""

from __future__ import annotations

import enum
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpud._adapters.protocols import Receiver, loading
from gpud._links import meanwhile, messages, stale
from gpud._links.changes import Change
from gpud._links.exchanged import Exchanged
from gpud._links.garbage import Collector
from gpud._links.globals import Globals
from gpud._links.link import MISSING, MODEL, UNKNOWN, Link
from gpud._links.members import Members, Table
from gpud._links.messages import Report, WriteBack
from gpud._links.overlapping import Overlaps
from gpud._links.table import Difference, Links
from gpud._pickling import pickling
from gpud._remote.read_copies import ReadCopies
from gpud._system import origins, signals
from gpud._system.collector import without_collections
from gpud._system.errors import Conflict, Error, TransferError, warn
from gpud._wire import frames
from gpud._wire.frames import Frame
from gpud._wire.payload import Payload


class Sharing(enum.Enum):
    #: A learner: objects stay linked from call to call.
    LASTING = enum.auto()
    #: An isolated call: all that it changes comes back.
    ONCE = enum.auto()
    #: The same, beside other calls that have the same objects.
    BESIDE = enum.auto()
    #: A task of a pool, whose copies are its own.
    NONE = enum.auto()


@dataclass
class Sent:
    """What one message adds. It counts only once the worker has loaded it."""

    serial: int
    is_call: bool
    links: list[Link] = field(default_factory=list)
    #: The links to watch from then on, and those on a tray, whose content has yet to be noted.
    watched: list[Link] = field(default_factory=list)
    unnoted: list[Link] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    globals: dict[str, Any] = field(default_factory=dict)
    classes: list[type] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    numbers: range = range(0)
    #: The links of the weights whose gradients it clears.
    cleared: list[int] = field(default_factory=list)
    #: If its arrays are still on a tray: gives one as it was sent, if it has changed here since.
    as_sent: Callable[[Link], Any] | None = None


_sides: weakref.WeakSet[ClientSide] = weakref.WeakSet()
#: Set by `_mirror/lazy_models.py`.
guard: Callable[[ClientSide], Callable[[], Error | None]] = lambda _: lambda: None  # noqa: E731
#: Held to change the user's objects, and to pickle them for a call that runs beside others.
turn = threading.RLock()
os.register_at_fork(after_in_child=turn._at_fork_reinit)  # type: ignore[attr-defined]


class ClientSide:
    def __init__(self, sharing: Sharing) -> None:
        self.sharing = sharing
        #: The learner's id, and what to do once it has ended or been let go of.
        self.learner: str | None = None
        self.on_end: Callable[[], object] = tuple
        self.links, self.globals, self.members = Links(), Globals(), Members()
        self.copies = ReadCopies(self.links.by_id)
        self.gradients = stale.Gradients()
        self._overlaps = Overlaps(self.links)
        self.meanwhile = meanwhile.Meanwhile(self.links)
        #: By number, the objects that the last result refers to. Their links may have gone.
        self._returned: dict[int, Any] = {}
        self.next_number = 1
        self.has_models = False
        self.serials = itertools.count()
        #: The messages of the last call, until the worker has answered it.
        self.sent: list[Sent] = []
        #: Those of submitted calls, which count as loaded until the worker reports on them all.
        self._assumed: list[Sent] = []
        #: The links that this side has dropped, and how many of them the last call told of.
        self.dropped: list[int] = []
        self.told = 0
        #: The links and globals whose changes the worker could not load.
        self.unloadable: set[int | str] = set()
        #: For the next call: the globals to send whole, and those to bring back.
        self.pushed: list[str] = []
        self.pulled: tuple[list[str], bool] = [], False
        #: During a call: the links whose objects have been written to here, as for another worker,
        #: and the names of such globals, and of such modules with a dot.
        self.overtaken: set[int | str] | None = None
        #: What the worker has sent since the last `settle`.
        self.inbox: list[Frame] = []
        self._write_back: Payload | None = None
        #: If the learner recovers: what has been sent since its snapshot, and what has come back.
        self.exchanged: tuple[Exchanged, Exchanged] | None = None
        others = weakref.WeakMethod(self._other_tables)
        self._collector = Collector(self.links, lambda: others()())  # type: ignore[misc]
        self.find = messages.resolver(self.links)
        with turn:
            _sides.add(self)

    def _other_tables(self) -> list[Links]:
        with turn:
            return [each.links for each in _sides if each is not self and each.links.by_id]

    @property
    def may_hear(self) -> bool:
        """Whether the worker may have something to report of the next call."""
        return bool(self.sent or self.links.by_id or self.globals or self.members)

    def is_as_told(self) -> bool:
        """Whether it is plain at a glance that the worker needs no news of links or globals."""
        if self.links.by_id or self.dropped or self.pushed or self.gradients.are_held:
            return False
        return self.globals.are_as_agreed()

    def take_finder(self) -> Callable[[Any], object] | None:
        """How to load a result that may hold the caller's own objects."""
        if self._returned:
            returned, self._returned = self._returned, {}
            return returned.__getitem__
        return self.find if self.sharing is not Sharing.LASTING and self.links.by_id else None

    def _links_of(self, numbers: Iterable[int]) -> Iterator[Link]:
        return filter(None, map(self.links.by_number.get, numbers))

    def is_in_another_call(self, obj: object) -> bool:
        others = [each for each in _sides if each is not self]
        return any(e.sharing is not Sharing.LASTING and id(obj) in e.links.by_id for e in others)

    def tidy(self) -> bool:
        """Lets go of what the user has. Returns whether anything is left to let go of later."""
        if not (self.sent or self._assumed):
            self.globals.let_go()
            with without_collections():
                self.dropped += self._collector.collect(self._has_nothing_to_send)
            self.meanwhile.let_go()
        return bool(self.links.by_id or self.globals)

    def _has_nothing_to_send(self, link: Link) -> bool:
        return not (self.links.is_watched(link) and self.links.compare(link))

    def discard_sent(self) -> None:
        """Forgets the messages that the worker has not loaded, or has kept nothing of."""
        for each in self.sent:
            for link in each.links:
                self.links.drop(link)
        self.sent = []

    def expect_writes(self, is_sure: bool = True) -> None:
        """Call it before the user's code runs here while a call is unanswered, or may run."""
        # The tray has its own copy of its arrays.
        on_tray = sum(len(each.unnoted) for each in self.sent)
        if not self.links.arrays or on_tray == len(self.links.by_id):
            return
        is_beside = self.sharing is Sharing.BESIDE
        if is_sure or is_beside or meanwhile.may_be_interrupted():
            pending = {d.link: d.content for each in self.sent for d in each.differences}
            self.meanwhile.keep_copies(meanwhile.AMPLE if is_beside else meanwhile.LITTLE, pending)

    def assume_loaded(self) -> None:
        """Lets the next call build on a submitted one that the worker has yet to come to."""
        with turn, without_collections():
            self.expect_writes()
            for each in self.sent:
                self._commit(each, set())
        self._assumed += self.sent or [Sent(-1, is_call=True)]
        del self.dropped[: self.told]
        self.sent, self.told = [], 0

    def forget_assumed(self) -> None:
        """For a worker that has crashed. `rewind` finds what the next one lacks."""
        self._assumed = []

    def _take_back_assumed(self, loaded: Container[int]) -> None:
        """Has whatever the worker could not load after all sent afresh."""
        assumed, self._assumed = self._assumed, []
        for each in (each for each in assumed if each.serial not in loaded):
            changed = [difference.link for difference in each.differences]
            self._collector.drop(numbers := [link.number for link in (*each.links, *changed)])
            self.dropped += numbers
            # Any global may hold what has changed.
            self.globals.send_again(list(self.globals.agreed if changed else each.globals))

    def close(self) -> None:
        self.sent, self.inbox, self.globals, self._assumed = [], [], Globals(), []
        self._returned = {}
        self.on_end()
        self.gradients.release_all()
        list(map(self.links.drop, list(self.links.by_number.values())))
        self.meanwhile.let_go()

    def keep_only(self, numbers: list[int], names: list[str]) -> None:
        """Forgets what a restored worker lacks, so that it is sent again when it is needed."""
        self._collector.drop(self.links.by_number.keys() - set(numbers) - self._unanswered())
        self.globals.keep_only(set(names))

    def rewind(self, numbers: list[int], names: list[str], own: list[int | str]) -> None:
        """For a worker that is back at a snapshot, in which the learner had changed `own`."""
        assert self.exchanged is not None
        (sent, back), its_own = self.exchanged, set(own)
        again = (sent.globals | (back.globals - its_own)) & self.globals.agreed.keys()
        self.dropped = [number for number in numbers if number not in self.links.by_number]
        self.told = 0
        self.keep_only(numbers, names)
        self.globals.agreed.update(dict.fromkeys(again, UNKNOWN))
        with self._collector.noting(list(self._links_of({*sent.links, *back.links}))):
            sent.send_again(self.links)
            back.send_again(self.links, but=its_own)

    def _unanswered(self) -> set[int]:
        return {link.number for each in self.sent for link in each.links}

    def settle(self, receiver: Receiver, title: str, was_answered: bool) -> Error | None:
        """Acts on what the worker has said of the last call. Returns what could not be done."""
        failure = None
        while self.inbox:
            with signals.interrupts_deferred(), turn, without_collections():
                if (frame := self.inbox.pop(0)).kind == frames.WRITE_BACK:
                    self._write_back = frame.body
                    continue
                report: Report = pickling.load(frame.body, receiver)
                payload, self._write_back = self._write_back, None
                failure = self._take(report, payload, receiver) or failure
            for names in report.trained:
                warn(
                    f"{title} has changed {names}, which is its own from now on, and yours stays "
                    "as it was; read it from the learner, or use gpud.pull for a global"
                )
        if was_answered:
            del self.dropped[: self.told]
            self.told = 0
            # Every message ahead of a call gets a report, unless it could not be loaded.
            for each in self.sent:
                if not each.is_call:
                    self.unloadable.update(each.globals, (d.link.number for d in each.differences))
                    break
        else:
            self._returned = {}
        self.overtaken = None if was_answered else self.overtaken
        if self.sharing is Sharing.LASTING:
            self.discard_sent()
        return failure

    def _take(self, report: Report, payload: Payload | None, receiver: Receiver) -> Error | None:
        loaded = [each for each in self.sent if each.serial in report.loaded]
        self.sent = [each for each in self.sent if each.serial not in report.loaded]
        self._take_back_assumed(set(report.loaded))
        dropped = set(report.dropped)
        if self.sharing is Sharing.LASTING:
            for each in loaded:
                self._commit(each, dropped)
        self._find_rewritten(loaded)
        self.globals.follow_report(report.own, report.forgotten, report.known)
        self._returned = {link.number: link.obj for link in self._links_of(report.returned)}
        self.gradients.release(self._links_of(report.fresh))
        failure: Error | None = None
        if report.failure is not None:
            failure = _not_back(report.failure)
        elif payload is not None:
            try:
                self.meanwhile.before_loading(self._links_of(report.touched))
                failure = self._write(pickling.load(payload, receiver, find=self.find), receiver)
            except Exception as error:
                # The two sides now differ, so these objects must be sent afresh.
                self._collector.drop(report.touched)
                self.dropped += report.touched
                failure = _not_back(repr(error))
        stale.set_outdated(self._links_of(report.outdated), True)
        stale.set_outdated(self._links_of(report.fresh), False)
        # An object whose copy did not keep a part as it came will show only in its pickle.
        holders = [e for each in loaded for e in each.links if e.kind.array is None]
        holders = holders if self.sharing is Sharing.LASTING and dropped else []
        kept = [e for e in holders if e.obj is not None and e.number not in dropped]
        written = {e for e in kept if e.is_closed and self.links.has_new_values(e)}
        self._collector.drop(report.dropped)
        self.meanwhile.after_writing()
        self.gradients.hold(self._links_of(report.gradients))
        for link in self._links_of(report.optimizers):
            stale.expose_resets(link, [self.links, *self._other_tables()])
        for link in kept:
            self.links.note_content(link)
            link.content = MISSING if link in written else link.content
        return failure

    def _find_rewritten(self, loaded: list[Sent]) -> None:
        """Notes the arrays of a tray that were written to here during the call."""
        for each in loaded:
            for link in each.links if each.as_sent else ():
                if (
                    each.as_sent
                    and link.obj is not None
                    and (old := each.as_sent(link)) is not None
                ):
                    self.meanwhile.note_rewritten(link, old)

    def _commit(self, sent: Sent, dropped: set[int]) -> None:
        with self._collector.noting([each.link for each in sent.differences]):
            for each in sent.differences:
                if each.link.obj is not None:
                    self.links.note_as_sent(each)
        self.unloadable -= {*sent.globals, *(each.link.number for each in sent.differences)}
        list(map(self.links.note_content, sent.unnoted))
        self.links.watch(e for e in sent.watched if e.obj is not None and e.number not in dropped)
        self._collector.suspect(sent.links)
        self.globals.note(sent.globals)
        if self.exchanged is not None:
            self.exchanged[0].note((each.change for each in sent.differences), sent.globals)
        self.gradients.release(self._links_of(sent.cleared))
        list(map(self.members.note, sent.classes))
        list(map(self.members.note, sent.tables))

    def _write(self, back: WriteBack, receiver: Receiver) -> Error | None:
        new = back.new.adopt(self.links)
        self.has_models |= any(link.role & MODEL for link in new)
        by_number = self.links.by_number
        incoming, clashing = self._merged(back)
        overlap = self._overlaps.check(incoming, new) if self.sharing is Sharing.LASTING else None
        incoming += self.links.completed(back.pulled)
        changed = [by_number[each.number] for each in incoming]
        if self.exchanged is not None:
            self.exchanged[1].note(incoming, back.globals)
        outer, loading.receiver = loading.receiver, receiver
        try:
            with self._collector.noting(changed):
                failures = self.links.apply(incoming, self.globals.rebind) + back.missing
        finally:
            loading.receiver = outer
        self.copies.take_written(link.obj for link in changed)
        for link, _ in clashing:
            # What is here is what the worker gets next.
            link.content = link.content if link.content is None else MISSING
        clashes = [_name(link) for link, _ in clashing]
        put_back = guard(self)
        is_beside = self.sharing is Sharing.BESIDE
        clashes += self.globals.assign(back.globals, self.pulled[0], is_beside)
        for member in back.members:
            self.members.assign(*member)
        rival = put_back()
        for link in new:
            self.links.note_content(link)
        are_followed = back.globals or any(
            self.links.is_watched(e) and e.role & MODEL for e in changed
        )
        self.links.watch(link for link in new if are_followed or not link.role & MODEL)
        self._collector.suspect(new)
        for other in _sides:
            if other is not self and other.overtaken is not None:
                twins = filter(None, (other.links.by_id.get(id(link.obj)) for link in changed))
                other.overtaken.update(each.number for each in twins)
                other.overtaken.update(back.globals)
        if clashes:
            versions = [(e.obj, c.content) for e, c in clashing if c.content is not None]
            return changed_twice(clashes[0], versions)
        return _not_back(failures[0]) if failures else rival or overlap

    def _merged(self, back: WriteBack) -> tuple[list[Change], list[tuple[Link, Change]]]:
        """The changes that undo nothing which was done here during the call, and the others."""
        incoming, clashing = [], []
        for change in back.changes:
            if (link := self.links.by_number.get(change.number)) is None:
                continue
            is_refused = change.content is not None and change.number in back.refused
            merged = (
                None if is_refused else self.meanwhile.merged(change, link, self.overtaken or ())
            )
            if merged is None:
                clashing.append((link, change))
            else:
                incoming.append(merged)
        return incoming, clashing


def overtake(modules: set[str]) -> None:
    """Tells the calls under way that one of them has changed these modules."""
    with turn:
        for side in _sides:
            if side.overtaken is not None:
                side.overtaken.update(f"{name}." for name in modules)


def changed_twice(name: str, versions: Sequence[tuple[Any, Any]] = ()) -> Conflict:
    """`versions` pairs each array or closed object that stays as it is with the call's copy."""
    error = Conflict(
        f"{name} was changed both by this call and, meanwhile, here or by another",
        "have each call make its own, as with copy.deepcopy, and return what it finds; "
        "or run one at a time, as with map(items, max_workers=1)"
        + ". `error.versions` pairs your object with the call's copy"
        * bool(versions),
    )
    error.versions = list(versions)  # type: ignore[attr-defined]
    return error


def _name(link: Link) -> str:
    name = next((name for name, value in origins.main().items() if value is link.obj), None)
    return f"`{name}`" if name else f"a {type(link.obj).__name__}"


def _not_back(why: str) -> Error:
    return TransferError(
        f"the call has run, but what it changed in your objects is not all here: {why}",
        "return that value, or pass gpud.ref(...) to keep it here",
    )
