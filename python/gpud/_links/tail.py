"""Finds the links of a client's message, once the rest of it has been pickled."""

from __future__ import annotations

import enum
import itertools
import threading
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

from gpud._links import generators, messages
from gpud._links.client_side import ClientSide, Sent, Sharing
from gpud._links.kinds import Way
from gpud._links.link import HAS_GLOBALS, INERT, MODEL, VARIABLE, Link
from gpud._links.members import SENT
from gpud._links.messages import Later, NewLinks, References, Tail
from gpud._links.table import Difference
from gpud._links.walk import Walk
from gpud._pickling.functions import copies_by_function
from gpud._pickling.pickling import Pickler

#: Calls that run side by side may each write their own part of an array of up to this size.
_MERGED_BYTES = 256 << 20
_SERVICES = ("ipykernel", "IPython", "tqdm")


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
        #: How many of the new links are of globals and changes, and not of the call's arguments.
        self._eager = 0
        #: The links that globals lead to, if there are models among them.
        self._watched: list[Link] = []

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
        self._eager = len(walk.found)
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
            return NewLinks.of(message.links, side.next_number, 1, side.links)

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
        message.links, self._eager = list(walk.found.values()), len(walk.found)
        if side.sharing is Sharing.LASTING:
            # The module's functions may use a model at any call, and not only when it is passed.
            self._watched = [each for each in message.links if each.role & MODEL]
            side.has_models |= bool(self._watched)
            for link in message.links[:1] if self._watched else ():
                link.role |= VARIABLE
        new = NewLinks.of(message.links, side.next_number, 1, side.links)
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
        for link in message.links:
            link.note_parts()
            if link.role & HAS_GLOBALS and link.kind.way is Way.FUNCTION:
                # Its module's variables outlive it here, so the link must last as its copy does.
                link.original = link.obj
        if side.sharing is not Sharing.LASTING:
            side.globals.note(message.globals)
            for link in message.links if side.sharing is Sharing.BESIDE else ():
                array = link.kind.array
                if array and not link.role & (MODEL | INERT) and _size(link.obj) <= _MERGED_BYTES:
                    link.original = array.copy(link.obj)
            return
        # Most arguments are not kept, and reading a large one would be wasted. But a change that
        # is made here during the call shows only against what was noted before it.
        arguments = message.links[self._eager :]
        may_change = bool(arguments and (self._lent or _has_other_threads()))
        for at, link in enumerate(message.links):
            if at < self._eager or (may_change and not link.role & MODEL):
                side.links.note_content(link)
            else:
                message.unnoted.append(link)
        message.watched = [e for e in message.links if not e.role & MODEL] + self._watched


def _pickled(pickler: Pickler) -> tuple[Container[int], dict[int, list[Any]]]:
    """The ids of the objects that it has written, and of the functions that went by value."""
    return pickler.memo.copy(), copies_by_function(pickler)


def _has_other_threads() -> bool:
    """Whether the program has one. Those of a notebook's kernel and the like do not count."""
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None)
        home = getattr(target, "__module__", None) or type(thread).__module__
        is_service = home.partition(".")[0] in _SERVICES or home == "gpud._client.idle_output"
        if thread is not threading.current_thread() and not is_service:
            return True
    return False


def _size(array: Any) -> int:
    try:
        return int(array.nbytes)
    except (AttributeError, RuntimeError):
        return 0


def _is_code(value: object) -> bool:
    return hasattr(type(value), "__get__")
