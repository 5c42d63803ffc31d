"""Reads and writes what a function of the user's modules keeps in its closure and its defaults.

Each part's step in a path is the Python that leads to it from the function.
"""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any

from gpud._system import origins

#: Each with its attribute that has a function.
_WRAPPERS = {
    property: "fget",
    **dict.fromkeys((staticmethod, classmethod, types.MethodType), "__func__"),
    **dict.fromkeys((functools.partial, functools.cached_property), "func"),
}
_DEEPEST = 16


def is_followed(obj: Any) -> bool:
    """Whether a module's file defines it. A notebook's function travels with its state."""
    if type(obj) is not types.FunctionType or obj.__globals__.get("__name__") == "__main__":
        return False
    if type(file := obj.__globals__.get("__file__")) is not str or not _is_users(file):
        return False
    # `%autoreload` gives code of another file name. So does a dataclass, to its special methods.
    return obj.__code__.co_filename == file or not obj.__name__.startswith("__")


@functools.cache
def _is_users(file: str) -> bool:
    return origins.is_users({"__file__": file})


def _way_in(obj: Any) -> str | None:
    is_decorated = type(obj) is types.FunctionType and hasattr(obj, "__wrapped__")
    return "__wrapped__" if is_decorated else _WRAPPERS.get(type(obj))


def leads_to_one(obj: Any) -> bool:
    """Whether it is such a function, or wraps one as a property or a library's decorator does."""
    for _ in range(_DEEPEST):
        if is_followed(obj) or (way := _way_in(obj)) is None:
            break
        obj = getattr(obj, way)
    return is_followed(obj)


def is_wrapper(obj: Any) -> bool:
    """Nothing but a reload replaces the parts of one, and a worker repeats that for itself."""
    return _way_in(obj) is not None and not is_followed(obj)


def cells(obj: Any) -> dict[str, tuple[str, types.CellType]]:
    """By step, the name and the cell of each variable of the closure."""
    pairs = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
    return {f"__closure__[{at}].cell_contents": pair for at, pair in enumerate(pairs)}


def parts(obj: Any) -> dict[str, Any]:
    """By step. A function's attributes are not among them."""
    if not leads_to_one(obj):
        return {}
    if not is_followed(obj):
        bound = {functools.partial: ("args", "keywords"), types.MethodType: ("__self__",)}
        ways: Any = _way_in(obj), *bound.get(type(obj), ())
        return {way: getattr(obj, way) for way in ways}
    found = {f"__defaults__[{at}]": each for at, each in enumerate(obj.__defaults__ or ())}
    found |= {f"__kwdefaults__[{k!r}]": each for k, each in (obj.__kwdefaults__ or {}).items()}
    for step, (name, cell) in cells(obj).items():
        with contextlib.suppress(ValueError):  # it is empty
            found |= {step: cell.cell_contents} if name != "__class__" else {}
    return found


def is_step(step: object) -> bool:
    return type(step) is str and step.startswith(("__closure__[", "__defaults__[", "__kwdefaults"))


def put(function: Any, step: str, value: object) -> None:
    if not is_followed(function):
        return
    if (found := cells(function).get(step)) is not None:
        found[1].cell_contents = value
    elif step.startswith("__defaults__"):
        given = enumerate(function.__defaults__ or ())
        function.__defaults__ = tuple(value if step.endswith(f"[{n}]") else e for n, e in given)
    else:
        named = function.__kwdefaults__ or {}
        named.update({name: value for name in named if step.endswith(f"[{name!r}]")})


def remove(function: Any, step: str) -> None:
    """As `del` does to a variable of the closure."""
    if is_followed(function) and (found := cells(function).get(step)) is not None:
        del found[1].cell_contents
