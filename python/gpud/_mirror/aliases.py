"""Keeps a global that was imported from one of the user's modules one object with its variable."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from gpud._adapters import Recipe
from gpud._links import absent, kinds
from gpud._links.client_side import ClientSide
from gpud._links.kinds import Way
from gpud._links.link import UNKNOWN
from gpud._mirror import holders, own_modules, packed_edits, passed, variables
from gpud._mirror.copied import Copied
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.passed import Passed
from gpud._mirror.placed_results import PlacedResults
from gpud._mirror.sights import Sight
from gpud._mirror.variables import Edit, Path
from gpud._mirror.watch import base_of
from gpud._remote import weak_proxies
from gpud._system import origins

_MOST_SEARCHED = 100_000


class Aliases:
    """The globals that one worker takes from its own import of a module."""

    def __init__(self, side: ClientSide) -> None:
        self._sent, self.passed, self.gradients = side.globals, Passed(side), side.gradients
        self.side, self.copied, self.results = side, Copied(side), PlacedResults(side)
        self._homes: dict[str, tuple[OwnModule, Path]] = {}
        #: By name: each model that takes its module's place in the worker, and whether it has.
        self._models: dict[str, tuple[weakref.ref[Any], bool]] = {}
        #: The ids of their parts, and the sights of the modules that they were found in.
        self._parts: tuple[set[int], list[Sight]] = set(), []

    def stand_in(self, name: str, value: object) -> object:
        """What to pickle for a global."""
        self._homes.pop(name, None)
        if weak_proxies.is_one(value):
            return weak_proxies.as_sent(None, name, value, self.side)
        if kinds.of(type(value)).way in (Way.OPEN, Way.ARRAY, Way.CLOSED):
            holding = self.passed.holding(value)
            for own in list(own_modules.known.values()):
                if (path := _shared_as(own, value, holding)) is not None:
                    self._homes[name] = own, path
                    return Recipe(packed_edits.find, ((own.name, path),))
            if type(value).__weakrefoffset__ and (places := _places_of_model(value)):
                self._models[name] = weakref.ref(value), False
                return Recipe(_take_places, (name, value, places))
            for _, placing in self.results.among([value]):
                return placing
        return value

    def is_linked(self, own: OwnModule, edit: Edit) -> bool:
        """Whether the edit is to an argument, or to such a model, which links follow."""
        if self.passed.is_linked(own, edit) or self.results.is_linked(own, edit):
            return True
        if not self._models:
            return False
        seen = [each.now for each in own_modules.known.values()]
        for name, (model, has_arrived) in self._models.items():
            if not has_arrived and self._sent.agreed.get(name, UNKNOWN) is model():
                self._models[name], self._parts = (model, True), (set(), [])
        if seen != self._parts[1]:
            models = [model() for model, has_arrived in self._models.values() if has_arrived]
            self._parts = set(holders.parts_of(models)), seen
        path = edit.path[:-1] if edit.how in ("set", "delete") else edit.path
        return id(variables.look_up(own.module, path)) in self._parts[0]

    def check(self) -> None:
        """Has a global sent as a copy once its module has let go of it, as at a reload."""
        self.passed.check()
        for name, (own, path) in list(self._homes.items()):
            if variables.look_up(own.module, path) is not origins.main().get(name):
                del self._homes[name]
                if name in self._sent.agreed:
                    self._sent.agreed[name] = UNKNOWN


def _places_of_model(value: Any) -> list[tuple[str, str, Any]]:
    """If modules' functions use it, the variables that share its weights, as an optimiser does."""
    known = list(own_modules.known.values())
    held = [(own, name, part.obj) for own in known for name, part in own.now.parts.items()]
    if not any(obj is value and not own.is_librarys(name, obj) for own, name, obj in held):
        return []
    models = {key for key, each in holders.parts_of([value]).items() if kinds.is_model(each)}
    sharing = [
        (own, name, obj)
        for own, name, obj in (held if models else ())
        if not models.isdisjoint(holders.parts_of([obj], _MOST_SEARCHED))
    ]
    is_used = any(own.uses(name) for own, name, _ in sharing)
    return [(own.name, name, obj) for own, name, obj in sharing] if is_used else []


def _take_places(name: str, model: Any, places: list[tuple[str, str, Any]]) -> Any:
    """In a worker: puts a global in its modules, unless theirs has been trained by now."""
    home, variable = next(each[:2] for each in places if each[2] is model)
    if holders.weights(own := packed_edits.find((home, (variable,)))) != holders.weights(model):
        return absent.Absent(
            f"`{name}` is your {home}.{variable}, and the learner's differs from it",
            f"write {home}.{variable} in the function that you send",
        )
    with passed.of_the_caller():
        for module, each, obj in places if own is not model else ():
            if module in sys.modules:
                variables.apply(sys.modules[module], Edit((each,), "set", obj))
    return model


def _shared_as(own: OwnModule, value: Any, holding: list[tuple[str, str]]) -> Path | None:
    """Where in a variable the import made it, if the module's functions use that variable."""
    for name in (name for module, name in holding if module == own.name):
        if (whole := own.now.parts.get(name)) is None or not own.uses(name):
            continue
        for path, sight in ((name,), whole), *whole.walk((name,)):
            if sight.obj is value and (first := own.first.at(path)) and first.obj is value:
                # A part of a model, or of a library's object, travels in other ways.
                above = (own.now.at(path[:at]) for at in range(1, len(path)))
                is_plain = not any(each.is_librarys or each.history for each in above if each)
                parts = sight, *(part for _, part in sight.walk())
                is_open = is_plain and not holders.holds_model(whole.obj) if path[1:] else True
                return path if is_open and all(map(_is_followed, parts)) else None
    return None


def _is_followed(sight: Sight) -> bool:
    """Otherwise it does better as a global: a queue is lent, and a model can be pulled."""
    kind = kinds.of(type(obj := sight.obj))
    if kind.way in (Way.CONSTANT, Way.FUNCTION, Way.FRAME):
        return True
    if sight.is_skipped or sight.is_foreign or kinds.is_model(obj):
        return False
    if sight.stamp is not None:
        return bool(kind.array or kind.is_sealed or sight.stamp.is_generator)
    return bool(sight.parts or sight.large or base_of(obj))
