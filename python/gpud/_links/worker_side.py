"""Keeps a worker's links to one client: takes the client's changes, and finds a call's."""

from __future__ import annotations

import types
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from gpud._adapters.contents import Contents
from gpud._links import changes, generators, kinds, namespace
from gpud._links.changes import Change
from gpud._links.garbage import Collector
from gpud._links.link import DATA, GLOBAL, INERT, MODEL, OWN, TRAINED, Link, children
from gpud._links.members import Members, Owner, Table
from gpud._links.messages import NewLinks, Report, Tail
from gpud._links.namespace import Namespace
from gpud._links.owners import Owners
from gpud._links.table import Difference, Links
from gpud._links.writing_back import Found, pickle_write_back
from gpud._pickling import anatomy
from gpud._pickling.pickling import Pickler
from gpud._pickling.state import state
from gpud._remote import originals, views
from gpud._remote.objects import Objects
from gpud._remote.protocols import READS
from gpud._system.collector import without_collections
from gpud._system.errors import Conflict, InvalidRequest
from gpud._wire import greeting
from gpud._wire.payload import Payload
from gpud._wire.tray import Tray


@dataclass
class _Call:
    """What has come with the present call, and what it has done."""

    #: Whether the client needs a report even if no link is kept.
    is_news: bool = False
    loaded: list[int] = field(default_factory=list)
    new: list[Link] = field(default_factory=list)
    given: list[Link] = field(default_factory=list)
    pulled: tuple[list[str], bool] = ([], False)
    dropped: list[int] = field(default_factory=list)
    touched: list[int] = field(default_factory=list)
    #: For a call that `direct` has packed: its serial, and the links that nothing watches yet.
    direct: tuple[int, list[Link]] | None = None
    #: By id, how each of its arrays arrived: its form, its place on the tray, address and size.
    arrays: dict[int, tuple[object, int, int, int]] = field(default_factory=dict)
    #: Those that the present message brings. They are noted once their members have links.
    tables: list[Table] = field(default_factory=list)
    #: By serial, what has become of each copy that the present message passes back, and its value.
    passed_back: dict[int, tuple[int, Any]] = field(default_factory=dict)


class WorkerSide:
    def __init__(self, objects: Objects) -> None:
        self.links, self.members = Links(), Members()
        #: Which process the client is.
        self.home = b""
        self.process: greeting.Identity | None = None
        self.owners = Owners(self.links, objects, lambda: self.namespace)
        self.call = _Call()
        self._objects = objects
        self._collector = Collector(
            self.links, is_in_use=objects.holds, is_original=lambda link: link.number < 0
        )
        #: The worker's own links count down, and the client's up.
        self._next_number = -1
        #: Gives any members that must go back along with the changes to these objects.
        self.about: Callable[[list[Any]], list[Any]] = lambda changed: []
        #: Why a change of the client's could not be made.
        self._failure: str | None = None
        self._lagging: set[int] = set()
        self.tray: Tray | None = None

    @property
    def namespace(self) -> Namespace:
        return namespace.of_client(self.home, self.process)

    def meet(self, home: bytes) -> None:
        """Learns which process the client is. It may have been connected before."""
        if home != self.home:
            self.home = home
            for name, value in self.namespace.clients.items():
                if not callable(value):
                    self.owners.tell("known", name)

    # What a client's message brings.

    def take(self, incoming: list[Change], are_pushed: bool, tail: Tail) -> None:
        call, owners = self.call, self.owners
        for generator, seed in tail.reseeded:
            generators.reseed(generator, seed)
        incoming, late = self._converted(incoming, tail.late_changes)
        if late and owners.clashing(late):
            raise Conflict(
                "you and the learner have each changed a model that you are passing to it again",
                "to send yours, pass copy.deepcopy(model)",
            )
        names, only_data = tail.pulled or ([], False)
        if missing := [n for n in names if not only_data and n not in self.namespace.variables]:
            raise InvalidRequest(f"the learner has no global named {missing[0]!r}")
        call.pulled = names, only_data
        if tail.pulled is None:
            owners.followed, self.members = set(), Members()
        with without_collections():
            self._adopt(new := tail.new.adopt(self.links))
            if call.passed_back:
                self._take_back(tail.new)
        call.new += new
        while call.tables:
            if (table := call.tables.pop()) not in self.members and tail.pulled is not None:
                self.members.note(table)
        call.given += filter(None, map(self.links.by_number.get, tail.given))
        owners.models.follow(filter(None, map(self.links.by_number.get, tail.followed)))
        if incoming or late:
            call.is_news = True
            if are_pushed:
                owners.contested -= {each.number for each in incoming}
                owners.models.agree(self._links_of(incoming))
            self._apply(
                self.links.completed(incoming) if are_pushed else owners.uncontested(incoming)
            )
            self._apply(late)
        for link in (*call.given, *new):
            if link.kind.array is not None and link.role & MODEL and not link.role & TRAINED:
                link.original = link.kind.array.alias(link.obj)
        call.loaded.append(tail.serial)

    def _take_back(self, new: NewLinks) -> None:
        """The client may have several copies of one object of the learner's. Each gets a link."""
        passed_back, self.call.passed_back = self.call.passed_back, {}
        own = {id(each) for outcome, each in passed_back.values() if outcome == views.OWN}
        self.call.new += self._adopt_repeats(new, own)
        linked = set(map(id, new.objects))
        for serial, (outcome, each) in passed_back.items():
            # A tuple of a cycle needs no link.
            told = outcome if id(each) in linked or isinstance(each, tuple) else views.SEPARATE
            self._objects.views.note_passed_back(serial, told)

    def _adopt_repeats(self, new: NewLinks, ids: Container[int]) -> list[Link]:
        found = []
        for number, obj, role in zip(new.numbers, new.objects, new.roles, strict=True):
            if number not in self.links.by_number and id(obj) in ids:
                found.append(link := Link(obj, kinds.of(type(obj)), role))
                link.number = number
                link.note_parts()
                self.links.add_repeat(link)
        self._watch(found)
        return found

    def take_array(self, array: Contents, layout: Any, place: int, nbytes: int) -> Any:
        assert self.tray is not None
        made, address = array.blank(layout)
        self.tray.take(place, address, nbytes)
        self.call.arrays[id(made)] = array.form(made)[0], place, address, nbytes
        return made

    def take_direct(self, serial: int, first_number: int, objects: list[Any]) -> None:
        links = [Link(obj, kinds.of(type(obj)), DATA) for obj in objects]
        for number, link in enumerate(links, first_number):
            link.number = number
            if link.kind.array is None:
                link.note_parts()
            else:
                link.attributes = dict(link.kind.array.plain_fields)
        self.call.direct = serial, links
        self.links.add(links)

    def _settle_direct(self, may_drop: bool) -> None:
        """Forgets arguments that are as they came and that nothing holds, and adopts any others."""
        call = self.call
        assert call.direct is not None
        (serial, links), call.direct, written = call.direct, None, []
        for link in links:
            if (array := link.kind.array) is None:
                may_drop = may_drop and changes.are_same(link.obj, link.items)
                continue
            (before, *span), (now, is_bare) = call.arrays[id(link.obj)], array.form(link.obj)
            if now != before or not (self.tray and self.tray.has(*span)):
                written.append((link, before))
            may_drop = may_drop and is_bare and not written
        call.arrays.clear()
        left = self._collector.drop_unheld(links) if may_drop else links
        # The client drops the links of a message that no report names.
        if left:
            call.loaded.append(serial)
            call.new += links
            call.dropped += [link.number for link in links if link.obj is None]
            # An interrupt may have cut `take_direct` short.
            self.links.add(left)
            self._adopt(left)
            for link, before in written:
                link.content = before

    def _converted(self, *lists: list[Change]) -> tuple[list[Change], ...]:
        """The client's changes, naming a model's present buffers and not those that it sent."""
        if not any(each.number in self.owners.models.parts for some in lists for each in some):
            return lists
        new = self.links.follow_conversions(self.owners.models.parts.values())
        return tuple([c.with_values(lambda v: new.get(id(v), v)) for c in some] for some in lists)

    def drop(self, numbers: list[int]) -> None:
        self.owners.before_dropping(numbers)
        self._collector.drop(numbers)
        self.owners.forget(numbers)

    def check(self) -> None:
        """Raises, before the user's code runs, if it would not see what the client has."""
        if (failure := self._failure) is not None:
            self._failure = None
            raise Conflict(f"your change has not reached the learner: {failure}", "send a new one")
        self.owners.check()

    def _adopt(self, new: list[Link]) -> None:
        self._watch(new)
        self._collector.suspect(new)

    def _watch(self, new: list[Link]) -> None:
        for link in new:
            self.links.note_content(link)
            self.owners.models.note(link)
        self.links.watch(link for link in new if not link.role & MODEL)

    def _links_of(self, incoming: list[Change]) -> list[Link]:
        return [link for each in incoming if (link := self.links.by_number.get(each.number))]

    def _apply(self, incoming: list[Change]) -> None:
        changed = self._links_of(incoming)
        if self.links.has_repeats and _are_at_odds(incoming, self.links):
            self._failure = "you have changed two copies of one of its values"
        with self._collector.noting(changed):
            failures = self.links.apply(incoming, self.owners.rebind)
        list(map(self.owners.models.note, changed))
        self._failure = failures[0] if failures else self._failure

    # What a call has changed.

    def number_in_result(self, value: object) -> int | None:
        """The link by which a part of a result goes back as the client's own object."""
        link, owners = self.links.by_id.get(id(value)), self.owners
        if link is None or owners.contested or not self._is_as_the_clients(value):
            return None
        owners.tell("returned", link.number)
        return link.number

    def _is_as_the_clients(self, value: object) -> bool:
        """Not if it holds a model, a graph, a handle's value, or what stays behind a proxy."""
        pending, seen = [value], set()
        for obj in pending:
            if id(obj) not in seen:
                seen.add(id(obj))
                link = self.links.by_id.get(id(obj))
                if link and (link.role & (MODEL | INERT) or _has_graph(link)):
                    return False
                if link or type(obj) in anatomy.CONTAINERS or isinstance(obj, tuple):
                    pending += children(obj, kinds.of(type(obj)))
        return not self._objects.staying(value, copy_records=True)

    def after_call(
        self, operation: str, make_pickler: Callable[[], Pickler]
    ) -> tuple[Payload | None, Report | None]:
        """The pickled `WriteBack` and the `Report`, each if there is anything to say."""
        call, owners = self.call, self.owners
        # First, since a container that the learner has dropped may hold linked objects.
        originals.sweep()
        if call.direct is not None:
            self._settle_direct(may_drop=True)
        has_links = call.loaded or self.links.by_id
        if not (has_links or owners.news or owners.assigned() or self.members.changed()):
            return None, None
        payload, failure = None, None
        if operation not in READS or call.pulled[0]:
            with without_collections():
                try:
                    payload = self._write_back(operation, make_pickler)
                    if operation != "run" and owners.models.is_argument_newly_trained():
                        owners.tell("trained", "a model that you passed")
                    owners.models.tell_of_gradients()
                except Exception as error:
                    failure = f"{type(error).__name__}: {error}"
                if operation != "run":
                    call.dropped += self._collector.collect()
                    owners.forget(call.dropped)
                    if call.dropped:
                        originals.sweep()
        for link in (*call.given, *call.new):
            link.original = link.original if link.role & GLOBAL else None
        news, owners.news, self.call = owners.news, {}, _Call()
        # Without a report, the client takes it that no link was kept, and nothing else happened.
        is_assumed = len(call.dropped) == len(call.new) and all(e.obj is None for e in call.new)
        if is_assumed and not (call.is_news or payload or failure or news):
            return None, None
        return payload, Report(call.loaded, call.dropped, call.touched, failure, **news)

    def _write_back(self, operation: str, make_pickler: Callable[[], Pickler]) -> Payload | None:
        is_last, owners = operation == "run", self.owners
        pulled = self._pulled()
        # A model that a learner is built from is the learner's from the start.
        given = [] if operation == "create" else self.call.given
        for link in self.call.given if operation == "create" else ():
            link.role |= OWN
        models = [*owners.models.parts.values()] if is_last else given
        touched = [] if is_last else owners.models.touched()
        if models or pulled or touched:
            self.links.follow_conversions(owners.models.parts.values())
            touched = touched and owners.models.touched()
        reached = self.links.reach(pulled.values())
        whole = [each for link in reached if (each := self.links.compare(link, as_new=True))]
        is_whole = {each.link.number for each in whole}
        asked = {link.number for link in models} | is_whole
        scanned = [*self.links.scan(), *filter(None, map(self.links.compare, touched))]
        scanned = [_without_moves(each) for each in scanned if each.link.number not in asked]
        passed = [
            each
            for link in models
            if link.number not in is_whole and (each := self.links.compare(link))
        ]
        differences = [*owners.without_training(scanned), *map(_without_moves, passed)]
        assigned = owners.take_assigned(is_last) | pulled
        members = self.about([*(e.link.obj for e in (*differences, *whole)), *assigned.values()])
        members += [each for each in self.members.take_changes() if self._goes_back(*each)]
        found = Found(differences, whole, assigned, members)
        owners.models.agree(link for link in (*given, *reached) if link.role & TRAINED)
        if not any(found):
            return None
        every = [*found.differences, *whole]
        numbers = [each.link.number for each in every]
        by_value = is_last or bool(pulled) or any(each.link.role & MODEL for each in every)
        try:
            payload, new = pickle_write_back(
                found, self.links, self._next_number, make_pickler, self._objects, by_value, is_last
            )
        except Exception:
            # Otherwise every later call would fail in the same way.
            self.call.dropped += numbers
            self.drop(numbers)
            list(map(owners.make_own, found.globals))
            raise
        self._next_number -= len(new)
        self.call.touched += [*numbers, *(link.number for link in new)]
        if not is_last:
            self._note(every, new)
            owners.contested -= is_whole
            list(map(owners.agree, found.globals))
            state.assigned.difference_update(pulled)
            state.given.update(pulled)
        return payload

    def _pulled(self) -> dict[str, Any]:
        names, only_data = self.call.pulled
        found = {n: self.namespace.variables[n] for n in names if n in self.namespace.variables}
        return {
            n: v for n, v in found.items() if not (only_data and self._objects.staying(v, True))
        }

    def _goes_back(self, owner: Owner, name: Any, value: object) -> bool:
        """Whether the client gets a class's new attribute. Python keeps notes in special ones."""
        if isinstance(owner, Table):
            return True
        if name.startswith("__") or type(value) is types.FunctionType:
            return False
        if self.owners.holds_model(value):
            self.owners.made.append((owner, name, value))
            return False
        return not callable(value)

    def _note(self, differences: list[Difference], new: list[Link]) -> None:
        self.links.add(new)
        for link in new:
            link.note_parts()
        self._adopt(new)
        with self._collector.noting([each.link for each in differences]):
            for each in differences:
                self.links.note(each)
                self.owners.models.note(each.link)

    # Parking.

    def describe(self, needed: set[str]) -> dict[str, Any]:
        """The links for a snapshot, without those that only needless globals hold."""
        owners, variables = self.owners, self.namespace.variables
        if self.call.direct is not None:
            self._settle_direct(may_drop=False)
        self.links.follow_conversions(owners.models.parts.values())
        # The namespace refers to each twice.
        spare = [id(variables.get(name)) for name in owners.followed - needed] * 2
        with without_collections():
            needless = set(self._collector.needless(spare))
            links = [each for each in self.links.by_number.values() if each not in needless]
            lags = [self.links.lag(each) for each in map(self.links.compare, links) if each]
        return {
            "links": ([e.number for e in links], [e.obj for e in links], [e.role for e in links]),
            "lags": lags,
            "next": self._next_number,
            "followed": sorted(needed & owners.followed),
            "own": sorted(owners.own - owners.followed),
            "contested": sorted(owners.contested),
            "untold": sorted(owners.models.outlines),
        }

    def adopt(self, described: dict[str, Any]) -> None:
        owners = self.owners
        with without_collections():
            new = (saved := NewLinks(*described["links"])).adopt(self.links)
            # Also first, or a part that the client has never had would pass for a hidden one.
            self._set_lags(described["lags"])
            self._adopt(new)
            self._adopt_repeats(saved, self.links.by_id)
            self.links.pin_tables(new)
        self._set_lags(described["lags"])
        self._lagging = {number for number, *_ in described["lags"]}
        self._next_number = described["next"]
        owners.followed = set(described["followed"]) & self.namespace.clients.keys()
        owners.own, owners.contested = set(described["own"]), set(described["contested"])
        for number in owners.models.outlines.keys() - set(described["untold"]):
            del owners.models.outlines[number]
        owners.may_refuse = bool(owners.contested or self.namespace.disputed)
        for cls in [cls for cls, home in state.homes.items() if home == self.home]:
            self.members.note(cls)

    def _set_lags(self, lags: list[Any]) -> None:
        for number, *parts in lags:
            if link := self.links.by_number.get(number):
                self.links.set_lag(link, *parts)

    def own(self) -> list[int | str]:
        """The globals and the links of models that were the learner's own when it was restored."""
        parts = self.owners.models.parts.values()
        models = [e.number for e in parts if e.role & TRAINED or e.number in self._lagging]
        return [*models, *self.owners.own]

    def kept(self) -> tuple[list[int], list[str]]:
        """For a client that reconnects after a restore: the links and the globals that are left."""
        return list(self.links.by_number), [*self.owners.followed, *self.owners.own]


def _are_at_odds(incoming: list[Change], links: Links) -> bool:
    """Whether two of these changes are to one object, and one would undo the other."""
    earlier: dict[int, Change] = {}
    for change in incoming:
        if (link := links.by_number.get(change.number)) is not None:
            other = earlier.setdefault(id(link.obj), change)
            if other is not change and changes.clash(change, other, link):
                return True
    return False


def _has_graph(link: Link) -> bool:
    return link.kind.array is not None and getattr(link.obj, "requires_grad", False)


def _without_moves(difference: Difference) -> Difference:
    """A tensor that has only been moved to a GPU need not send its values back."""
    link, change, array = difference.link, difference.change, difference.link.kind.array
    has_moved = array is not None and any(map(change.attributes.__contains__, array.places))
    is_candidate = has_moved and change.content is not None and link.original is not None
    if is_candidate and array is not None and array.have_same_values(link.obj, link.original):
        return difference._replace(change=change._replace(content=None))
    return difference
