"""Finds the variables of libraries that the user's code may have set, and what it has registered.

A library changes most of its state itself as it works, and a worker's must do so for itself. So
only what the user's code names is looked at.
"""

from __future__ import annotations

import abc
import sys
import types
from collections.abc import Iterator
from typing import Any

from gpud._mirror import setters, variables
from gpud._mirror.mentions import Mentions
from gpud._mirror.patch_search import author
from gpud._mirror.patches import Patch
from gpud._mirror.variables import MOST_PARTS, Edit, Path, attributes, is_per_process
from gpud._mirror.watch import Watch
from gpud._system import origins

_METHODS = (classmethod, staticmethod, types.MethodType)


def _place(owner: Any, may_be_standard: bool = False) -> tuple[str, Path] | None:
    """The module and the path at which a worker finds a library's module or class."""
    if issubclass(type(owner), type):
        name, path = str(owner.__module__), tuple(owner.__qualname__.split("."))
    else:
        name, path = str(attributes(owner).get("__name__")), ()
    module = sys.modules.get(name)
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    if (
        (is_standard and not may_be_standard)
        or origins.is_of_the_process(name)
        or name == "__main__"
    ):
        return None
    is_found = variables.look_up(module, path) is owner
    return (name, path) if is_found and not origins.is_users(attributes(module)) else None


class LibraryState:
    def __init__(self, mentions: Mentions) -> None:
        self._mentions, self._main = mentions, origins.main()
        self.watch = Watch()
        #: By module and path.
        self.found: dict[tuple[str, Path], Edit] = {}
        #: Those of them that the code surely sets, so that a call's change comes back.
        self.settings: set[tuple[str, Path]] = set()
        #: The modules whose import has registered something in a library.
        self.registrars: set[str] = set()
        #: The classes that have been registered with an abstract base.
        self.virtual: list[Patch] = []
        self._searched: set[int] = set()
        self._visited: set[int] = set()
        self._pending: list[tuple[Any, str]] = []
        for name, value in list(self._main.items()):
            if name in mentions.names:
                self._reach(value, name)
                self._reach(type(value), "")
        for name in mentions.names & sys.modules.keys():
            self._reach(sys.modules[name], name)
        for owner, name in self._pending:
            self._visit(owner, name)

    def _reach(self, value: Any, name: str) -> None:
        if issubclass(type(value), type | types.ModuleType):
            if id(value) not in self._visited and value is not sys.modules["__main__"]:
                self._visited.add(id(value))
                self._pending.append((value, name))
            return
        function = value.__func__ if type(value) in _METHODS else value
        if type(function) is not types.FunctionType:
            return
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if (place := _place(home)) is None:
            return
        if "register" in function.__name__:
            self._search(home, *place)
        self._follow_setter(function, home, place[0])

    def _follow_setter(self, function: types.FunctionType, home: Any, module: str) -> None:
        held = {path: variables.look_up(home, path) for path in setters.places(function.__code__)}
        is_named = setters.is_named(function.__code__)
        # Flags that are set along with an object are wrong without it.
        if not (is_named or all(map(variables.is_atom, held.values()))):
            return
        for path, value in held.items():
            if variables.is_atom(value) and (is_named or not is_per_process(path[-1], value)):
                owner, step = variables.look_up(home, path[:-1]), path[-1]
                table, key = (owner, step[0]) if type(step) is tuple else (attributes(owner), step)
                if issubclass(type(table), dict):
                    self.watch.add_entries(table, [key])
                self._add(module, Edit(path, "set", value), is_setting=True)
            elif type(value) is dict and len(value) <= MOST_PARTS and variables.is_plain(value):
                self.watch.add(value)
                self._add(module, Edit(path, "fill", value.copy()), is_setting=True)

    def _visit(self, owner: Any, alias: str) -> None:
        members, place = attributes(owner), _place(owner)
        is_class = issubclass(type(owner), type)
        if is_class and not owner.__flags__ & (1 << 9):  # built in
            return
        own_name = str(owner.__name__ if is_class else members.get("__name__"))
        if own_name == "sys" or own_name.partition(".")[0] == "gpud":
            return
        named = self._mentions.names & members.keys()
        # Others are followed elsewhere, and watching a class would keep it alive.
        if author(owner) is None:
            self.watch.add_entries(members, named)
        for base in owner.__bases__ if is_class else ():
            self._reach(base, "")
        if is_class and place and "register" in self._mentions.names and hasattr(owner, "register"):
            self._search(owner, *place)
        if "_abc_impl" in members and "register" in self._mentions.names:
            self._subclasses(owner)
        if not is_class and type(members.get("_config")) is dict:
            self._configuration(owner, own_name, alias)
        for name in named:
            self._reach(value := members[name], name)
            assigners = self._mentions.assigned.get(name, set())
            is_assigned = not assigners.isdisjoint({alias, own_name.rpartition(".")[2]})
            if place is not None and (is_assigned or variables.is_public(name)):
                self._variable(place[0], (*place[1], name), value, is_assigned)
            elif is_assigned and (standard := _place(owner, may_be_standard=True)):
                self._standard_variable(standard[0], (*standard[1], name), value)

    def _standard_variable(self, module: str, path: Path, value: Any) -> None:
        """Its other objects, such as streams and handlers, are each process's own."""
        is_function = type(value) is types.FunctionType and author(value) is None
        if variables.is_atom(value) or (is_function and "<" not in value.__qualname__):
            self._add(module, Edit(path, "set", value), is_setting=True)

    def _subclasses(self, base: type) -> None:
        for cls in filter(None, (each() for each in abc._get_dump(base)[0])):  # type: ignore[attr-defined]
            is_standard = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
            is_named = {base.__name__, cls.__name__} <= self._mentions.names
            if author(cls) is self._main or (is_named and not is_standard):
                self.virtual.append(Patch("subclass", base, "register", cls, cls))

    def _configuration(self, owner: Any, module: str, alias: str) -> None:
        """A module such as `torch._dynamo.config` keeps its values to itself."""
        for name, assigners in self._mentions.assigned.items():
            is_assigned = not assigners.isdisjoint({alias, module.rpartition(".")[2]})
            if is_assigned and name in owner._config and hasattr(owner, name):
                self.watch.add_attribute(owner, name)
                self._add(module, Edit((name,), "configure", getattr(owner, name)))

    def _variable(self, module: str, path: Path, value: Any, is_assigned: bool) -> None:
        is_small = type(value) in (dict, list, set) and len(value) <= MOST_PARTS
        # What the code only reads may depend on the process, as on its variables or its GPUs.
        is_written = path[-1] in self._mentions.written
        if (is_written and variables.is_atom(value)) or (is_assigned and author(value) is None):
            self._add(module, Edit(path, "set", value), is_setting=is_assigned)
        elif is_written and is_small and variables.is_plain(value):
            self.watch.add(value)
            is_setting = any(path[-1] in each for each in self._mentions.assigned.values())
            self._add(module, Edit(path, "fill", value.copy()), is_setting)
        elif not issubclass(type(value), type | types.ModuleType | types.FunctionType):
            self._search_tables(module, list(_tables(value, path)))
            for name, each in list(attributes(value).items()):
                if path[-1] in self._mentions.assigned.get(name, ()) and variables.is_atom(each):
                    self.watch.add_entries(attributes(value), [name])
                    self._add(module, Edit((*path, name), "set", each), is_setting=True)

    def _search(self, owner: Any, module: str, path: Path) -> None:
        if id(owner) not in self._searched:
            self._searched.add(id(owner))
            public = [each for each in attributes(owner).items() if variables.is_public(each[0])]
            tables = [t for name, value in public for t in _tables(value, (*path, name))]
            self._search_tables(module, tables)

    def _search_tables(self, module: str, tables: list[tuple[Path, Any]]) -> None:
        """Finds the user's definitions, and what the tables beside them have under their keys."""
        keys = set()
        for _, table in tables:
            self.watch.add(table, is_large=True)
            for key, value in list(dict.items(table)) if issubclass(type(table), dict) else ():
                if (home := author(value, looks_inside=True) or author(key)) is self._main:
                    keys.add(key)
                elif home is not None:
                    self.registrars.add(home["__name__"])
        # timm lists a model under its module too, and its weights as `name.tag`.
        prefixes = tuple(f"{key}." for key in keys if type(key) is str)
        for path, table in tables if keys else ():
            for key in list(table):
                if key in keys or (type(key) is str and key.startswith((*prefixes, "__main__"))):
                    if type(table) is set:
                        self.found[module, (*path, (key,))] = Edit(path, "add", key)
                    else:
                        self.watch.add_entries(table, [key])
                        self._add(module, Edit((*path, (key,)), "set", dict.get(table, key)))

    def _add(self, module: str, edit: Edit, is_setting: bool = False) -> None:
        self.found[module, edit.path] = edit
        if is_setting and not is_per_process(edit.path[-1], edit.value):
            self.settings.add((module, edit.path))


def _tables(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The value if it is a dict or a set, and those that a registry object has as attributes."""
    if issubclass(type(value), dict) or type(value) is set:
        yield path, value
    is_code = issubclass(type(value), type | types.ModuleType | types.FunctionType)
    if not is_code and str(type(value).__module__) not in sys.stdlib_module_names:
        inner = attributes(value).items()
        yield from (((*path, k), v) for k, v in list(inner) if issubclass(type(v), dict))
