"""In a learner: keeps track of the models that it has put where its clients have none.

Each client is told of each once, and of its first training. `lazy_models` is the client's part.
"""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpud._adapters import Recipe
from gpud._adapters.protocols import loading
from gpud._links import kinds
from gpud._mirror import holders, packed_edits, variables
from gpud._mirror.packed_edits import Packed
from gpud._mirror.places import Place
from gpud._mirror.variables import ABSENT, Edit, Path
from gpud._pickling import old_names
from gpud._pickling.pickling import dumps
from gpud._pickling.state import state
from gpud._remote.objects import Box
from gpud._system.errors import Conflict

_version, _gradient = operator.attrgetter("_version"), operator.attrgetter("grad")


class Made(NamedTuple):
    """What a client is told."""

    place: Place
    token: bytes
    is_trained: bool
    #: None from an isolated call. With no weights either, only `is_trained` is news.
    proxy: Any = None
    weights: Any = None
    #: What was assigned along with it, such as a flag that it is ready.
    along: tuple[Packed, ...] = ()


class _Training:
    """Notices a write to a weight or a gradient. Each call asks it, so its loops run in C."""

    def __init__(self, value: object) -> None:
        parts = filter(kinds.is_model, holders.parts_of([value]).values())
        arrays = (each for each in parts if kinds.of(type(each)).array)
        # What inference mode has made has no version.
        self._weights = [each for each in arrays if not each.is_inference()]
        self._versions = list(map(_version, self._weights))

    def has_begun(self) -> bool:
        gradients = set(map(type, map(_gradient, self._weights))) - {type(None)}
        return bool(gradients) or list(map(_version, self._weights)) != self._versions


@dataclass
class _Entry:
    value: Any
    token: bytes = field(default_factory=lambda: os.urandom(16))
    along: list[Path] = field(default_factory=list)
    is_trained: bool = False
    #: Until a client has been told of it: the values of `along`.
    untold: list[Packed] | None = None
    training: _Training | None = None


entries: dict[Place, _Entry] = {}
#: Those of a snapshot, until its modules are there. A path may hold one of their classes.
_restored: list[tuple[Any, ...]] = []
#: In a pool's task: the summary of each model that a learner has made, and the error for another.
_expected: dict[Place, tuple[object, tuple[str, str]]] = {}


def note(place: Place, value: object, along: dict[Path, Packed]) -> None:
    if (known := entries.get(place)) is None or known.value is not value:
        entries[place] = _Entry(value, along=list(along), untold=list(along.values()))


def note_helper(place: Place, value: object, model: object) -> None:
    """For what was made with a model and cannot be sent. It counts as trained when that is."""
    entries[place] = _Entry(value, untold=[], training=_Training(model))


def in_module(module: str) -> dict[Path, Any]:
    """By path, those of the module's that are still in their places."""
    own = ((place, each) for place, each in entries.items() if place[:2] == ("module", module))
    return {place.path: each.value for place, each in own if place.get() is each.value}


def are_any() -> bool:
    return bool(entries or _restored)


def forget_replaced() -> None:
    for place, entry in list(entries.items()):
        if place.get() is not entry.value:
            del entries[place]


def meet(caller: Any) -> None:
    """The global is empty in a client that connects again, which must not pass for a reset."""
    for place, entry in entries.items():
        if place[:2] == ("global", caller.side.home) and entry.token not in caller.models:
            caller.side.namespace.clients.pop(place.name, None)


def before_changes() -> None:
    """Call it before a client's changes are made, and `after_changes` after them."""
    while _restored:
        kind, owner, paths, token, is_trained = _restored.pop()
        path, along = old_names.loads(paths)
        if (value := (place := Place(kind, owner, path)).get()) is not ABSENT:
            entries[place] = _Entry(value, token, along, is_trained, training=_Training(value))
    forget_replaced()


def after_changes(caller: Any) -> None:
    """A client that has not been told of a module's model cannot have meant to replace it."""
    for place, entry in entries.items():
        if place.kind == "module" and entry.token not in caller.models:
            place.put(entry.value)
    forget_replaced()


def news(caller: Any) -> list[Made]:
    """What to tell the client after its call."""
    if not ((owners := caller.side.owners).made or entries):
        return []
    while owners.made:
        owner, name, value = owners.made.pop()
        own = Place("global", caller.side.home, (name,))
        note(own if owner is None else Place.of_member(owner, name), value, {})
    forget_replaced()
    found = []
    for place, entry in entries.items():
        if not entry.is_trained:
            entry.training = entry.training or _Training(entry.value)
            entry.is_trained = entry.training.has_begun()
        told = caller.models.get(entry.token)
        if told is None and (entry.untold is not None or _has(caller, place)):
            found.append(_describe(caller, place, entry))
        elif told is False and entry.is_trained:
            found.append(Made(place, entry.token, True))
        else:
            continue
        caller.models[entry.token], entry.untold = entry.is_trained, None
    if found:
        tokens = {each.token for each in entries.values()}
        caller.models = {token: told for token, told in caller.models.items() if token in tokens}
    return found


def _has(caller: Any, place: Place) -> bool:
    if place.kind == "module":
        return place.owner in caller.modules
    home = place.owner if place.kind == "global" else state.homes.get(place.root())
    return bool(home == caller.side.home)


def _describe(caller: Any, place: Place, entry: _Entry) -> Made:
    objects, box = caller.operations.objects, Box(entry.value, entry.token)
    proxy, weights = Recipe(*objects.reference(box)), holders.summary(entry.value)
    objects.hold([box])
    if place.kind == "global":
        caller.side.owners.agree(place.name)
    along = tuple(entry.untold or _along(place, entry))
    return Made(place, entry.token, entry.is_trained, proxy, weights, along)


def _along(place: Place, entry: _Entry) -> Iterator[Packed]:
    for path in entry.along:
        value = variables.look_up(place.root(), path)
        with contextlib.suppress(Exception):
            if value is not ABSENT and not holders.holds_model(value):
                pickled = b"".join(packed_edits.make_pickler({}).pickle(value).stream)
                yield packed_edits.pack(Edit(path, "set"), pickled)


def find(tokens: list[bytes], otherwise: object, place: Place | None = None) -> object:
    """Loads a client's proxy. With `place`, the client is putting it back there."""
    caller: Any = loading.receiver
    for entry in entries.values():
        if entry.token in tokens:
            return entry.value
    operations = getattr(caller, "operations", None)
    for box in operations.objects.by_key().values() if operations else ():
        if type(box) is Box and box.token in tokens:
            if place is not None:
                entries[place] = _Entry(box.value, box.token, training=_Training(box.value))
                caller.models.setdefault(box.token, False)
            return box.value
    return otherwise


def keep(tokens: list[bytes], otherwise: object, place: Place) -> object:
    """The same, unless a submitted call has assigned another model since the client last heard."""
    return entries[place].value if place in entries else find(tokens, otherwise, place)


def expect(place: Place, summary: object, why: tuple[str, str], empty: object) -> object:
    """Loads the empty place for a pool's task, which tells the client nothing of what it makes."""
    _expected[place] = summary, why
    return empty


def check_expected() -> None:
    for place, (summary, why) in _expected.items():
        if holders.holds_model(made := place.get()) and holders.summary(made) != summary:
            raise Conflict(*why)


def save() -> list[tuple[Any, ...]]:
    """For a snapshot, in built-in types."""
    return _restored + [
        (*place[:2], dumps((place.path, each.along)), each.token, each.is_trained)
        for place, each in entries.items()
    ]


def restore(saved: Iterable[tuple[Any, ...]]) -> None:
    _restored.extend(saved)
