"""Keeps an argument that is also a variable of the user's modules one object in the worker.

The worker's own variable gets the links that a copy would have had. So it is followed as any
argument is, also after its module has let go of it.
"""

from __future__ import annotations

import collections
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpud._adapters import Recipe
from gpud._links import kinds
from gpud._links.client_side import ClientSide, Sharing
from gpud._links.kinds import Way
from gpud._links.link import changeable, children
from gpud._mirror import own_modules, packed_edits, sights, variables
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.sights import Sight
from gpud._mirror.survey import survey
from gpud._mirror.variables import Edit, Path
from gpud._mirror.watch import base_of
from gpud._system.errors import TransferError

_LINKED = Way.OPEN, Way.ARRAY, Way.CLOSED


class Variable(NamedTuple):
    own: OwnModule
    name: str
    value: object
    #: By id, where each of its parts is in it.
    paths: dict[int, Path]

    def finding(self, parts: list[Any]) -> Recipe:
        """What to pickle for the worker's own of these parts."""
        wanted = [(self.paths[id(each)], type(each).__name__) for each in parts]
        return Recipe(_find, (self.own.name, self.name, wanted))


class Passed:
    """The variables that have links to one worker's."""

    def __init__(self, side: ClientSide) -> None:
        self._side = side
        self._linked: dict[int, Variable] = {}
        #: By module and name, each variable's sight and the ids of its parts.
        self._parts: dict[tuple[str, str], tuple[Sight, set[int]]] = {}
        self._all: set[int] = set()
        self._count = 0

    def among(self, arguments: list[Any]) -> Iterator[Variable]:
        """The variables that share a part with these. The caller links each before the next."""
        if self._side.sharing is Sharing.NONE or not own_modules.known:
            return
        with survey.lock:
            self._index()
        by_id = self._side.links.by_id
        shared = self._all.intersection(_unlinked(arguments, by_id) if self._all else ())
        for (module, name), (sight, parts) in self._parts.items() if shared else ():
            own = own_modules.known.get(module)
            if own and not shared.isdisjoint(parts) and self._can_link(name, sight):
                paths = _paths(sight.obj)
                # A part that has gone as a copy stays one.
                if all(self._holds(key) for key in paths.keys() & by_id.keys()):
                    self._linked[id(sight.obj)] = found = Variable(own, name, sight.obj, paths)
                    yield found

    def is_linked(self, own: OwnModule, edit: Edit) -> bool:
        """Whether the links carry this change."""
        obj, by_id = own.module, self._side.links.by_id
        path = edit.path[:-1] if edit.how in ("set", "delete") else edit.path
        for step in path if self._linked else ():
            obj = variables.look_up(obj, (step,))
            if id(obj) in by_id and self._holds(id(obj)):
                return True
        return False

    def check(self) -> None:
        """Forgets the variables that have been bound anew, and keeps no old value alive."""
        self._parts = {
            (module, name): known
            for (module, name), known in self._parts.items()
            if (own := own_modules.known.get(module)) and own.now.parts.get(name) is known[0]
        }
        self._linked = {
            key: each
            for key, each in self._linked.items()
            if vars(each.own.module).get(each.name) is each.value and key in self._side.links.by_id
        }

    def _holds(self, key: int) -> bool:
        return any(key in each.paths for each in self._linked.values())

    def _index(self) -> None:
        if self._count == survey.count:
            return
        before, self._parts, self._count = self._parts, {}, survey.count
        for own in list(own_modules.known.values()):
            for name, sight in own.now.parts.items():
                known = before.get((own.name, name))
                if known is None or known[0] is not sight:
                    is_own = _is_object(sight.obj) and not own.is_librarys(name, sight.obj)
                    parts = [sight, *(part for _, part in sight.walk())] if is_own else []
                    known = sight, {id(each.obj) for each in parts if _is_object(each.obj)}
                self._parts[own.name, name] = known
        self._all = set().union(*(parts for _, parts in self._parts.values()))

    def _can_link(self, name: str, sight: Sight) -> bool:
        # If only the caller names it, a copy spares the worker the import.
        running = {(f.f_code.co_filename, f.f_code.co_firstlineno) for f in _frames()}
        if not survey.mentions.functions.get(name, set()) - running:
            return False
        # A learner may have trained its own model already.
        takes_models = self._side.sharing is not Sharing.LASTING
        return not variables.is_per_process(name, None) and all(
            _is_alike(each) and (takes_models or not kinds.is_model(each.obj))
            for each in (sight, *(part for _, part in sight.walk()))
        )


def _frames() -> Iterator[Any]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_object(obj: object) -> bool:
    return kinds.of(type(obj)).way in _LINKED and not sights.is_temporary(obj)


def _is_alike(sight: Sight) -> bool:
    """Whether the worker's has the same state. A queue or a connection does not."""
    kind = kinds.of(type(sight.obj))
    if sight.is_skipped or kind.way not in _LINKED:
        return True
    if sight.stamp is not None:
        return bool(kind.array or kind.is_sealed or sight.stamp.is_generator)
    return not sight.is_foreign and bool(sight.parts or sight.large or base_of(sight.obj))


def _unlinked(roots: list[Any], linked: dict[int, Any]) -> set[int]:
    found: dict[int, Any] = {}
    pending = changeable(roots)
    for obj in pending:
        if id(obj) not in found and id(obj) not in linked:
            found[id(obj)] = obj
            pending += changeable(children(obj, kinds.of(type(obj))))
    return set(found)


def _paths(root: object) -> dict[int, Path]:
    found: dict[int, Path] = {}
    pending: list[tuple[Any, Path]] = [(root, ())]
    for obj, path in pending:
        way = kinds.of(type(obj)).way
        if id(obj) in found or not (way in _LINKED or isinstance(obj, tuple)):
            continue
        found[id(obj)] = path
        steps: list[Any] = [*variables.members_of(obj).items()] if way is Way.OPEN else []
        if issubclass(type(obj), dict):
            steps += [((k,), v) for k, v in dict.items(obj) if variables.is_atom(k)]
        elif issubclass(type(obj), list | tuple | collections.deque):
            steps += [((at,), each) for at, each in enumerate(obj)]
        pending += [(v, (*path, step)) for step, v in steps if type(v) not in variables.ATOMS]
    return found


def _find(module: str, name: str, wanted: list[tuple[Path, str]]) -> list[object]:
    """In a worker."""
    root = packed_edits.find((module, (name,)))
    found = [variables.look_up(root, path) for path, _ in wanted]
    if [type(each).__name__ for each in found] != [kind for _, kind in wanted]:
        raise TransferError(
            f"you have passed {module}.{name}, and the worker's differs from it",
            f"pass copy.deepcopy({module}.{name})",
        )
    return found
