"""Finds the part of a value that cannot be pickled, or that makes its pickle very large."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from gpud._pickling.pickling import Parts, Pickler
from gpud._pickling.tied import LOCKS
from gpud._system.errors import Error, TransferError, warn
from gpud._system.units import format_bytes

_LARGE_CAPTURE_BYTES = 64 << 20
_DEEPEST = 64
_warned: set[tuple[str, str]] = set()

Named = Iterable[tuple[str, object]]


def pickle_or_explain(
    value: object, make_pickler: Callable[[], Pickler], parts: Callable[[], Named], hint: str
) -> Pickler:
    """Pickles `value`. If that fails, the error gives the path from one of its named `parts`."""
    pickler = make_pickler()
    try:
        pickler.pickle(value)
    except (Error, MemoryError):
        raise
    except Exception as error:

        def fails(part: object) -> bool:
            try:
                make_pickler().pickle(part)
            except Exception:
                return True
            return False

        path = culprit(parts(), fails) or "the value"
        raise TransferError(f"cannot send {path}: {error}", hint) from None
    return pickler


def culprit(parts: Named, fails: Callable[[object], bool]) -> str | None:
    """The path to the innermost part that fails."""
    return _culprit(parts, fails, set(), 0)


def _culprit(
    parts: Named, fails: Callable[[object], bool], seen: set[int], depth: int
) -> str | None:
    """None if nothing fails, and "" if what fails only leads back to something already seen."""
    found = None
    for path, part in parts:
        # A lock fails alone, but can be sent as an attribute.
        is_attribute = path.rpartition(".")[2].isidentifier() and depth > 0
        if (is_attribute and type(part) in LOCKS) or not fails(part):
            continue
        found = ""
        if id(part) not in seen:
            seen.add(id(part))
            # The insides of a thread or a condition would tell the user nothing.
            is_last = depth >= _DEEPEST or type(part).__module__ == "threading"
            inner = () if is_last else members(path, part)
            deeper = _culprit(inner, fails, seen, depth + 1)
            if deeper != "":
                return deeper or path
    return found


def members(path: str, value: Any) -> Iterator[tuple[str, object]]:
    """What a value holds, each with its path."""
    if isinstance(value, types.FunctionType):
        yield from ((f"{path} -> {name}", each) for name, each in _captured(value))
    elif isinstance(value, types.MethodType):
        yield f"{path}.__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{n}", getattr(value, n)) for n in ("func", "args", "keywords"))
    elif isinstance(value, Mapping):
        yield from ((f"{path}[{key!r}]", each) for key, each in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"{path}[{index}]", each) for index, each in enumerate(value))
    elif isinstance(value, BaseException):
        yield from ((f"{path}.{n}", getattr(value, n)) for n in ("__cause__", "__context__"))
    if hasattr(type(value), "_gpud_reduce_"):
        return
    attributes = dict(getattr(value, "__dict__", {}))
    for name in getattr(type(value), "__slots__", ()):
        attributes[name] = getattr(value, name, None)
    skipped = ("__dict__", "__weakref__", "_abc_impl")
    yield from (
        (f"{path}.{name}", each) for name, each in attributes.items() if name not in skipped
    )
    if not isinstance(value, type):
        yield f"type({path})", type(value)


def _captured(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The globals, closure variables and defaults that travel with a function."""
    names: dict[str, None] = {}
    codes = [function.__code__]
    for code in codes:
        codes.extend(each for each in code.co_consts if isinstance(each, types.CodeType))
        names.update(
            {op.argval: None for op in dis.get_instructions(code) if "GLOBAL" in op.opname}
        )
    yield from (
        (name, function.__globals__[name]) for name in names if name in function.__globals__
    )
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def warn_of_large_captures(pickler: Pickler, measure: Callable[[object], Parts]) -> None:
    """Warns once of each large variable that a function takes along every time it is sent."""
    if not pickler.functions or pickler.parts.nbytes < _LARGE_CAPTURE_BYTES:
        return
    for function in pickler.functions:
        for name, value in _captured(function):
            key = (function.__qualname__, name)
            if key in _warned or isinstance(value, types.FunctionType | types.ModuleType | type):
                continue
            if (nbytes := measure(value).nbytes) >= _LARGE_CAPTURE_BYTES:
                _warned.add(key)
                warn(
                    f"{function.__qualname__} captures `{name}` ({format_bytes(nbytes)}), which is "
                    f"copied each time the function is sent; `gpud.share({name})` copies it once"
                )
