"""Finds the user's functions on libraries' classes, modules and dispatch tables.

A library's class is pickled by name, so what a cell has attached to it would not reach the worker.
The user can patch only what their code reaches, so the search starts from the names in `__main__`.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import operator
import struct
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from gpud._mirror.patches import Patch
from gpud._system import origins

_WRAPPERS = (property, classmethod, staticmethod)
#: `torch.nn.functional` is two modules away from `torch`.
_DEPTH = 2
#: In a dict, its version follows the header of every object and its length.
_VERSION_OFFSET = object.__basicsize__ + struct.calcsize("n")


def _author(value: object) -> dict[str, Any] | None:
    """The globals of a function, if the user wrote it."""
    if type(value) is not types.FunctionType:
        if not issubclass(type(value), _WRAPPERS):
            return None
        value = getattr(value, "fget", None) or getattr(value, "__func__", None)
    namespace = getattr(value, "__globals__", {})
    return namespace if namespace is origins.main() or origins.is_users(namespace) else None


def _is_table(value: object) -> bool:
    if type(value) is types.FunctionType:
        return "registry" in value.__dict__ and "dispatch" in value.__dict__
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


def _version_of(members: Any) -> Any:
    """A live view of the counter that CPython up to 3.13 changes at every write to a dict."""
    if type(members) is types.MappingProxyType:
        (members,) = gc.get_referents(members)
    if type(members) is not dict:
        return None
    version: Any = ctypes.c_uint64.from_address(id(members) + _VERSION_OFFSET)
    version.owner = members
    return version


def _dicts_have_versions() -> bool:
    probe = type("Probe", (), {"member": 0})
    version = _version_of(vars(probe))
    before = version.value
    probe.member = 1  # type: ignore[attr-defined]
    return sys.version_info < (3, 14) and bool(version.value != before)


class Finder:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._roots: list[int] = []
        #: By id: the owner, its values when it was last searched, its patches and its tables.
        self._known: dict[int, tuple[Any, list[object], list[Patch], list[str]]] = {}
        #: By id: the version of the owner's dict, and what that was at the last look.
        self._versions: dict[int, tuple[Any, int]] = {}
        self._has_versions = _dicts_have_versions()

    def find(self) -> list[Patch]:
        values = list(origins.main().values())
        roots = [
            id(v) for v in values if issubclass(type(v), type | types.ModuleType) or _is_table(v)
        ]
        if roots != self._roots:
            self._roots = roots
            self._known = {id(o): self._known.get(id(o)) or (o, [], [], []) for o in _owners()}
            self._versions = {k: v for k, v in self._versions.items() if k in self._known}
        found: list[Patch] = []
        for key, (owner, before, patches, tables) in self._known.items():
            # Skip unchanged dicts: every learner and cell searches, and `torch` has 40,000 values.
            version, seen = self._versions.get(key, (None, 0))
            if version is None or version.value != seen:
                version = _version_of(vars(owner)) if self._has_versions else None
                seen, now = 0 if version is None else version.value, vars(owner).values()
                if len(now) != len(before) or not all(map(operator.is_, now, before)):
                    _, _, patches, tables = self._known[key] = self._search(owner)
                self._versions[key] = version, seen
            found += patches
            for name in tables:
                entries = list(_entries(vars(owner)[name]))
                found += [
                    Patch("register", owner, name, how, f)
                    for f, how in entries
                    if _author(f) is origins.main()
                ]
        return found

    def _search(self, owner: Any) -> tuple[Any, list[object], list[Patch], list[str]]:
        members = dict(vars(owner))
        home = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
        is_library = not origins.is_users(getattr(home, "__dict__", {}))
        patches, tables = [], []
        for name, value in members.items():
            if (author := _author(value)) is origins.main():
                patches.append(Patch("assign", owner, name, value, value))
            elif author is not None and is_library:
                # A module of the user's made this patch, and will again when it is imported.
                patches.append(Patch("import", None, author["__name__"], None, value))
            elif _is_table(value):
                tables.append(name)
        return owner, list(members.values()), patches, tables


_finder = Finder()


class Patches:
    """The patches that one worker has been sent."""

    def __init__(self) -> None:
        self._sent: dict[tuple[int, str, int], Patch] = {}
        self._occasion: object = None

    def news(self, cell: object) -> list[Patch]:
        # A search takes milliseconds, so it waits for a new name or a new cell.
        occasion = (len(origins.main()), cell)
        if occasion == self._occasion:
            return []
        # Another thread may be importing; the next call then looks again.
        with _finder.lock, contextlib.suppress(RuntimeError):
            found = {(id(p.owner), p.name, id(p.function)): p for p in _finder.find()}
            news = [patch for key, patch in found.items() if key not in self._sent]
            self._sent, self._occasion = found, occasion
            return news
        return []

    def forget(self) -> None:
        """Makes the next call send every patch again, after some did not reach the worker."""
        self._sent, self._occasion = {}, None
