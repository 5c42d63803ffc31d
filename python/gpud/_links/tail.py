"""Finds the links of a client's message, once the rest of it has been pickled."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

from gpud._links import generators, kinds, meanwhile, messages
from gpud._links.client_side import ClientSide, Sent, Sharing
from gpud._links.digests import Digest, digest
from gpud._links.kinds import Way
from gpud._links.link import HAS_GLOBALS, INERT, MISSING, MODEL, VARIABLE, Link
from gpud._links.members import SENT
from gpud._links.messages import Later, NewLinks, References, Tail
from gpud._links.table import Difference
from gpud._links.walk import Walk
from gpud._pickling.functions import copies_by_function
from gpud._pickling.pickling import Pickler


class TailFinder:
    def __init__(
        self,
        side: ClientSide,
        message: Sent,
        references: References,
        lent: Collection[int],
        differences: Sequence[Difference],
    ) -> None:
        self._side, self._message, self._references = side, message, references
        self._lent, self._differences = lent, list(differences)
        #: The links that globals lead to, if there are models among them.
        self._watched: list[Link] = []
        #: If other code may write to them: by id, arrays and tables, each with its stamp or digest
        #: from before it was read.
        self._early: dict[int, tuple[object, object]] | None = None

    def watch(self, pickler: Pickler, copied: object) -> None:
        """Call it before the pickling. A write during that would pass for what was sent."""
        if self._side.sharing is Sharing.NONE or not meanwhile.may_be_interrupted():
            return
        early = self._early = {}

        def before_reading(obj: Any) -> None:
            kind = kinds.of(type(obj))
            is_new = (kind.array or kind.is_sealed) and id(obj) not in early
            # The learner's own copy of a model gets no links.
            if is_new and (copied is None or not kinds.is_model(obj)):
                early[id(obj)] = obj, _content(obj)

        pickler.before_reading = before_reading

    def _stamp_buffers(self, pickler: Pickler, links: list[Link]) -> None:
        """The pickler shows no `bytearray` to its hook, so those are read a second time."""
        if self._early is not None:
            unseen = [e.obj for e in links if type(e.obj) is bytearray]
            if unseen := [each for each in unseen if id(each) not in self._early]:
                self._early |= {id(each): (each, _content(each)) for each in unseen}
                pickler.second_passes.add(lambda _: True)

    def find(
        self, pickler: Pickler, captured: Sequence[Any], given: list[Any], copied: Any
    ) -> Tail:
        side, message = self._side, self._message
        walk = Walk(side.links, *_pickled(pickler), self._lent)
        is_lasting = side.sharing is Sharing.LASTING
        shared = [*message.globals.values(), *captured]
        # An enum fills its tables as its members are loaded.
        for cls in (each for each in message.classes if not issubclass(each, enum.Enum)):
            shared += [v for n, v in vars(cls).items() if n[:2] != "__" and not _is_code(v)]
        message.tables = pickler.scratch.get(SENT, [])
        shared += [each for table in message.tables for each in table.held()]
        walk.add(shared + ([] if is_lasting else pickler.functions))
        for each in self._differences:
            walk.add(each.change.values(), each.link.role & ~INERT)
        reseeded = [] if is_lasting else self._reseeded(walk)
        if side.sharing is Sharing.NONE:
            return Tail(message.serial, [], NewLinks(range(0), [], b""), [], [], reseeded, None)
        walk.add(given)
        if copied is not None:
            walk.add_hooks(copied)
        walk.finish()
        models, late = [], []
        if is_lasting and (side.has_models or any(e.role & MODEL for e in walk.found.values())):
            side.has_models = True
            held = [each.change.values() for each in self._differences if self._is_watched(each)]
            self._watched = side.links.reach([*shared, *itertools.chain(*held)], walk.found)
            models = [e for e in side.links.reach(given, walk.found) if e.role & MODEL]
            resting = [e for e in (*models, *self._watched) if self._is_resting(e)]
            late = list(filter(None, map(side.links.compare, dict.fromkeys(resting))))
        message.differences = [*self._differences, *late]

        def new_links() -> NewLinks:
            if late:
                walk.look_again(*_pickled(pickler))
                for each in late:
                    walk.add(each.change.values(), each.link.role)
                walk.finish()
            message.links = list(walk.found.values())
            self._stamp_buffers(pickler, message.links)
            return NewLinks.of(message.links, side.next_number, 1)

        # Links get their numbers only once `late` has been pickled, since it may bring more.
        whole = [
            self._references.whole(messages.without_transient(d, Pickler).change) for d in late
        ]
        numbers = Later(lambda: [link.number for link in models])
        followed = Later(lambda: [link.number for link in self._watched if link.role & MODEL])
        pulled = side.pulled if message.is_call else ([], False)
        fields: Any = message.serial, whole, Later(new_links), numbers, followed, reseeded, pulled
        return Tail(*fields)

    def of_existing(
        self, root: object, parts: Container[int], finding: Callable[[list[Any]], Any]
    ) -> Tail:
        """For objects that do not travel. `finding` gives what to pickle for a list of them."""
        side, message = self._side, self._message
        walk = Walk(side.links, parts)
        walk.add([root])
        walk.finish()
        message.links = list(walk.found.values())
        if side.sharing is Sharing.LASTING:
            # The module's functions may use a model at any call, and not only when it is passed.
            self._watched = [each for each in message.links if each.role & MODEL]
            side.has_models |= bool(self._watched)
            for link in message.links[:1] if self._watched else ():
                link.role |= VARIABLE
        new = NewLinks.of(message.links, side.next_number, 1)
        new = NewLinks(new.numbers, finding(new.objects), new.roles)
        followed = [link.number for link in self._watched]
        return Tail(message.serial, [], new, [], followed, [], ([], False))

    def _is_watched(self, difference: Difference) -> bool:
        return self._side.links.is_watched(difference.link)

    def _is_resting(self, link: Link) -> bool:
        """Whether it is part of a model that an earlier call passed, and that no global holds."""
        is_old = link.number in self._side.links.by_number and link.role & MODEL
        is_sent = any(link.number in each.numbers for each in self._side.sent)
        return bool(is_old) and not is_sent and not self._side.links.is_watched(link)

    def _reseeded(self, walk: Walk) -> list[tuple[Any, int]]:
        """Calls that run side by side would each draw the same numbers from a global generator."""
        found, side = [], self._side
        for link in walk.found.values():
            is_shared = side.sharing is not Sharing.ONCE or side.is_in_another_call(link.obj)
            is_candidate = link.kind.way is Way.CLOSED and is_shared
            if is_candidate and (seed := generators.next_seed(link.obj)) is not None:
                link.role = INERT
                found.append((link.obj, seed))
        return found

    def register(self) -> None:
        """Once the message is whole: adds its links, with their states as they were pickled."""
        side, message = self._side, self._message
        if side.sharing is Sharing.NONE:
            message.globals = {}
            return
        side.links.add(message.links)
        message.numbers = range(side.next_number, side.next_number + len(message.links))
        side.next_number += len(message.links)
        # First, since reading a nested tensor changes its parts.
        for link in filter(_is_array, message.links):
            self._note_content(link)
        for link in message.links:
            link.note_parts()
            if link.role & HAS_GLOBALS and link.kind.way is Way.FUNCTION:
                # Its module's variables outlive it here, so the link must last as its copy does.
                link.original = link.obj
        for link in itertools.filterfalse(_is_array, message.links):
            self._note_content(link)
        message.differences = list(map(side.links.as_sent, message.differences))
        if side.sharing is not Sharing.LASTING:
            side.globals.note(message.globals)
            if side.sharing is Sharing.BESIDE or self._early is not None:
                side.meanwhile.keep_outlines(message.links)
        else:
            message.watched = [e for e in message.links if not e.role & MODEL] + self._watched

    def _note_content(self, link: Link) -> None:
        _, early = (self._early or {}).get(id(link.obj), (None, None))
        if link.kind.array and early is not None and type(early) is not Digest:
            link.content = None if link.role & INERT else early
            return
        self._side.links.note_content(link)
        if early is None or link.content in (None, early):
            return
        # Its parts with links may make all the difference. Or its pickle is never the same.
        if (now := _content(link.obj)) != early and now == _content(link.obj):
            link.content = MISSING


def _is_array(link: Link) -> bool:
    return link.kind.array is not None


def _content(obj: Any) -> object:
    array = kinds.of(type(obj)).array
    if array is not None and not array.is_followed(obj):
        return None
    return digest(obj, {}) if (found := array and array.stamp(obj)) is None else found


def _pickled(pickler: Pickler) -> tuple[Container[int], dict[int, list[Any]]]:
    """The ids of the objects that it has written, and of the functions that went by value."""
    return pickler.memo.copy(), copies_by_function(pickler)


def _is_code(value: object) -> bool:
    return hasattr(type(value), "__get__")
