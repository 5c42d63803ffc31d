"""Defines what both sides of a proxy agree on: the root key, special methods and factories."""

from __future__ import annotations

import enum
import functools
import inspect

from gpud._system.errors import InvalidRequest

#: The key of the learner's own object.
ROOT = 0
#: The operations that are taken to change nothing, and to draw no random numbers.
READS = ("root", "attribute", "fetch", "share", "ask")

_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")

#: A proxy has only those of these that its object has, so `callable` and `iter` are right.
SPECIAL_METHODS = tuple(
    f"__{name}__"
    for name in (
        *("call", "len", "iter", "next", "reversed", "contains", "getitem", "setitem", "delitem"),
        *("bool", "int", "float", "complex", "index", "round", "str", "format", "fspath", "array"),
        *("enter", "exit", "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"),
        *(side + name for name in (*_ARITHMETIC, *_BITWISE) for side in ("", "r", "i")),
    )
)


class Marker(enum.Enum):
    #: The attribute is a method. Calling it by name then takes one round trip, not two.
    METHOD = enum.auto()


def is_factory(model: object) -> bool:
    """Whether `gpud.learner` calls this to make the learner. Anything else is the learner."""
    is_method = inspect.ismethod(model) or inspect.isbuiltin(model)
    return is_method or inspect.isfunction(model) or isinstance(model, type | functools.partial)


def not_a_factory(model: object) -> InvalidRequest:
    return InvalidRequest(
        f"a {type(model).__name__} is copied to the worker as it is, so it takes no arguments",
        "to have it called there, pass a function: gpud.learner(lambda *args: model(*args), ...)",
    )
