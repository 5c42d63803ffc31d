"""Pickles the messages of one call, with the links, globals and changes that each brings."""

from __future__ import annotations

import builtins
import itertools
import os
import types
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

from gpud._adapters import Recipe
from gpud._links import absent, arrivals, messages
from gpud._links.client_side import ClientSide, Sent
from gpud._links.link import MISSING, Link
from gpud._links.messages import BUILT_IN, PUSHED, Later, References
from gpud._links.namespace import LOOKUPS, names_used
from gpud._links.table import Difference
from gpud._links.tail import TailFinder
from gpud._pickling import definitions
from gpud._pickling.pickling import Pickler
from gpud._remote import weak_proxies
from gpud._system import origins
from gpud._system.errors import Error, without_hint
from gpud._wire.payload import Payload

#: Tells this process's functions and globals from those of another client of the same learner.
PROCESS = os.urandom(8)
#: A number for each function. `id` would not do, since a redefinition can reuse the old one's.
_numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count()

#: Pickles a value with a pickler from the function, and explains a failure.
Pickle = Callable[[object, Callable[[], Pickler]], Pickler]


class Outgoing:
    def __init__(
        self,
        side: ClientSide,
        make_pickler: Callable[[], Pickler],
        lent: Collection[int],
        stand_in: Callable[[str, Any], object],
    ) -> None:
        """`stand_in` gives what to pickle for a global, by its name and value."""
        self._stand_in = stand_in
        self._side, self._make_pickler, self._lent = side, make_pickler, lent
        self._references = References(side.links)
        self._references.copies = side.copies
        self._message = Sent(0, False)
        #: How each global of the present message comes.
        self._how: dict[str, int] = {}

    def changes(self, pickle: Pickle) -> list[Payload]:
        """The messages that bring the worker up to date. Each global has one to itself."""
        side, main, packed = self._side, origins.main(), []
        side.tidy()
        if side.dropped:
            side.told = len(side.dropped)
            packed.append(Pickler().pickle(Recipe(arrivals.drop, (side.dropped,))).pack())
        if deleted := side.globals.take_deleted():
            packed.append(Pickler().pickle(Recipe(arrivals.let_go, (deleted,))).pack())
        if cleared := side.gradients.cleared():
            packed.append(self._pack(Recipe(arrivals.clear_gradients, (cleared,)), pickle))
            self._message.cleared = list(cleared)
        differences = side.links.scan()
        if side.pushed:
            pushed = {name: main[name] for name in side.pushed}
            whole = [self._whole(link) for link in side.links.reach(pushed.values())]
            numbers = {each.link.number for each in whole if each}
            differences = [each for each in differences if each.link.number not in numbers]
            offers = [(name, value, PUSHED) for name, value in pushed.items()]
            packed.append(self._pack({}, pickle, offers, [each for each in whole if each]))
        if differences:
            packed.append(self._pack_differences(differences, pickle))
        for name in side.globals.changed():
            if not any(name in each.globals for each in side.sent):
                packed.append(self._pack_global(name, main[name], pickle))
        return packed

    def asked_for(self, name: str, pickle: Pickle) -> Payload | None:
        """During the call: the message with a global, if there is one that the worker lacks."""
        side, main = self._side, origins.main()
        if name not in main or any(name in each.globals for each in side.sent):
            return None
        is_known = side.globals.how_to_send(name, main[name]) is None
        return None if is_known else self._pack_global(name, main[name], pickle)

    def _whole(self, link: Link) -> Difference | None:
        found = self._side.links.compare(link, as_new=True)
        for name in link.kind.array.places if found and link.kind.array else ():
            found.change.attributes.pop(name)  # type: ignore[union-attr]
        return found

    def _pack_differences(self, differences: list[Difference], pickle: Pickle) -> Payload:
        differences = [messages.without_transient(each, self._make_pickler) for each in differences]
        if self._side.unloadable.isdisjoint(each.link.number for each in differences):
            try:
                return self._pack({}, pickle, (), differences)
            except MemoryError:
                raise
            except Exception:
                why_not = self._why_not
        else:
            why_not = _could_not_load
        sendable = [
            each._replace(change=messages.without_unsendable(each, why_not)) for each in differences
        ]
        return self._pack({}, pickle, (), sendable)

    def _pack_global(self, name: str, value: object, pickle: Pickle) -> Payload:
        """A value that cannot be sent raises where the worker uses it, and stops no other call."""
        how = self._side.globals.how_to_send(name, value)
        assert how is not None
        why: object = _could_not_load(value)
        if name not in self._side.unloadable:
            try:
                return self._pack({}, pickle, [(name, value, how)])
            except MemoryError:
                raise
            except Exception as error:
                why = without_hint(error) if isinstance(error, Error) else error
        payload = self._pack({}, pickle, [(name, absent.for_unsendable(value, why, name), how)])
        self._message.globals[name] = value
        return payload

    def _why_not(self, value: object) -> object:
        try:
            self._pickler().pickle(value)
        except MemoryError:
            raise
        except Exception as error:
            return str(error) or repr(error)
        return None

    def ahead(self, value: dict[str, Any], held: Iterable[Any], pickle: Pickle) -> Payload:
        """Any other message before the call. The worker will keep the `held` parts of it."""
        return self._pack(value, pickle, captured=list(held))

    def join(
        self, root: object, parts: Container[int], finding: Callable[[list[Any]], object]
    ) -> Payload:
        """Links these parts of an object to copies that the worker has already."""
        side = self._side
        message = Sent(next(side.serials), False)
        tail = TailFinder(side, message, self._references, self._lent, ())
        ending = Recipe(arrivals.finish, ({}, [], False, tail.of_existing(root, parts, finding)))
        payload = Pickler().pickle(ending).pack()
        tail.register()
        side.sent.append(message)
        return payload

    def call(self, value: object, arguments: list[Any], copied: object, pickle: Pickle) -> Payload:
        """`copied` is the object that becomes the learner, which is the learner's own from then."""
        return self._pack(value, pickle, arguments=arguments, copied=copied)

    def _pack(
        self,
        value: object,
        pickle: Pickle,
        offers: Sequence[tuple[str, Any, int]] = (),
        differences: Sequence[Difference] = (),
        captured: Sequence[Any] = (),
        arguments: list[Any] | None = None,
        copied: object = None,
    ) -> Payload:
        side = self._side
        message = self._message = Sent(next(side.serials), arguments is not None)
        message.globals = {name: each for name, each, _ in offers}
        self._references.is_call = message.is_call
        self._how = {name: how for name, _, how in offers}
        picklers: list[Pickler] = []

        def make_pickler() -> Pickler:
            picklers.append(messages.weakly(pickler := self._pickler()))
            tail.watch(pickler, copied)
            return pickler

        tail = TailFinder(side, message, self._references, self._lent, differences)
        found = Later(lambda: tail.find(picklers[0], captured, arguments or [], copied))
        whole = [self._references.whole(each.change) for each in differences]
        bound = [(n, v if how == PUSHED else self._stand_in(n, v), how) for n, v, how in offers]
        body = Recipe(arrivals.bind, (bound,)) if offers else value
        are_pushed = PUSHED in self._how.values()
        ending = Recipe(arrivals.finish, (body, whole, are_pushed, found))
        payload = pickle(ending, make_pickler).parts.pack()
        tail.register()
        side.sent.append(message)
        return payload

    def _pickler(self) -> Pickler:
        pickler = self._make_pickler()
        pickler.define = self._define
        pickler.globals_ref[id(origins.main())] = Recipe(arrivals.variables, ())
        self._references.install(pickler)
        return pickler

    def _define(self, definition: Any, pickler: Pickler) -> Any:
        """How to pickle a function or class of the notebook's. None for any other."""
        main, offers = origins.main(), []
        if isinstance(definition, types.FunctionType) and definition.__globals__ is main:
            reduced = pickler.reduce_into_main(definition)
            reduced[2][1]["__globals__"] = {}
            offers = self._offers(definition)
        elif isinstance(definition, type):
            reduced = pickler.reduce_definition(definition)
            if reduced is not NotImplemented and definition not in self._side.members:
                self._message.classes.append(definition)
            if any(map(weak_proxies.is_one, vars(definition).values())):
                reduced = self._without_proxies(definition, reduced)
        else:
            # The functions of a module that the worker has not imported still share its variables.
            if (kin := self._side.links.function_of(definition.__globals__)) is not None:
                home = Recipe(getattr, (kin, "__globals__"))
                pickler.globals_ref.setdefault(id(definition.__globals__), home)
            return None
        reduced = definitions.track(definition, reduced)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, contents, _, _, fill = reduced
        own_name = definition.__qualname__
        name = own_name if main.get(own_name) is definition else None
        if name is not None and not isinstance(definition, type):
            token = PROCESS, _numbers.setdefault(definition, next(_next_number))
            make, arguments = definitions.function, (token, make, arguments)
        return make, arguments, (name, offers, fill, contents), None, None, arrivals.define

    def _without_proxies(self, cls: type, reduced: Any) -> Any:
        """A class, with what this worker is to have in place of a model that a learner made."""
        if reduced is NotImplemented or type(reduced[2][0]) is not tuple:
            return reduced
        make, arguments, (members, *others), *rest = reduced
        sent = ((name, weak_proxies.as_sent(cls, name, e, self._side)) for name, e in members)
        return make, arguments, (tuple(e for e in sent if e[1] is not MISSING), *others), *rest

    def _offers(self, function: types.FunctionType) -> list[tuple[str, Any, int]]:
        """The globals that a function uses and that the worker lacks."""
        main, side = origins.main(), self._side
        found: list[tuple[str, Any, int]] = []
        for name in names_used(function.__code__):
            # The worker has a shell of its own.
            if name == "get_ipython" or any(name in each.globals for each in side.sent):
                continue
            if name not in main:
                if name in LOOKUPS:
                    found.append((name, None, BUILT_IN))
                elif name not in vars(builtins):
                    side.globals.agreed.setdefault(name, MISSING)
                continue
            # Another function of this message may have it too, but may be loaded after this one.
            how = self._how.get(name, side.globals.how_to_send(name, main[name]))
            if how is not None:
                self._message.globals[name], self._how[name] = main[name], how
                found.append((name, self._stand_in(name, main[name]), how))
        return found


def _could_not_load(value: object) -> str:
    return "the worker could not load it"
