"""Pickles exceptions without calling their constructors, which often want other arguments."""

from __future__ import annotations

import copyreg
from typing import Any


def builtin_base(cls: type[BaseException]) -> type[BaseException]:
    return next(
        base
        for base in cls.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def reduce(error: BaseException) -> Any:
    cls = type(error)
    base = builtin_base(cls)
    has_own_way = (
        cls.__reduce__ is not base.__reduce__ or cls.__reduce_ex__ is not base.__reduce_ex__
    )
    if has_own_way or cls in copyreg.dispatch_table:
        return NotImplemented
    arguments, state = take_apart(error)
    return rebuild, (cls, arguments), state, None, None, fill


def take_apart(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of its built-in base, and its attributes."""
    reduced: Any = builtin_base(type(error)).__reduce__(error)
    state = {**(reduced[2] if len(reduced) > 2 and reduced[2] else {}), **vars(error)}
    for name in copyreg._slotnames(type(error)):  # type: ignore[attr-defined]
        if hasattr(error, name):
            state[name] = getattr(error, name)
    return reduced[1], state


def rebuild(cls: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    # Of several bases, only the one that lays out the object may make it.
    maker: Any = cls
    while maker.__module__ != "builtins":
        maker = maker.__base__
    error: BaseException = maker.__new__(cls, *arguments)
    builtin_base(cls).__init__(error, *arguments)
    return error


def fill(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        # Frozen dataclasses forbid plain assignment.
        BaseException.__setattr__(error, name, value)
