"""Reads objects without running their code.

`isinstance`, `getattr`, `repr`, `len` and even hashing a class can all call the user's methods, so
everything here goes through the descriptors of built-in types.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

_TYPE = vars(type)
_NATIVE = (types.GetSetDescriptorType, types.MemberDescriptorType)
#: Computed attributes of built-in types that only return a field.
_FIELDS = {
    *("__traceback__", "__context__", "__cause__", "args", "tb_next", "f_back"),
    *("__self__", "__defaults__", "__kwdefaults__"),
}
#: IPython's history of results, and what Python keeps in a module.
_HIDDEN = re.compile(r"_+|_\d+|Out|_oh|_exit_code|__\w+__")


def bases(cls: type) -> tuple[type, ...]:
    return _TYPE["__mro__"].__get__(cls) or ()


def members(cls: type) -> Mapping[str, Any]:
    found: Mapping[str, Any] = _TYPE["__dict__"].__get__(cls)
    return found


def name_of(cls: type) -> str:
    return str(_TYPE["__name__"].__get__(cls))


def module_of(cls: type) -> str:
    try:
        module = _TYPE["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def full_name_of(cls: type) -> str:
    return f"{module_of(cls)}.{_TYPE['__qualname__'].__get__(cls)}"


def native(value: object, name: str) -> Any:
    """An attribute as C code defines it, whatever a subclass has put in its place; else None."""
    for base in bases(type(value)):
        if type(descriptor := members(base).get(name)) in _NATIVE:
            with contextlib.suppress(Exception):
                return descriptor.__get__(value)  # type: ignore[union-attr]
    return None


def attributes(value: object) -> dict[Any, Any]:
    if type(value) is types.ModuleType:
        return value.__dict__
    found = native(value, "__dict__")
    return found if issubclass(type(found), dict) else {}


def fields(value: object) -> Iterator[tuple[str, object]]:
    """The value's slots, and its fields if it is of a built-in type."""
    for base in bases(type(value))[:-1]:
        for name, descriptor in list(members(base).items()):
            kind = type(descriptor)
            if kind is types.MemberDescriptorType or (
                kind is types.GetSetDescriptorType
                and name in _FIELDS
                and module_of(base) == "builtins"
            ):
                with contextlib.suppress(Exception):
                    yield name, descriptor.__get__(value)


def closure(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=False):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue


def variables(frame: types.FrameType) -> dict[str, Any]:
    """The local variables of a function's frame."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps the snapshot, which would keep these values alive. A
    # fourth reference to it is the result of the user's own `locals()`.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def visible(namespace: dict[str, Any]) -> dict[str, Any]:
    """The variables that the user has named."""
    return {k: v for k, v in list(namespace.items()) if not _HIDDEN.fullmatch(str(k))}


def literal(value: Any) -> str | None:
    """A dictionary's key as it would be written, if it is plain."""
    cls = type(value)
    if cls is tuple and len(value) <= 8 and all(type(each) is not tuple for each in value):
        parts = [literal(each) or f"<{name_of(type(each))}>" for each in value]
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    if cls is str or cls is bytes:
        return repr(value) if len(value) <= 80 else f"{value[:77]!r}..."
    if cls is bool or cls is float or value is None or (cls is int and value.bit_length() < 256):
        return repr(value)
    return None
