"""Keeps a global that was imported from one of the user's modules one object with its variable."""

from __future__ import annotations

from typing import Any

from gpud._adapters import Recipe
from gpud._links import kinds
from gpud._links.globals import Globals
from gpud._links.kinds import Way
from gpud._links.link import UNKNOWN
from gpud._mirror import own_modules, packed_edits
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.sights import Sight
from gpud._mirror.watch import base_of
from gpud._system import origins


class Aliases:
    """The globals that one worker takes from its own import of a module."""

    def __init__(self, sent: Globals) -> None:
        self._sent = sent
        self._homes: dict[str, tuple[OwnModule, str]] = {}

    def stand_in(self, name: str, value: object) -> object:
        """What to pickle for a global."""
        self._homes.pop(name, None)
        if kinds.of(type(value)).way in (Way.OPEN, Way.ARRAY, Way.CLOSED):
            for own in list(own_modules.known.values()):
                if (variable := _shared_as(own, value)) is not None:
                    self._homes[name] = own, variable
                    return Recipe(packed_edits.find, ((own.name, (variable,)),))
        return value

    def check(self) -> None:
        """Has a global sent as a copy once its module has let go of it, as at a reload."""
        for name, (own, variable) in list(self._homes.items()):
            if vars(own.module).get(variable) is not origins.main().get(name):
                del self._homes[name]
                if name in self._sent.agreed:
                    self._sent.agreed[name] = UNKNOWN


def _shared_as(own: OwnModule, value: Any) -> str | None:
    """The variable in which the import made it, if the module's functions use that."""
    if id(value) not in map(id, list(vars(own.module).values())):
        return None
    for name, sight in own.now.parts.items():
        first = own.first.parts.get(name)
        if sight.obj is value and first is not None and first.obj is value and own.uses(name):
            parts = sight, *(part for _, part in sight.walk())
            is_followed = all(map(_is_followed, parts)) and not own.is_librarys(name, value)
            return name if is_followed else None
    return None


def _is_followed(sight: Sight) -> bool:
    """Otherwise it does better as a global: a queue is lent, and a model can be pulled."""
    kind = kinds.of(type(obj := sight.obj))
    if kind.way in (Way.CONSTANT, Way.FUNCTION, Way.FRAME):
        return True
    if sight.is_skipped or kinds.is_model(obj):
        return False
    if sight.stamp is not None:
        return bool(kind.array or kind.is_sealed or sight.stamp.is_generator)
    return bool(sight.parts or sight.large or base_of(obj))
