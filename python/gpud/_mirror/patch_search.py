"""Finds the user's functions on libraries' classes, modules and dispatch tables.

A library's class is pickled by name, so what a cell has attached to it would not reach the worker.
The user can patch only what their code reaches, so the search starts from the names in `__main__`.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

from gpud._mirror import watch
from gpud._mirror.patches import Patch
from gpud._mirror.variables import attributes
from gpud._system import origins

_WRAPPERS = (property, classmethod, staticmethod)
#: `torch.nn.functional` is two modules away from `torch`.
_DEPTH = 2
#: Python puts the user's objects here itself.
_NOTES = ("_", "last_type", "last_value", "last_exc", "__orig_bases__")
#: An object with more parts than this is not a wrapper.
_FEW = 16
#: Most of a library's values are of these types, which hold nobody's code. By id, since a metaclass
#: can make a class unhashable.
_INERT = frozenset(
    map(
        id,
        (
            *(str, int, bool, float, type(None), list, dict),
            *(types.BuiltinFunctionType, types.MethodDescriptorType, types.GetSetDescriptorType),
        ),
    )
)


def author(value: Any, looks_inside: bool = False) -> dict[str, Any] | None:
    """The globals of a function or a class, if the user wrote it.

    If it `looks_inside`, also those of what a library has wrapped, as pandas does an accessor.
    """
    cls = type(value)
    if cls is types.FunctionType:
        namespace = value.__globals__
    elif issubclass(cls, type):
        namespace = attributes(sys.modules.get(str(attributes(value).get("__module__"))))
    elif issubclass(cls, _WRAPPERS):
        return author(getattr(value, "fget", None) or getattr(value, "__func__", None))
    elif cls is functools.partial:
        return author(value.func)
    elif looks_inside and (cls is tuple or cls.__dictoffset__):
        parts = value if cls is tuple else list(attributes(value).values())
        return next(filter(None, map(author, parts)), None) if len(parts) <= _FEW else None
    else:
        return None
    file = namespace.get("__file__")
    is_users = namespace is origins.main() or (type(file) is str and _is_users(file))
    return namespace if is_users else None


@functools.cache
def _is_users(file: str) -> bool:
    return origins.is_users({"__file__": file})


def _is_table(value: object) -> bool:
    if type(value) is types.FunctionType:
        # To read `__dict__` would give every function one.
        return hasattr(value, "registry") and hasattr(value, "dispatch")
    return type(value).__name__ == "Function" and type(value).__module__.startswith("plum")


def _entries(table: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each function in a singledispatch or plum table, with the arguments that register it."""
    if hasattr(table, "registry"):
        yield from ((function, (cls, function)) for cls, function in table.registry.items())
    else:
        yield from ((entry[0], entry) for entry in (*table._resolved, *table._pending))


def _owners() -> Iterator[Any]:
    """The classes and modules that can be reached from `__main__` in a few steps."""
    seen: set[int] = set()
    pending: list[tuple[Any, int]] = [(each, 0) for each in list(origins.main().values())]
    for each, depth in pending:
        if _is_table(each):
            each, depth = sys.modules.get(getattr(each, "_f", each).__module__), _DEPTH
        if id(each) in seen or not issubclass(type(each), type | types.ModuleType):
            continue
        seen.add(id(each))
        if isinstance(each, type):
            pending.extend((base, depth) for base in each.__bases__)
            if each.__module__ != "__main__" and each.__flags__ & (1 << 9):  # not built in
                yield each
        elif (namespace := vars(each)) is not origins.main():
            yield each
            package = str(namespace.get("__name__")).partition(".")[0]
            for inner in list(namespace.values()) if depth < _DEPTH and package != "gpud" else ():
                is_module = issubclass(type(inner), types.ModuleType)
                if issubclass(type(inner), type) or (
                    is_module and str(vars(inner).get("__name__")).startswith(package)
                ):
                    pending.append((inner, depth + is_module))


class Finder:
    def __init__(self) -> None:
        self._roots: list[int] = []
        #: By id: the owner, its values when it was last searched, its patches and its tables.
        self._known: dict[int, tuple[Any, list[object], list[Patch], list[str]]] = {}
        #: By id: the version of the owner's dict, and what that was at the last look.
        self._versions: dict[int, tuple[memoryview | None, bytes]] = {}
        #: All of those versions, live and as they were, unless an owner has none.
        self._all: tuple[list[memoryview], bytes] | None = None
        #: What `_known` has of the owners that have patches or tables.
        self._fruitful: list[tuple[Any, list[object], list[Patch], list[str]]] = []

    def find(self) -> list[Patch]:
        values = list(origins.main().values())
        roots = [
            id(v) for v in values if issubclass(type(v), type | types.ModuleType) or _is_table(v)
        ]
        if roots != self._roots:
            self._roots = roots
            self._known = {id(o): self._known.get(id(o)) or (o, [], [], []) for o in _owners()}
            self._versions = {k: v for k, v in self._versions.items() if k in self._known}
            self._all = None
        # Skip unchanged dicts: every learner and cell searches, and `torch` has 40,000 values.
        if self._all is None or b"".join(self._all[0]) != self._all[1]:
            self._search_changed()
        found: list[Patch] = []
        for owner, _, patches, tables in self._fruitful:
            found += patches
            for name in tables:
                entries = list(_entries(vars(owner)[name]))
                found += [
                    Patch("register", owner, name, how, f)
                    for f, how in entries
                    if author(f) is origins.main()
                ]
        return found

    def _search_changed(self) -> None:
        for key, (owner, before, _, _) in self._known.items():
            version, seen = self._versions.get(key, (None, b""))
            if version is None or version.tobytes() != seen:
                version = watch.version_of(vars(owner))
                seen, now = b"" if version is None else version.tobytes(), vars(owner).values()
                if len(now) != len(before) or not all(map(operator.is_, now, before)):
                    self._known[key] = self._search(owner)
                self._versions[key] = version, seen
        self._fruitful = [each for each in self._known.values() if each[2] or each[3]]
        live = [version for version, _ in self._versions.values() if version is not None]
        marks = b"".join(seen for _, seen in self._versions.values())
        self._all = (live, marks) if len(live) == len(self._known) else None

    def tables(self) -> Iterator[Any]:
        """The dicts of the singledispatch tables that the last search found."""
        for owner, _, _, names in self._fruitful:
            for name in names:
                if (registry := attributes(vars(owner).get(name)).get("registry")) is not None:
                    yield registry

    def _search(self, owner: Any) -> tuple[Any, list[object], list[Patch], list[str]]:
        members = dict(vars(owner))
        home = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
        is_library = not origins.is_users(getattr(home, "__dict__", {}))
        patches, tables = [], []
        main, looks_inside = origins.main(), is_library and isinstance(owner, type)
        for name, value in members.items():
            if id(type(value)) in _INERT or name in _NOTES:
                continue
            if (found := author(value, looks_inside)) is main:
                patches.append(Patch("assign", owner, name, value, value))
            elif found is not None and is_library:
                # A module of the user's made this patch, and will again when it is imported.
                patches.append(Patch("import", None, found["__name__"], None, value))
            elif _is_table(value):
                tables.append(name)
        return owner, list(members.values()), patches, tables
