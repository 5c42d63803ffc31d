"""Sorts classes by how a change to one of their instances is noticed."""

from __future__ import annotations

import collections
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import re
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._adapters import contents
from gpud._adapters.backing import EXPORT
from gpud._adapters.contents import Contents
from gpud._pickling import anatomy, caches
from gpud._system import origins


class Way(enum.Enum):
    #: It cannot change.
    CONSTANT = enum.auto()
    #: It cannot change, but what it holds can: a tuple, a method or a memoryview.
    FRAME = enum.auto()
    #: Its attributes and items are compared one by one.
    OPEN = enum.auto()
    #: An array or a tensor.
    ARRAY = enum.auto()
    #: A function, whose closure and attributes are compared.
    FUNCTION = enum.auto()
    #: Only its pickle shows its state.
    CLOSED = enum.auto()
    #: It stands for another value, as a proxy or a handle does.
    STAND_IN = enum.auto()


class Kind(NamedTuple):
    way: Way
    #: The built-in container that it is based on, if any.
    base: Any = None
    array: Contents | None = None
    adapter: _adapters.Adapter | None = None
    #: Whether it is a table or an image, whose parts are its own business.
    is_sealed: bool = False
    #: Whether a library defines it, and not the user or Python.
    is_librarys: bool = False


_CONSTANTS = (
    *(type, types.ModuleType, types.CodeType, types.GenericAlias, types.UnionType, property),
    *(enum.Enum, pathlib.PurePath, uuid.UUID, decimal.Decimal, fractions.Fraction, re.Pattern),
    *(
        datetime.date,
        datetime.time,
        datetime.timedelta,
        datetime.tzinfo,
        weakref.ref,
        *weakref.ProxyTypes,
    ),
    # Each thread has its own.
    threading.local,
    # What it has cached changes no result.
    caches.CachedFunction,
    *(str, bytes, int, float, complex, range, slice, type(None), types.EllipsisType),
)
_FRAMES = (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, memoryview, EXPORT)
_PYTHONS_OWN = ("builtins", "collections", "types", "argparse", "array")

#: By id, since a metaclass can make classes unhashable. An entry goes with its class.
_known: dict[int, tuple[Kind, object]] = {}


def of(cls: type) -> Kind:
    if (known := _known.get(id(cls))) is None:
        watch = weakref.ref(cls, functools.partial(_known.pop, id(cls)))
        known = _known[id(cls)] = _sort(cls), watch
    return known[0]


def _sort(cls: Any) -> Kind:
    if hasattr(cls, "_gpud_reduce_"):
        return Kind(Way.STAND_IN)
    package = str(cls.__module__).partition(".")[0]
    if issubclass(cls, _CONSTANTS) or cls is object or package in ("typing", "gpud"):
        return Kind(Way.CONSTANT)
    if cls is types.FunctionType:
        return Kind(Way.FUNCTION)
    if (array := contents.for_type(cls)) is not None:
        return Kind(Way.ARRAY, array=array)
    home = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    is_librarys = cls.__module__ not in _PYTHONS_OWN and origins.is_library(home)
    base = _native_base(cls)
    if cls in _FRAMES or (base in (tuple, frozenset) and not cls.__dictoffset__):
        return Kind(Way.FRAME)
    adapter = _adapters.for_type(cls)
    if adapter is not None and adapter.has_twins(cls):
        return Kind(Way.CONSTANT)
    is_data = adapter is not None and adapter.is_data(cls)
    if base in anatomy.OPEN_BASES + anatomy.FIXED_BASES and not is_data:
        container = base if issubclass(base, Iterable) else None
        return Kind(Way.OPEN, container, adapter=adapter, is_librarys=is_librarys)
    # What hashes by its value cannot change, and neither can JAX's arrays.
    # torch's dtypes and layouts are constants too.
    if (
        anatomy.hashes_by_value(cls)
        or (is_data and package == "torch")
        or package in ("jax", "jaxlib")
    ):
        return Kind(Way.CONSTANT)
    return Kind(Way.CLOSED, is_sealed=is_data, is_librarys=is_librarys)


def _native_base(cls: Any) -> Any:
    while anatomy.is_written_in_python(cls):
        cls = cls.__base__
    # A structure such as `torch.Size` is as good as a tuple.
    return tuple if issubclass(cls, tuple) else cls


def is_model(obj: object) -> bool:
    """Whether it is a module, an optimiser or a weight."""
    adapter = _adapters.for_type(type(obj))
    return adapter is not None and adapter.is_model(obj)


#: These have nothing but their items, and reading those runs none of the user's code.
CONTAINERS = frozenset({list, dict, set, collections.deque})
