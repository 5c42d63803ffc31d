"""Keeps an argument that is also a variable of the user's modules one object in the worker.

The worker's own variable gets the links that a copy would have had. So it is followed as any
argument is, also after its module has let go of it. If a copy has gone before any function named
the variable, that copy takes the variable's place once one does.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpud._adapters import Recipe
from gpud._links import kinds
from gpud._links.client_side import ClientSide, Sharing
from gpud._links.kinds import Way
from gpud._links.link import changeable, children
from gpud._mirror import holders, own_modules, packed_edits, variables
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.sights import Sight
from gpud._mirror.survey import survey
from gpud._mirror.variables import Edit, Path
from gpud._mirror.watch import base_of
from gpud._pickling import classes
from gpud._system.errors import TransferError

_LINKED = Way.OPEN, Way.ARRAY, Way.CLOSED
#: In a worker: a block whose changes to modules are not sent back.
of_the_caller: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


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

    def placing(self) -> Any:
        """The message that puts the value, with the copies that the worker has, in the module."""
        return Recipe(_place, (self.own.name, self.name, self.value))


class Passed:
    """The variables that have links to one worker's."""

    def __init__(self, side: ClientSide) -> None:
        self._side = side
        self._linked: dict[int, Variable] = {}
        #: By module and name, each variable's sight and the ids of its parts.
        self._parts: dict[tuple[str, str], tuple[Sight, set[int]]] = {}
        self._all: set[int] = set()
        self._count = 0
        #: The variables of which a part has gone as a copy, and the survey that they last stood.
        self._copied: set[tuple[str, str]] = set()
        self._copied_at = 0
        #: Those of them that the latest call places.
        self._placed: list[Variable] = []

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
            if own and not shared.isdisjoint(parts):
                paths = _paths(sight.obj) if self._can_link(name, sight) else {}
                if paths and all(self._holds(key) for key in paths.keys() & by_id.keys()):
                    self._linked[id(sight.obj)] = found = Variable(own, name, sight.obj, paths)
                    yield found
                elif self._side.sharing is Sharing.LASTING:
                    self._copied.add((module, name))
                    self._copied_at = 0 if paths else self._copied_at

    def holding(self, value: object) -> list[tuple[str, str]]:
        """The module and the name of each variable that is this object, or has it as a part."""
        with survey.lock:
            self._index()
        return [place for place, (_, parts) in self._parts.items() if id(value) in parts]

    def newly_named(self) -> Iterator[Variable]:
        """The variables that a function names, and of which the worker has kept a copy."""
        self._placed.clear()
        if not self._copied or self._copied_at == survey.count:
            return
        with survey.lock:
            self._index()
        self._copied_at, by_id = survey.count, self._side.links.by_id
        for module, name in sorted(self._copied):
            sight, parts = self._parts.get((module, name), (None, set()))
            if sight is None or id(sight.obj) in self._linked:
                self._copied.remove((module, name))
            elif not by_id.keys().isdisjoint(parts) and self._can_link(name, sight):
                self._copied.remove((module, name))
                own, value = own_modules.known[module], sight.obj
                self._linked[id(value)] = found = Variable(own, name, value, _paths(value))
                self._placed.append(found)
                yield found

    def put_back(self) -> None:
        """Undoes `newly_named` for a call that no worker has begun."""
        for each in self._placed:
            self._linked.pop(id(each.value), None)
            self._copied.add((each.own.name, each.name))
            self._copied_at = 0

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
        parts = sight, *(part for _, part in sight.walk())
        return not variables.is_per_process(name, None) and all(map(_is_alike, parts))


def _frames() -> Iterator[Any]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_object(obj: object) -> bool:
    return kinds.of(type(obj)).way in _LINKED and not holders.is_temporary(obj)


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
        # A function that goes by its name takes no defaults along.
        is_named = type(obj) is types.FunctionType and classes.is_importable(obj)
        if id(obj) not in found and id(obj) not in linked and not is_named:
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


def _place(module: str, name: str, value: object) -> dict[str, Any]:
    """In a worker."""
    packed_edits.find((module, (name,)))
    with of_the_caller():
        vars(sys.modules[module])[name] = value
    return {}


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
