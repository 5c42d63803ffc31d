"""Gives a module's new code to what its old code has made, as IPython's `%autoreload` does."""

from __future__ import annotations

import ast
import contextlib
import enum
import gc
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpud._mirror import variables
from gpud._mirror.variables import ABSENT, Edit, Path
from gpud._system import sources

_OF_FUNCTIONS = ("__code__", "__defaults__", "__kwdefaults__", "__doc__", "__annotations__")
_OF_LAYOUT = (types.GetSetDescriptorType, types.MemberDescriptorType)
#: By module and name: the functions and classes that have had that name, and are still in use.
_earlier: dict[tuple[str, str], weakref.WeakSet[Any]] = {}


def reload(module: types.ModuleType, run: Callable[[], None], kept: list[Path]) -> None:
    """`run` runs the new code in the module. Variables at the `kept` paths keep their values."""
    values = [Edit(path, "set", variables.look_up(module, path)) for path in kept]
    for name, value in _definitions(module):
        with contextlib.suppress(TypeError):
            _earlier.setdefault((module.__name__, name), weakref.WeakSet()).add(value)
    run()
    for edit in values:
        if edit.value is not ABSENT:
            variables.apply(module, edit)
    classes: dict[int, type] = {}
    for name, new in _definitions(module):
        for old in list(_earlier.get((module.__name__, name), ())):
            _update(old, new, classes)
    for each in gc.get_objects() if classes else ():
        if (cls := classes.get(id(type(each)))) is not None:
            # If the slots differ it keeps its class, which has the new methods too.
            with contextlib.suppress(TypeError):
                object.__setattr__(each, "__class__", cls)


def _definitions(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(module).items()):
        is_code = issubclass(type(value), type | types.FunctionType) or sources.wrapped_by(value)
        if is_code and getattr(value, "__module__", None) == module.__name__:
            yield name, value


def _update(old: Any, new: Any, classes: dict[int, type]) -> bool:
    """Makes the old definition act as the new one. False if it cannot."""
    if old is new or (type(old) is not type(new) and not isinstance(old, type)):
        return old is new
    if isinstance(old, type):
        is_own = isinstance(new, type) and old.__qualname__ == new.__qualname__
        if is_own and id(old) not in classes:
            classes[id(old)] = new
            _update_class(old, new, classes)
        return False
    inner = list(zip(sources.wrapped_by(old), sources.wrapped_by(new), strict=False))
    is_updated = bool(inner) and all([_update(*pair, classes) for pair in inner])
    if type(old) is not types.FunctionType:
        getattr(old, "cache_clear", bool)()
        return is_updated
    if old.__code__.co_freevars != new.__code__.co_freevars:
        return False
    for name in _OF_FUNCTIONS:
        setattr(old, name, getattr(new, name))
    cells = zip(old.__code__.co_freevars, old.__closure__ or (), new.__closure__ or (), strict=True)
    for name, cell, other in cells:
        # `super()` must go on finding the old class, for the subclasses that other modules have.
        if name != "__class__":
            with contextlib.suppress(ValueError):
                cell.cell_contents = other.cell_contents
    return True


def _update_class(old: type, new: type, classes: dict[int, type]) -> None:
    is_enum = issubclass(old, enum.Enum)
    for name in vars(old).keys() | vars(new).keys():
        was, now = vars(old).get(name, ABSENT), vars(new).get(name, ABSENT)
        is_fixed = name == "_abc_impl" or type(was) in _OF_LAYOUT or type(now) in _OF_LAYOUT
        if is_fixed or _update(was, now, classes) or is_enum:
            continue
        with contextlib.suppress(AttributeError, TypeError):
            if now is ABSENT:
                type.__delattr__(old, name)
            else:
                type.__setattr__(old, name, _for_class(now, old))
    if is_enum:
        del classes[id(old)]


def _for_class(value: Any, cls: type) -> Any:
    """A copy of a method whose `super()` starts from this class."""
    if type(value) is not types.FunctionType or "__class__" not in value.__code__.co_freevars:
        return value
    pairs = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    cells = tuple(types.CellType(cls) if name == "__class__" else cell for name, cell in pairs)
    made = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
    made.__kwdefaults__ = value.__kwdefaults__
    return made


def untouched(old: bytes | None, new: bytes | None) -> list[Path]:
    """The variables and class attributes that an edit of a module's text has left alone."""
    if old is None or new is None:
        return []
    return list(_untouched(ast.parse(old).body, ast.parse(new).body, set()))


def _untouched(old: list[ast.stmt], new: list[ast.stmt], touched: set[str]) -> Iterator[Path]:
    before, assigned = set(map(ast.dump, old)), set()
    classes = {each.name: each.body for each in old if isinstance(each, ast.ClassDef)}
    for statement in new:
        if isinstance(statement, ast.ClassDef):
            inner = _untouched(classes.get(statement.name, []), statement.body, set(touched))
            yield from ((statement.name, *path) for path in inner)
        elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            names = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
            stored = {each.id for each in names if isinstance(each.ctx, ast.Store)}
            assigned |= stored
            if ast.dump(statement) not in before or any(each.id in touched for each in names):
                touched |= stored
    yield from ((name,) for name in assigned - touched)
