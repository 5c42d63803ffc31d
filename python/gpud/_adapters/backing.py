"""Finds what an array's memory belongs to, and counts what else refers to that.

An array leads down to the owner of its memory, perhaps by way of a base, a storage or a memoryview.
Every view leads to the same owner. So the memory is in use for as long as any object on that way
has a reference that the ways down do not account for.
"""

from __future__ import annotations

import array
import ctypes
import functools
import gc
import importlib
import mmap
from typing import Any

from gpud._system import memory

#: What a memoryview holds, which in turn holds the object that it is a view of.
EXPORT: type = type(gc.get_referents(memoryview(b""))[0])
_OWNERS = bytes, bytearray, array.array, mmap.mmap, type(memory.view(0, 0, None).obj)


class Backing:
    """This class itself serves what gpud does not know."""

    def beneath(self, obj: Any) -> tuple[Any, ...]:
        """What it holds in order to keep its memory. The last leads to the owner."""
        return ()

    def native_references(self, obj: Any) -> int:
        """How many references to it `sys.getrefcount` does not show."""
        return 0

    def is_owner(self, obj: Any) -> bool:
        """For one with nothing beneath it: False if something unknown may use the memory too."""
        return isinstance(obj, _OWNERS)

    def is_alone(self, obj: Any) -> bool:
        """Whether it is plain at a glance that its memory is reached only through this object."""
        return False


class _Buffers(Backing):
    def beneath(self, obj: Any) -> tuple[Any, ...]:
        return tuple(gc.get_referents(obj))


class _Arrays(Backing):
    def beneath(self, obj: Any) -> tuple[Any, ...]:
        return () if obj.base is None else (obj.base,)

    def is_owner(self, obj: Any) -> bool:
        return bool(obj.flags.owndata)

    def is_alone(self, obj: Any) -> bool:
        return obj.base is None and obj.flags.owndata


class _Structures(Backing):
    """For the numbers, arrays and structures of `ctypes`."""

    def is_owner(self, obj: Any) -> bool:
        return bool(obj._b_needsfree_) or super().is_owner(obj)


@functools.lru_cache(maxsize=256)
def _of_type(cls: type) -> Backing:
    names = {(each.__module__, each.__name__) for each in cls.__mro__}
    if ("numpy", "ndarray") in names:
        return _Arrays()
    if names & {("torch", "Tensor"), ("torch.storage", "UntypedStorage")}:
        found: Backing = importlib.import_module("gpud._adapters.torch.backing").of_type(cls)
        return found
    if cls is memoryview or cls is EXPORT:
        return _Buffers()
    return _Structures() if issubclass(cls, ctypes.Array.__mro__[1]) else Backing()


def of(obj: object) -> Backing:
    return _of_type(type(obj))  # type: ignore[arg-type]


def owner_of(obj: Any) -> Any:
    while below := of(obj).beneath(obj):
        obj = below[-1]
    return obj
