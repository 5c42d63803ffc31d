"""Finds where a worker's object is in the modules that the client has too."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._mirror import variables
from gpud._mirror.variables import Path
from gpud._pickling import anatomy
from gpud._system import sources

DEFINITIONS = type, types.FunctionType, types.ModuleType
_VALUES = anatomy.ATOMS | {tuple}
#: In a worker: by module, the sight of its variables that the client has too.
agreed_sights: Callable[[], dict[str, Any]] = dict


class _Variable:
    """The objects that one variable had when it was last the same on both sides."""

    def __init__(self, name: str, sight: Any) -> None:
        self.sight = sight
        parts = [((name,), sight), *sight.walk((name,))]
        #: By id, each one's path and sight.
        self.parts = {id(e.obj): (path, e) for path, e in parts if _may_be_a_key(e.obj)}
        #: The large values that have not been searched.
        self._large = [(path, each) for path, each in parts if each.large]
        #: By id, the objects in the others that have not been taken, each after its path.
        self._inside: dict[int, tuple[Path, object]] = {}

    def is_empty(self) -> bool:
        return not (self.parts or self._large or self._inside)

    def take(self, obj: object) -> list[tuple[Path, object]]:
        """If it has the object, all of its class, since one question is quicker than many."""
        cls = type(obj)
        if id(obj) in self.parts and self.parts[id(obj)][1].obj is obj:
            return [(path, e.obj) for path, e in self.parts.values() if type(e.obj) is cls]
        for path, sight in [each for each in self._large if id(cls) in each[1].large.types]:
            self._large.remove((path, sight))
            self._inside |= _search(path, sight)
        if id(obj) not in self._inside:
            return []
        return [self._inside.pop(at) for at, (_, e) in list(self._inside.items()) if type(e) is cls]


def _may_be_a_key(obj: object) -> bool:
    return type(obj).__hash__ is not None and type(obj) not in _VALUES


def _search(start: Path, sight: Any) -> dict[int, tuple[Path, object]]:
    """A path in a large value counts only as far as this call cannot have changed it."""
    whole, found, seen = sight.large, {}, set()
    is_unchanged = not whole.inside.has_changed()
    if whole.items is None and not is_unchanged:
        return {}
    top = sight.obj if whole.items is None else whole.items
    pending = [((*start, step), each) for step, each in _steps(top)]
    for path, obj in pending:
        if id(obj) not in seen:
            seen.add(id(obj))
            if _may_be_a_key(obj):
                found[id(obj)] = path, obj
            if is_unchanged or type(obj) is tuple:
                pending += (((*path, step), each) for step, each in _steps(obj))
    return found


def _steps(obj: Any) -> Iterator[tuple[Any, Any]]:
    cls = type(obj)
    items: Iterable[tuple[Any, Any]] = ()
    if issubclass(cls, dict):
        items = (each for each in dict.items(obj) if variables.is_atom(each[0]))
    elif issubclass(cls, list | tuple | collections.deque):
        items = enumerate(obj)
    yield from (((at,), each) for at, each in items if type(each) not in anatomy.ATOMS)
    if cls not in kinds.CONTAINERS and kinds.of(cls).way is Way.OPEN:
        members = variables.members_of(obj).items()
        yield from (each for each in members if type(each[1]) not in anatomy.ATOMS)


class _Places:
    def __init__(self) -> None:
        self._sights: dict[str, Any] = {}
        #: By module and name.
        self._variables: dict[tuple[str, str], _Variable] = {}

    def find(self, obj: Any) -> tuple[str, list[tuple[Path, object]]] | None:
        """Its module, and the paths there of it and of others like it."""
        if issubclass(type(obj), DEFINITIONS):
            path = tuple(str(getattr(obj, "__qualname__", "")).split("."))
            if variables.look_up(sys.modules.get("__main__"), path) is obj:
                return "__main__", [(path, obj)]
        if (sights := agreed_sights()) != self._sights:
            self._index(sights)
        for (module, _), variable in self._variables.items():
            if found := variable.take(obj):
                return module, found
        for module in sources.imported.keys() - sights.keys():
            for name, each in list(variables.attributes(sys.modules.get(module)).items()):
                if each is obj:
                    return module, [((name,), obj)]
        return None

    def _index(self, sights: dict[str, Any]) -> None:
        before, self._variables, self._sights = self._variables, {}, sights
        for module, whole in sights.items():
            for name, sight in whole.parts.items():
                known = before.get((module, name))
                if known is None or known.sight is not sight:
                    known = _Variable(name, sight)
                if not known.is_empty():
                    self._variables[module, name] = known


find = _Places().find
