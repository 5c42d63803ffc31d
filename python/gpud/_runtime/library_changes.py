"""Finds a call's changes to those variables of libraries that the caller's code sets."""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import Iterator
from typing import Any

from gpud._mirror import variables
from gpud._mirror.variables import Edit, Path
from gpud._mirror.watch import Watch
from gpud._pickling import classes

_TABLES = dict, list, set
#: By module and path, the value that the caller has.
followed: dict[tuple[str, Path], Any] = {}
watch = Watch()


def follow(module: str, path: Path) -> None:
    followed[module, path] = _read(module, path)
    _watch_all()


def take() -> list[tuple[str, Edit]]:
    """The changes since last time."""
    found = []
    for (module, path), before in list(followed.items()) if watch.has_changed() else ():
        now = followed[module, path] = _read(module, path)
        if now is not variables.ABSENT and not variables.is_same(now, before):
            found.append((module, _edit(path, now, type(now) is type(before))))
    if watch.has_changed():
        _watch_all()
    return found


def to_restore() -> Iterator[tuple[str, Edit]]:
    """For a snapshot, which leaves out the standard library's variables."""
    for module, path in followed:
        value = variables.look_up(sys.modules.get(module), path)
        is_named = type(value) is types.FunctionType and classes.is_importable(value)
        if variables.is_plain(value) or (
            is_named and module.split(".")[0] in sys.stdlib_module_names
        ):
            yield module, _edit(path, value, has_its_type=True)
        yield module, Edit(path, "follow")


def _edit(path: Path, value: object, has_its_type: bool) -> Edit:
    return Edit(path, "fill" if has_its_type and type(value) in _TABLES else "set", value)


def _read(module: str, path: Path) -> Any:
    value = variables.look_up(sys.modules.get(module), path)
    return copy.deepcopy(value) if variables.is_plain(value) else variables.ABSENT


def _watch_all() -> None:
    global watch
    watch = Watch()
    for module, path in followed:
        owner, step = variables.look_up(sys.modules.get(module), path[:-1]), path[-1]
        table, key = (
            (owner, step[0]) if type(step) is tuple else (variables.attributes(owner), step)
        )
        if issubclass(type(table), dict):
            watch.add_entries(table, [key])
            if type(value := dict.get(table, key)) in _TABLES:
                watch.add(value)
