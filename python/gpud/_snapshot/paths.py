"""Finds again what a worker's imports make, by its path from a module.

An object that is saved so stays one with what the next worker imports.
"""

from __future__ import annotations

import sys
from typing import Any

from gpud._mirror import watch
from gpud._snapshot import environment
from gpud._snapshot.modules import (
    Modules,
    is_attribute,
)
from gpud._snapshot.outline import ABSENT, Pair, Path

Constant = tuple[str, tuple[str, str]]

_LONGEST_CONSTANT = 64
#: For each module, the version of its variables and the constants that they had then.
_constants: dict[str, tuple[object, dict[int, Constant]]] = {}


def path_of(pair: Pair) -> tuple[Path, ...]:
    return tuple(each.steps for each in pair.lineage())


class Finder:
    """Follows paths in a worker that has made its imports, and no change yet."""

    def __init__(self) -> None:
        self._view = Modules()
        self._entries: dict[int, tuple[Any, dict[Any, Any]]] = {}

    def find(self, path: tuple[Path, ...]) -> Any:
        """ABSENT if the path leads nowhere, since a module has been edited or upgraded."""
        ((module,), *rest) = path
        if module not in self._view.namespaces:
            return ABSENT
        obj: Any = sys.modules[module]
        for depth, (key, *positions) in enumerate(rest):
            if id(obj) not in self._entries:
                entries = self._view.entries(obj) if depth else self._view.namespaces[module]
                self._entries[id(obj)] = obj, entries or {}
            obj = self._view.part(self._entries[id(obj)][1].get(key, ABSENT), positions)
            if obj is ABSENT:
                break
        return obj


#: Set while a snapshot loads.
finder: Finder | None = None


def find(path: tuple[Path, ...]) -> Any:
    assert finder is not None
    if (found := finder.find(path)) is ABSENT:
        raise LookupError(f"{name_of_path(path)} is gone, since its module has changed")
    return found


def find_owner(path: tuple[Path, ...]) -> Any:
    """What is gone needs no change, so this does not raise."""
    assert finder is not None
    return finder.find(path)


def constants() -> list[Constant]:
    """Modules' short constants of text, each with its module and name.

    Some are sentinels, such as `argparse.SUPPRESS`, and an equal copy would not pass for one.
    """
    found: dict[int, Constant] = {}
    for module, variables in environment.modules().items():
        version = watch.version_of(variables)
        key = version and (id(variables), version.tobytes())
        if key is None or _constants.get(module, (None,))[0] != key:
            _constants[module] = key, _constants_in(module, variables)
        found |= _constants[module][1]
    return list(found.values())


def _constants_in(module: str, variables: dict[str, Any]) -> dict[int, Constant]:
    return {
        id(value): (value, (module, name))
        for name, value in list(variables.items())
        if type(value) is str and str(name).isupper() and 1 < len(value) <= _LONGEST_CONSTANT
        if value.isascii()
    }


def constant(module: str, name: str, data: bytes) -> str:
    found = find_owner(((module,), (name,)))
    return found if type(found) is str and found == data.decode() else data.decode()


def name_of_path(path: tuple[Path, ...]) -> str:
    keys = [step[0][1] if is_attribute(step[0]) else step[0] for step in path]
    return ".".join(str(key) for key in keys if key != "__dict__" and type(key) is not tuple)
