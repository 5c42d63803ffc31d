"""Decides, in a worker, whose each global of one client is, and refuses those that both changed.

A global is followed while the two have the same value. It becomes the learner's when a cell
assigns it, when a call replaces the client's model there, or when that model is trained.
"""

from __future__ import annotations

import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

from gpud._links import changes, kinds, namespace
from gpud._links.changes import Change
from gpud._links.link import MISSING, MODEL, TRAINED, VARIABLE, changeable, children
from gpud._links.messages import PUSHED
from gpud._links.namespace import Namespace
from gpud._links.table import Difference, Links
from gpud._links.training import Models
from gpud._pickling.state import state
from gpud._remote.objects import Objects
from gpud._system.errors import Conflict


class Owners:
    def __init__(self, links: Links, objects: Objects, home: Callable[[], Namespace]) -> None:
        self._links, self._objects, self._home = links, objects, home
        #: The globals whose changes travel both ways, and those that have become the learner's.
        self.followed: set[str] = set()
        self.own: set[str] = set()
        #: For the client, as in a `Report`.
        self.news: dict[str, list[Any]] = {}
        self.models = Models(links, self.tell)
        #: The links whose changes were not taken, since the learner had changed them too.
        self.contested: set[int] = set()
        #: Whether a global that both have changed may be in use.
        self.may_refuse = False
        #: The class of an array or a table that both have written to, and that is no global.
        self._rewritten: str | None = None
        #: The models that a call has put in place of none: the class or None, the name, the value.
        self.made: list[tuple[type | None, str, Any]] = []

    def tell(self, topic: str, subject: str | int) -> None:
        self.news.setdefault(topic, []).append(subject)

    def offer(self, name: str, value: object, how: int) -> None:
        if how == PUSHED:
            state.assigned.discard(name)
            state.given.add(name)
        if self._home().offer(name, value, how, self.is_trained):
            self.followed.add(name)
        else:
            self.make_own(name)
            self.may_refuse |= name in self._home().disputed

    def agree(self, name: str) -> None:
        """Notes that the client has been sent the learner's value."""
        self._home().agree(name)
        self.followed.add(name)

    def make_own(self, name: str) -> None:
        self.followed.discard(name)
        self._home().clients.pop(name, None)
        self.own.add(name)
        self.tell("own", name)

    def rebind(self, old: object, new: object) -> bool:
        home = self._home()
        names = [name for name in self.followed if home.variables.get(name) is old]
        for name in names:
            home.variables[name] = home.clients[name] = new
        return True

    def assigned(self) -> list[str]:
        """The followed globals that no longer have the client's value."""
        if not self.followed:
            return []
        home = self._home()
        variables, clients = home.variables, home.clients
        return [n for n in self.followed if variables.get(n, MISSING) is not clients.get(n, self)]

    def take_assigned(self, is_last: bool) -> dict[str, Any]:
        """The globals that a call has assigned, and that go back to the client."""
        if not self.followed:
            return {}
        variables, clients, found = self._home().variables, self._home().clients, {}
        for name in self.assigned():
            if (value := variables.get(name, MISSING)) is MISSING:
                self.followed.discard(name)
                clients.pop(name, None)
                self.tell("forgotten", name)
            elif is_last or not (name in state.assigned or self.holds_model(value)):
                found[name] = value
            elif name not in state.assigned and not self._is_clients_model(clients.get(name)):
                self.made.append((None, name, value))
                self.agree(name)
            else:
                if name not in state.assigned:
                    self.tell("trained", f"`{name}`")
                self.make_own(name)
        return found

    def let_go(self, deleted: list[str]) -> None:
        """Deletes the globals that the client has, unless the learner's code still needs them."""
        home = self._home()
        for name in self.followed.intersection(deleted) - self.needed():
            self.followed.discard(name)
            home.clients.pop(name, None)
            home.variables.pop(name, None)
            self.tell("forgotten", name)

    def needed(self) -> set[str]:
        """The globals that a snapshot must keep. The client would send the others again."""
        variables = self._home().variables
        used = self._home().in_use(self._links.by_id) | state.given
        its_own = self.is_trained, self.holds_model
        return self.own | {
            n for n in self.followed if n in used or any(f(variables.get(n)) for f in its_own)
        }

    # Models.

    def before_dropping(self, numbers: list[int]) -> None:
        """Without its links, nothing would show that a global's model has been trained."""
        if not self.models.parts.keys().isdisjoint(numbers):
            home = self._home()
            home.disputed |= self._disputed()
            for name, reached in self._reached_by_name().items():
                if not reached.isdisjoint(numbers) and self.is_trained(home.variables.get(name)):
                    self.make_own(name)

    def forget(self, numbers: list[int]) -> None:
        self.models.forget(numbers)
        self.contested.difference_update(numbers if self.contested else ())

    def is_trained(self, value: object) -> bool:
        """Whether the learner has changed a model of the client's in this value."""
        reached = self._links.reach([value]) if self.models.parts else ()
        return any(link.role & MODEL and self._links.compare(link) for link in reached)

    def _is_clients_model(self, value: object) -> bool:
        return any(link.role & MODEL for link in self._links.reach([value]))

    def holds_model(self, value: object) -> bool:
        """Whether it leads to a model that the client lacks, or has a proxy for."""
        pending, seen = changeable([value]), set()
        for obj in pending:
            if id(obj) not in seen and id(obj) not in self._links.by_id:
                if kinds.is_model(obj) or self._objects.holds(obj):
                    return True
                seen.add(id(obj))
                pending += changeable(children(obj, kinds.of(type(obj))))
        return False

    def without_training(self, differences: list[Difference]) -> list[Difference]:
        """The differences that go back. The user is told, once, of a model that falls behind."""
        differences, names = self.models.sift(differences, self._reached_by_any)
        if named := [name for name in names if name.isidentifier()]:
            self.tell("trained", _listed(named))
        elif names:
            self.tell("trained", "a model that you passed")
        return differences

    def _reached_by_any(self) -> dict[str, set[int]]:
        """Also for each variable of a module that has been passed, under its link's number."""
        passed = (link for link in self._links.by_number.values() if link.role & VARIABLE)
        return self._reached_by_name() | {
            str(link.number): {each.number for each in self._links.reach([link.obj])}
            for link in passed
        }

    # Changes on both sides.

    def clashing(self, incoming: list[Change]) -> set[int]:
        found = set()
        for change in incoming:
            link = self._links.by_number.get(change.number)
            own = link and self._links.compare(link)
            if own and own.link.role & TRAINED:
                # None owes nothing to the stale value that it replaces.
                change = changes.without_nones(change)
            if own and changes.clash(change, own.change, own.link):
                # As after `model.load_state_dict(learn.state_dict())`.
                is_same = change.content is not None and self._links.has_content(
                    own.link, change.content
                )
                rest = change._replace(content=None), own.change._replace(content=None)
                if not is_same or changes.clash(*rest, own.link):
                    found.add(change.number)
        return found

    def uncontested(self, incoming: list[Change]) -> list[Change]:
        """Leaves out every change to a global if one clashes, so that the learner's stays whole."""
        if not (clashing := self.clashing(incoming) | self.contested):
            return incoming
        held = set().union(*(each for each in self._reached_by_name().values() if each & clashing))
        self.contested |= held.intersection(each.number for each in incoming)
        self.may_refuse |= bool(self.contested)
        # As when the client writes to an argument of a submitted call that writes to it too.
        rewritten = [e.number for e in incoming if e.number in clashing and self._is_rewritten(e)]
        self._links.refused.update(rewritten)
        if loose := [self._links.by_number[number] for number in rewritten if number not in held]:
            self._rewritten = type(loose[0].obj).__name__
        held.update(rewritten)
        return [each for each in incoming if each.number not in held]

    def _is_rewritten(self, change: Change) -> bool:
        """After a restore, the client sends again what the learner may have had."""
        link = self._links.by_number[change.number]
        is_data = change.content is not None and not link.role & MODEL
        is_data = is_data and (link.kind.array is not None or link.kind.is_sealed)
        if not is_data or link.content is MISSING or not self._links.has_new_values(link):
            return False
        return link.kind.array is None or not link.kind.array.is_in_a_file(link.obj)

    def note_function(self, function: types.FunctionType) -> None:
        home = self._home()
        if self.contested or home.disputed:
            used = home.used_by(namespace.names_used(function.__code__))
            self.may_refuse |= not used.isdisjoint(self._disputed())

    def check(self, cell_uses: Iterable[str] = ()) -> None:
        """Before the user's code runs: raises if it could use a global that both have changed."""
        if (name := self._rewritten) is not None:
            self._rewritten = None
            raise Conflict(
                f"you and the learner have both written to a {name}, so this call has not run",
                "give each submitted call a copy of its own, as with batch.clone()",
            )
        if not (self.may_refuse or cell_uses):
            return
        home, names = self._home(), self._disputed()
        refused = names and names & home.used_by(cell_uses)
        if self.may_refuse and not refused:
            if names & home.in_use(self._links.by_id):
                # A function in a cycle that is garbage would count as in use.
                gc.collect()
                refused = names & home.in_use(self._links.by_id)
            self.may_refuse = bool(refused)
        if refused:
            raise _conflict(sorted(refused))

    def _disputed(self) -> set[str]:
        reached = self._reached_by_name() if self.contested else {}
        return {n for n, each in reached.items() if each & self.contested} | self._home().disputed

    def _reached_by_name(self) -> dict[str, set[int]]:
        variables = self._home().variables
        return {
            name: {link.number for link in self._links.reach([variables.get(name)])}
            for name in self.followed
        }


def _listed(names: Iterable[str]) -> str:
    return " and ".join(f"`{name}`" for name in sorted(names))


def _conflict(names: list[str]) -> Conflict:
    quoted = ", ".join(f'"{name}"' for name in names)
    flags = " ".join(f"-i {name}" for name in names)
    return Conflict(
        f"you and the learner have both changed {_listed(names)}",
        f"gpud.push(learn, {quoted}) sends yours, as {flags} does for a cell; "
        f"gpud.pull(learn, {quoted}) takes the learner's",
    )
