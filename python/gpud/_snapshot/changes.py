"""Finds what has changed in imported modules, by comparing them with a fresh import of the same.

The trial worker imports the learner's modules and outlines them. Each difference is saved as a
change to make after the next worker's imports.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpud._mirror import patches
from gpud._mirror.patch_search import author
from gpud._pickling import anatomy
from gpud._runtime import cleanup
from gpud._snapshot import compiled, foreign_functions, modules, outline
from gpud._snapshot.modules import (
    STATE,
    UNNAMED,
    WHOLE,
    Modules,
    Namespace,
    is_attribute,
    label_of_function,
    pairs_in,
    reduced_of,
)
from gpud._snapshot.outline import ABSENT, Common, Outline, Pair

_STREAMS = ("stdout", "stderr")
_CONNECTIONS = ("socket", "ssl")


class Change(NamedTuple):
    """One entry to set or delete in an object that the next worker's imports will make."""

    owner: Pair
    #: The entry's key in the outline, and the container's own key for it.
    name: Any
    key: Any
    value: Any
    #: Whether it is in the user's own objects, so that a snapshot cannot do without it.
    is_users: bool
    #: The id of an object, if the entry matters only to a snapshot that has that object.
    subject: int | None = None

    def is_needed(self, cause: list[Any]) -> bool:
        """Whether a snapshot must fail with it. `cause` leads to the part that cannot be saved."""
        if self.is_users or not modules.is_with_the_user(self.owner):
            return self.is_users
        # A library's object connects again, as a session does at its next request.
        return not any(str(c.__module__) in _CONNECTIONS for e in cause for c in type(e).__mro__)


class Changes:
    """How this process's modules differ from the fresh ones in an outline."""

    def __init__(
        self, view: Modules, fresh: Outline, common: Common, check: Callable[[], None]
    ) -> None:
        self._view, self._fresh, self._labels = view, fresh, common.labels
        self._imported = set(fresh[0][1] or ())
        comparison = outline.Comparison(view, fresh, common, check)
        self.found: list[Change] = []
        for pair, different in comparison.differences(view.root(fresh[0][1] or ())):
            if pair.parent is not None:
                self.found += self._changes(pair, different)
        self.pairs = comparison.pairs
        self._rebound = {(id(target(each.owner)), each.name) for each in self.found}

    @functools.cached_property
    def every_module(self) -> dict[int, Any]:
        """By the id of its variables."""
        # The collector does not list what a fork server has frozen.
        listed = [each for each in list(sys.modules.values()) if _is_module(type(each))]
        return {id(anatomy.dictionary(e)): e for e in listed + cleanup.instances(_is_module)}

    @functools.cached_property
    def unlisted(self) -> dict[int, Any]:
        """By id, the paths of the modules that are variables of others.

        Extensions make some that have no name to be imported by.
        """
        return {
            id(value): ((module,), (name,))
            for module, variables in self._view.namespaces.items()
            if module in self._imported
            for name, value in list(variables.items())
            if issubclass(type(value), types.ModuleType)
            and (id(sys.modules[module]), name) not in self._rebound
        }

    def _changes(self, pair: Pair, different: dict[Any, Any]) -> Iterator[Change]:
        lineage, obj = pair.lineage(), pair.obj
        module = lineage[0].steps[0]
        if module in self._view.standard:
            yield from self._patches(pair, different) if len(lineage) == 1 else ()
            return
        library: Any = pair.parent and pair.parent.obj
        if is_native := issubclass(type(library), ctypes.CDLL):
            # A pointer, though on a machine without high addresses too low to look like one.
            different = {name: each for name, each in different.items() if name != "_handle"}
        is_users = modules.is_users(pair)
        theirs = self._fresh[pair.number][1] or {}
        if STATE in different:
            yield Change(pair, STATE, None, reduced_of(obj)[2], is_users)
            return
        is_container = type(obj) is not Namespace and not issubclass(type(obj), type)
        items = {name for name in different if is_container and not is_attribute(name)}
        if issubclass(type(obj), tuple) and items:
            return
        keys = {}
        if items and (is_users or WHOLE in items or issubclass(type(obj), anatomy.SEQUENCES)):
            yield Change(pair, WHOLE, None, anatomy.members(obj), is_users)
            different = {name: each for name, each in different.items() if name not in items}
        elif items:
            for key, value in pairs_in(obj):
                keys[name := outline.key_of(key)] = key
                if name is ABSENT and UNNAMED in items:
                    # Nothing tells these entries from those that the import makes, if it makes any.
                    subject = _subject(key) if UNNAMED in theirs else None
                    yield Change(pair, UNNAMED, key, value, False, subject)
        for name, value in different.items():
            if type(obj) is Namespace and compiled.ADDED.match(name):
                continue
            if is_native and foreign_functions.is_one(value):
                value = foreign_functions.recipe(library, value)
            if name != UNNAMED and not self._is_gpuds(value, theirs.get(name)):
                yield Change(pair, name, keys.get(name), value, is_users)

    def _patches(self, pair: Pair, different: dict[Any, Any]) -> Iterator[Change]:
        """What a program has put in a standard module. The rest describes the interpreter."""
        (module,), theirs = pair.steps, self._fresh[pair.number][1] or {}
        for name, value in different.items():
            is_stream = module == "sys" and name in _STREAMS
            is_definition = issubclass(type(value), type | types.FunctionType)
            is_patch = is_definition or (module == "builtins" and name not in theirs)
            if is_stream or (is_patch and not self._is_gpuds(value, theirs.get(name))):
                yield Change(pair, name, name, value, is_stream)

    def _is_gpuds(self, value: Any, token: Any) -> bool:
        """Whether gpud has patched this entry, on either side. Each worker does that for itself."""
        if type(token) is list:
            (number,) = token
            label = self._fresh[number][0] if number in self._fresh else self._labels[number]
            if "gpud" in str(label).split(".")[0]:
                return True
        if type(value) is types.FunctionType:
            return bool(label_of_function(value) == "gpud")
        return False

    def is_found_by_name(self, definition: Any) -> bool:
        """Whether its name would lead to the same function or class in the next worker."""
        owner = sys.modules.get(getattr(definition, "__module__", None) or "")
        for name in definition.__qualname__.split("."):
            if (id(owner), name) in self._rebound:
                return False
            owner = getattr(owner, "__dict__", {}).get(name)
        return True


def _is_module(cls: type) -> bool:
    return issubclass(cls, types.ModuleType)


def _subject(key: Any) -> int:
    if anatomy.is_address(key):
        return int(key)
    if issubclass(type(key), weakref.ref):
        return id(weakref.ref.__call__(key))
    return id(key)


def target(pair: Pair) -> Any:
    return sys.modules[pair.steps[0]] if type(pair.obj) is Namespace else pair.obj


def apply(owner: Any, name: Any, key: Any, *value: Any) -> None:
    """Makes one change. Without a value it deletes the entry."""
    cls = type(owner)
    if owner is ABSENT:
        return
    if type(name) is str and issubclass(cls, type | types.ModuleType) and value and author(*value):
        patches.keep_original(owner, name)
    if name == WHOLE:
        anatomy.set_members(owner, *value)
    elif name == STATE:
        owner.__setstate__(*value)
    elif issubclass(cls, types.ModuleType):
        _put(object.__getattribute__(owner, "__dict__"), name, name, *value)
    elif issubclass(cls, type):
        type.__setattr__(owner, name, *value) if value else type.__delattr__(owner, name)
    elif not is_attribute(name):
        _put(owner, name, key, *value)
    elif cls is contextvars.ContextVar:
        owner.set(*value)
    elif not value:
        object.__delattr__(owner, name[1])
    elif name[1] == "__dict__":
        anatomy.set_dictionary(owner, *value)
    elif name[1] == "__closure__":
        for cell, other in zip(owner.__closure__, value[0], strict=True):
            cell.cell_contents = other.cell_contents
    elif cls is types.FunctionType or cls is types.CellType or foreign_functions.is_one(owner):
        setattr(owner, name[1], *value)
    else:
        anatomy.set_attribute(owner, name[1], *value)


def _put(container: Any, name: Any, key: Any, *value: Any) -> None:
    base = anatomy.layout(type(container)).base
    if not value:
        for each in [k for k, _ in pairs_in(container) if outline.key_of(k) == name]:
            with contextlib.suppress(KeyError):
                (base.remove if base is set else base.__delitem__)(container, each)
    elif base is set:
        base.add(container, key)
    else:
        base.__setitem__(container, key, *value)
