"""Keeps a worker's links to one client: takes the client's changes, and finds a call's."""

from __future__ import annotations

import gc
import time
import types
from collections.abc import Iterable
from typing import Any

from gpud._links import changes, generators, kinds, messages, namespace
from gpud._links.changes import Change
from gpud._links.garbage import Collector
from gpud._links.link import MISSING, MODEL, Link, attributes_of, changeable, children
from gpud._links.members import Members
from gpud._links.messages import PUSHED, NewLinks, Report, Tail
from gpud._links.namespace import Namespace
from gpud._links.table import Difference, Links
from gpud._links.writing_back import Found, pickle_write_back
from gpud._pickling.state import state
from gpud._remote.objects import Objects
from gpud._remote.protocols import READS
from gpud._system.errors import Conflict, InvalidRequest
from gpud._wire import greeting
from gpud._wire.payload import Payload

#: Looking at the models that have not been changed yet takes at most this share of the time.
_SHARE_OF_TIME = 0.02


class WorkerSide:
    def __init__(self, objects: Objects) -> None:
        self.links = Links()
        self.home = b""
        self.process: greeting.Identity | None = None
        self._objects = objects
        self._collector = Collector(self.links, is_in_use=objects.holds)
        self._members = Members()
        #: The worker's own links count down, and the client's up.
        self._next_number = -1
        #: The globals whose changes the client sends, and whose changes go back.
        self._followed: set[str] = set()
        #: Those of its globals that have become the learner's.
        self._own: set[str] = set()
        self._models: dict[int, Link] = {}
        #: The links whose changes were not taken, since the learner had changed them too.
        self._contested: set[int] = set()
        #: Whether a global that both have changed may be in use.
        self._may_refuse = False
        #: For each weight that has not been seen to change: its link, and its count of writes.
        self._untrained: dict[int, tuple[Link, int]] = {}
        self._models_due = 0.0
        self._start_call()

    def _start_call(self) -> None:
        self._report = Report([], [], [], [], [], [], [], None)
        self._is_news = False
        self._new: list[Link] = []
        self._given: list[Link] = []
        self._pulled: tuple[list[str], bool] = [], False

    @property
    def namespace(self) -> Namespace:
        return namespace.of_client(self.home, self.process)

    def meet(self, home: bytes) -> None:
        """Learns which process the client is. It may have been connected before."""
        if home != self.home:
            self.home = home
            known = [n for n, v in self.namespace.clients.items() if not callable(v)]
            self._report.known.extend(known)
            self._is_news |= bool(known)

    # What a client's message brings.

    def offer(self, name: str, value: object, how: int) -> None:
        self._is_news = True
        if how == PUSHED:
            state.assigned.discard(name)
            state.given.add(name)
        if self.namespace.offer(name, value, how, self.is_trained):
            self._followed.add(name)
        else:
            self._make_own(name)
            self._may_refuse |= name in self.namespace.disputed

    def note_class(self, cls: type) -> None:
        self._is_news = True
        if cls not in self._members:
            self._members.note(cls)

    def note_function(self, function: types.FunctionType) -> None:
        if self._contested or self.namespace.disputed:
            used = self.namespace.used_by(namespace.names_used(function.__code__))
            self._may_refuse |= not used.isdisjoint(self._disputed())

    def take(self, incoming: list[Change], are_pushed: bool, tail: Tail) -> None:
        for generator, seed in tail.reseeded:
            generators.reseed(generator, seed)
        if tail.late_changes and self._clashing(tail.late_changes):
            raise Conflict(
                "you and the learner have each changed a model that you are passing to it again",
                "to send yours, pass copy.deepcopy(model)",
            )
        with messages.without_collections():
            self._adopt(new := tail.new.adopt(self.links))
        self._new += new
        self._given += filter(None, map(self.links.by_number.get, tail.given))
        if tail.pulled is None:
            self._followed, self._members = set(), Members()
        self._pulled = names, only_data = tail.pulled or ([], False)
        for name in () if only_data else names:
            if name not in self.namespace.variables:
                self._pulled = [], False
                raise InvalidRequest(f"the learner has no global named {name!r}")
        if incoming or tail.late_changes:
            self._is_news = True
            self._apply(self._whole(incoming) if are_pushed else self._uncontested(incoming))
            self._apply(tail.late_changes)
        for link in self._given:
            link.original = link.kind.array and link.kind.array.alias(link.obj)
        for link in new:
            link.original = link.kind.array and link.kind.array.alias(link.obj)
        self._report.loaded.append(tail.serial)

    def drop(self, numbers: list[int]) -> None:
        """Without its links, nothing would show that a global's model has been trained."""
        if not self._models.keys().isdisjoint(numbers):
            self.namespace.disputed |= self._disputed()
            for name, reached in self._reached_by_name().items():
                if not reached.isdisjoint(numbers) and self.is_trained(
                    self.namespace.variables.get(name)
                ):
                    self._make_own(name)
        for link in filter(None, map(self.links.by_number.get, numbers)):
            self._collector.suspect_parts(link)
            self.links.drop(link)
        self._forget(numbers)

    def _adopt(self, new: list[Link]) -> None:
        for link in new:
            self.links.note_content(link)
            if link.role & MODEL:
                self._models[link.number] = link
                self._note_untrained(link)
        self.links.watch(link for link in new if not link.role & MODEL)
        self._collector.suspect(new)

    def _note_untrained(self, link: Link) -> None:
        if link.kind.array is not None and link.role & MODEL:
            self._untrained[link.number] = link, link.kind.array.count_writes(link.obj)

    def _apply(self, incoming: list[Change]) -> None:
        changed = self._links_of(incoming)
        with self._collector.noting(changed):
            failures = self.links.apply(incoming, self._rebind)
        list(map(self._note_untrained, changed))
        # The client has taken them for sent, so they raise this once.
        self._failure = failures[0] if failures else self._failure

    _failure: str | None = None

    def _rebind(self, old: object, new: object) -> bool:
        names = [name for name in self._followed if self.namespace.variables.get(name) is old]
        for name in names:
            self.namespace.variables[name] = self.namespace.clients[name] = new
        return bool(names)

    def _links_of(self, incoming: Iterable[Change]) -> list[Link]:
        return [link for each in incoming if (link := self.links.by_number.get(each.number))]

    # Globals that both sides have changed.

    def is_trained(self, value: object) -> bool:
        """Whether the learner has changed a model in this value."""
        models = self.links.reach([value]) if self._models else ()
        return any(link.role & MODEL and self.links.compare(link) for link in models)

    def _clashing(self, incoming: list[Change]) -> set[int]:
        if any(each.number in self._models for each in incoming):
            self.links.follow_conversions(self._models.values())
        found = set()
        for change in incoming:
            link = self.links.by_number.get(change.number)
            own = link and self.links.compare(link)
            if own and changes.clash(change, own.change, own.link):
                found.add(change.number)
        return found

    def _uncontested(self, incoming: list[Change]) -> list[Change]:
        """Leaves out every change to a global if one clashes, so that the learner's stays whole."""
        if not (clashing := self._clashing(incoming) | self._contested):
            return incoming
        held: set[int] = set()
        for reached in self._reached_by_name().values():
            if not reached.isdisjoint(clashing):
                held |= reached
        self._contested |= held.intersection(each.number for each in incoming)
        self._may_refuse |= bool(self._contested)
        return [each for each in incoming if each.number not in held]

    def _whole(self, pushed: list[Change]) -> list[Change]:
        self.links.follow_conversions(self._models.values())
        self._contested -= {each.number for each in pushed}
        return [
            messages.completed(each, link, attributes_of(link))
            for each in pushed
            if (link := self.links.by_number.get(each.number))
        ]

    def _reached_by_name(self) -> dict[str, set[int]]:
        variables = self.namespace.variables
        return {
            name: {link.number for link in self.links.reach([variables.get(name)])}
            for name in self._followed
        }

    def _disputed(self) -> set[str]:
        reached = self._reached_by_name() if self._contested else {}
        contested = {name for name, each in reached.items() if each & self._contested}
        return contested | self.namespace.disputed

    def check(self, cell_uses: Iterable[str] = ()) -> None:
        """Before the user's code runs: raises if it could use a global that both have changed."""
        if (failure := self._failure) is not None:
            self._failure = None
            raise Conflict(f"your change has not reached the learner: {failure}", "send a new one")
        names = self._disputed() if self._may_refuse or cell_uses else set()
        refused = names & self.namespace.used_by(cell_uses) if names else names
        if self._may_refuse and not refused:
            if names & self.namespace.in_use(self.links.by_id):
                # A function in a cycle that is garbage would count as in use.
                gc.collect()
                refused = names & self.namespace.in_use(self.links.by_id)
            self._may_refuse = bool(refused)
        if refused:
            raise _conflict(sorted(refused))

    # What a call has changed.

    def after_call(self, operation: str, make_pickler: Any) -> tuple[Payload | None, Report | None]:
        """The pickled `WriteBack` and the `Report`, each if there is anything to say."""
        is_read = operation in READS and not self._pulled[0]
        if not (self.links.by_id or self._followed or self._is_news or self._members.classes()):
            self._report.loaded.clear()
            return None, None
        payload, failure = None, None
        try:
            if not is_read:
                with messages.without_collections():
                    payload = self._write_back(operation, make_pickler)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        for link in (*self._given, *self._new):
            link.original = None
        if not is_read and operation != "run":
            self._look_at_models()
            with messages.without_collections():
                self._report.dropped.extend(self._collector.collect())
            self._forget(self._report.dropped)
        report, new = self._report._replace(failure=failure), self._new
        is_quiet = not (self._is_news or payload or failure or report.trained)
        self._start_call()
        # If all that it has dropped is all that came, the client will assume as much.
        is_assumed = len(report.dropped) == len(new) and all(link.obj is None for link in new)
        return payload, None if is_quiet and is_assumed else report

    def _write_back(self, operation: str, make_pickler: Any) -> Payload | None:
        is_last = operation == "run"
        names, only_data = self._pulled
        variables = self.namespace.variables
        pulled = {
            name: variables[name]
            for name in names
            if name in variables and not (only_data and self._would_stay(variables[name]))
        }
        models = [*self._models.values()] if is_last else self._given
        if operation == "create":
            models = []
        if models or pulled:
            self.links.follow_conversions(self._models.values())
        whole = [
            self.links.compare(link, as_new=True) for link in self.links.reach(pulled.values())
        ]
        differences = [*self.links.scan(), *filter(None, map(self.links.compare, models))]
        is_whole = {each.link.number for each in whole if each}
        found = Found(
            [_without_moves(each) for each in differences if each.link.number not in is_whole],
            [each for each in whole if each],
            self._rebound(is_last) | pulled,
            [each for each in self._members.take_changes() if self._is_shared(each)],
        )
        if not any(found):
            return None
        every = [*found.differences, *found.pulled]
        has_model = any(each.link.role & MODEL for each in every)
        by_value = is_last or has_model or bool(pulled)
        try:
            payload, new = pickle_write_back(
                found, self.links, self._next_number, make_pickler, self._objects, by_value, is_last
            )
        except Exception:
            # Otherwise every later call would fail in the same way.
            self._report.dropped.extend(numbers := [each.link.number for each in every])
            self.drop(numbers)
            list(map(self._make_own, found.globals))
            raise
        self._next_number -= len(new)
        self._report.touched.extend(link.number for link in (*new, *(d.link for d in every)))
        if not is_last:
            self._note(every, new)
            self._contested -= is_whole
            for name in found.globals:
                self.namespace.agree(name)
                self._followed.add(name)
            state.assigned.difference_update(pulled)
            state.given.update(pulled)
        return payload

    def _note(self, differences: list[Difference], new: list[Link]) -> None:
        self.links.add(new)
        for link in new:
            link.note_parts()
        self._adopt(new)
        with self._collector.noting([each.link for each in differences]):
            for each in differences:
                each.note()
                self._note_untrained(each.link)

    def _rebound(self, is_last: bool) -> dict[str, Any]:
        """The globals that the call has assigned. One with a model becomes the learner's own."""
        variables, clients = self.namespace.variables, self.namespace.clients
        found = {}
        for name in [
            n for n in self._followed if variables.get(n, MISSING) is not clients.get(n, self)
        ]:
            value = variables.get(name, MISSING)
            if value is MISSING:
                self._followed.discard(name)
                clients.pop(name, None)
                self._report.forgotten.append(name)
            elif is_last or not (name in state.assigned or self._holds_model(value)):
                found[name] = value
            else:
                if name not in state.assigned:
                    self._report.trained.append(f"`{name}`")
                self._make_own(name)
            self._is_news = True
        return found

    def _make_own(self, name: str) -> None:
        self._followed.discard(name)
        self.namespace.clients.pop(name, None)
        self._own.add(name)
        self._is_news = True
        self._report.own.append(name)

    def _would_stay(self, value: object) -> bool:
        """Whether a result with this value would have a proxy in it, other than for a link."""
        return not self._objects.staying(value, True).keys() <= self.links.by_id.keys()

    def _holds_model(self, value: object) -> bool:
        pending, seen = changeable([value]), set()
        for obj in pending:
            if id(obj) not in seen and id(obj) not in self.links.by_id:
                if kinds.is_model(obj) or self._objects.holds(obj):
                    return True
                seen.add(id(obj))
                pending += changeable(children(obj, kinds.of(type(obj))))
        return False

    def _is_shared(self, member: tuple[type, str, Any]) -> bool:
        _, name, value = member
        return not name.startswith("_") and not callable(value) and not self._holds_model(value)

    def _look_at_models(self) -> None:
        """Notes the models that the learner has begun to change, so that the user can be told."""
        if not self._models or (began := time.perf_counter()) < self._models_due:
            return
        written = {
            number
            for number, (link, count) in self._untrained.items()
            if link.obj is not None and link.kind.array.count_writes(link.obj) != count  # type: ignore[union-attr]
        }
        if written:
            reached = {n: each for n, each in self._reached_by_name().items() if each & written}
            names = [f"`{name}`" for name in sorted(reached)] or ["a model that you passed"]
            self._report.trained.append(" and ".join(names))
            for number in set().union(*reached.values()) if reached else list(self._untrained):
                self._untrained.pop(number, None)
        self._models_due = began + (time.perf_counter() - began) / _SHARE_OF_TIME

    def _forget(self, numbers: Iterable[int]) -> None:
        for number in numbers if self._models or self._contested else ():
            self._models.pop(number, None)
            self._untrained.pop(number, None)
            self._contested.discard(number)

    # The ends of a connection and of a worker.

    def close(self) -> None:
        self.drop(list(self.links.by_number))

    def needed_globals(self) -> set[str]:
        """The client's globals that a snapshot must keep. It would send the others again."""
        variables, used = self.namespace.variables, self.namespace.in_use(self.links.by_id)
        used |= state.given
        trained = {name for name in self._followed - used if self.is_trained(variables.get(name))}
        return (self._followed & used) | trained | self._own

    def describe(self, needed: set[str]) -> dict[str, Any]:
        """The links for a snapshot, without those that only needless globals hold."""
        variables = self.namespace.variables
        self.links.follow_conversions(self._models.values())
        spare = [id(variables.get(name)) for name in self._followed - needed for _ in range(2)]
        with messages.without_collections():
            needless, _ = self._collector.search(list(self.links.by_id.values()), spare)
            kept = list(self.links.by_number.keys() - {link.number for link in needless})
            links = [self.links.by_number[number] for number in sorted(kept, key=abs)]
            lags = [self.links.lag(each) for each in map(self.links.compare, links) if each]
        return {
            "links": ([e.number for e in links], [e.obj for e in links], [e.role for e in links]),
            "lags": lags,
            "next": self._next_number,
            "followed": sorted(needed & self._followed),
            "own": sorted(self._own - self._followed),
            "contested": sorted(self._contested),
            "untrained": sorted(self._untrained),
        }

    def adopt(self, described: dict[str, Any]) -> None:
        with messages.without_collections():
            self._adopt(NewLinks(*described["links"]).adopt(self.links))
        for number, *parts in described["lags"]:
            if link := self.links.by_number.get(number):
                self.links.set_lag(link, *parts)
        self._next_number = described["next"]
        self._followed = set(described["followed"]) & self.namespace.clients.keys()
        self._own = set(described["own"])
        self._contested = set(described["contested"])
        self._untrained = {n: v for n in described["untrained"] if (v := self._untrained.get(n))}
        self._may_refuse = bool(self._contested or self.namespace.disputed)
        for cls in [cls for cls, home in state.homes.items() if home == self.home]:
            self._members.note(cls)

    def kept(self) -> tuple[list[int], list[str]]:
        """For a client that reconnects after a restore: the links and the globals that are left."""
        own = self.namespace.variables.keys() - self.namespace.clients.keys()
        return list(self.links.by_number), [*self._followed, *own]


def _without_moves(difference: Difference) -> Difference:
    """A tensor that has only been moved to a GPU need not send its values back."""
    link, change = difference.link, difference.change
    if change.content is not None and link.original is not None and link.kind.array is not None:
        if link.kind.array.has_only_moved(link.obj, link.original):
            return difference._replace(change=change._replace(content=None))
    return difference


def _conflict(names: list[str]) -> Conflict:
    quoted = ", ".join(f'"{name}"' for name in names)
    flags = " ".join(f"-i {name}" for name in names)
    return Conflict(
        f"you and the learner have both changed {' and '.join(f'`{n}`' for n in names)}",
        f"gpud.push(learn, {quoted}) sends yours, as {flags} does for a cell; "
        f"gpud.pull(learn, {quoted}) takes the learner's",
    )
