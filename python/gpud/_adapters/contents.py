"""Defines how the values in an array or a tensor are watched and overwritten in place."""

from __future__ import annotations

import array
import ctypes
import functools
import importlib
import re
from collections.abc import Iterable
from typing import Any, ClassVar

from gpud._system import memory, writes

#: For each top-level package, the module here whose `CONTENTS` knows its arrays.
_MODULES = {"torch": "torch.contents", "numpy": "numpy_contents"}
#: Small arrays are looked at together, since a log may hold many thousands.
SMALL_BYTES = 16 << 10
_NOT_ZERO = re.compile(rb"[^\0]+")
#: How many bytes of a `bytearray` are compared at a time.
_STRETCH = 1 << 16


class Contents:
    """This class itself serves `bytearray` and `array.array`."""

    #: The fields that say where it is, and not what it is.
    places: tuple[str, ...] = ()
    #: The top-level package, if it has plain arrays, and what `fields` gives for one.
    library = ""
    plain_fields: ClassVar[dict[str, Any]] = {}

    def as_plain(self, obj: Any) -> tuple[Any, int, int] | None:
        """Its layout, address and size, if it is nothing but a run of values in private memory."""
        return None

    def fields_of_plain(self, obj: Any) -> dict[str, Any]:
        """What `fields` gives for one that `as_plain` has accepted."""
        return dict(self.plain_fields)

    def blank(self, layout: Any) -> tuple[Any, int]:
        """A new plain array to be filled, and its address."""
        raise NotImplementedError

    def from_bytes(self, layout: Any, data: bytes) -> Any:
        """A new plain array, made by operations that a caller's tracer or mode can follow."""
        raise NotImplementedError

    def form(self, obj: Any) -> tuple[object, bool]:
        """For one that `blank` has made: a stamp that has their address for its bytes.

        And whether it still has `plain_fields`.
        """
        raise NotImplementedError

    def is_followed(self, obj: Any) -> bool:
        """False if the two processes have the same memory anyway."""
        return True

    def is_in_a_file(self, obj: Any) -> bool:
        """Whether its copy maps the same file, so that a write there shows here. It is slow."""
        return False

    def stamp(self, obj: Any) -> object:
        """A value that differs once the values or the shape do. None if only a pickle shows."""
        return writes.stamp(memoryview(obj).cast("B"))

    def are_alike(self, stamp: Any, other: Any) -> bool:
        """Whether two stamps show the same values, even if a neighbour has been written to."""
        return bool(stamp == other)

    def move_between(self, before: Any, now: Any) -> Any:
        """By two stamps: how its elements have been given other places in memory, or None."""
        return None

    def converts(self, how: Any) -> bool:
        """Whether what `move_between` has found gives its elements another type."""
        return False

    def move(self, target: Any, how: Any) -> None:
        """Does the same to a copy, whose values are to be overwritten next."""
        raise NotImplementedError

    def is_small(self, obj: Any) -> bool:
        """Whether `stamp_many` takes it."""
        return False

    def stamp_many(self, small: list[Any], notes: list[Any]) -> object:
        """One value that differs once any of them does. `notes` is kept while none has."""
        raise NotImplementedError

    def members(self, obj: Any) -> Iterable[Any]:
        """The Python objects among its values."""
        return ()

    def outline(self, obj: Any) -> tuple[Any, ...]:
        """What shows most changes without reading its values. It begins with a count of writes."""
        return 0, self.stamp(obj)

    def writes(self, obj: Any) -> int:
        """The count with which its `outline` begins."""
        return 0

    def fields(self, obj: Any) -> dict[str, Any]:
        """Its state other than its values."""
        return {}

    def set_field(self, obj: Any, name: str, value: Any) -> None:
        setattr(obj, name, value)

    def remove_field(self, obj: Any, name: str) -> None:
        getattr(obj, "__dict__", {}).pop(name, None)

    def is_hooks(self, name: str) -> bool:
        """Whether the field is code that the library calls, so that its lack would not show."""
        return False

    def hook_ids(self, obj: Any) -> tuple[object, ...]:
        return ()

    def has_gradient(self, obj: Any) -> bool:
        return False

    def hold_gradient(self, obj: Any) -> Any:
        """In a client: an object whose `clearing()` tells how the gradient has been cleared."""
        raise NotImplementedError

    def set_outdated(self, obj: Any, is_outdated: bool) -> None:
        """In a client: whether a learner has trained its copy of this weight."""

    def clear_gradient(self, obj: Any, how: str) -> None:
        raise NotImplementedError

    def values(self, obj: Any) -> Any:
        """Another object with the same values, to be sent."""
        return obj[:]

    def overwrite(self, target: Any, values: Any) -> None:
        target[:] = values

    def alias(self, obj: Any) -> Any:
        """Another object on the same host memory, if `obj` can be moved away from that."""
        return None

    def have_same_values(self, one: Any, other: Any) -> bool:
        return bool(memoryview(one).cast("B") == memoryview(other).cast("B"))

    def is_conversion(self, old: Any, new: Any) -> bool:
        """Whether `new` looks like `old` on another device or in another type."""
        return False

    def copy(self, obj: Any) -> Any:
        """A copy for `written`, or None if it cannot be written in part."""
        return obj[:]

    def written(self, before: Any, after: Any) -> Any:
        """A mask of the elements whose bytes differ. None if the two cannot be compared so."""
        if len(before) != len(after):
            return None
        size, spans = memoryview(before).itemsize, []
        for first in range(0, len(before), _STRETCH):
            old, new = (bytes(each[first : first + _STRETCH]) for each in (before, after))
            if old != new:
                bits = int.from_bytes(old, "big") ^ int.from_bytes(new, "big")
                runs = (run.span() for run in _NOT_ZERO.finditer(bits.to_bytes(len(new), "big")))
                spans += [slice(first + a // size, first - (-b // size)) for a, b in runs]
        return spans

    def agree_at(self, mask: Any, one: Any, other: Any) -> bool:
        """Whether the two have one shape, and the same bytes in those elements."""
        return len(one) == len(other) and all(bytes(one[e]) == bytes(other[e]) for e in mask)

    def overwrite_at(self, mask: Any, target: Any, values: Any) -> None:
        """Leaves the other elements untouched, since a thread may be writing to them."""
        for each in mask:
            target[each] = values[each]


class _Foreign(Contents):
    """For the numbers, arrays and structures of `ctypes`."""

    def is_followed(self, obj: Any) -> bool:
        try:
            obj.__reduce__()
        except ValueError:  # it has a pointer, which means nothing elsewhere
            return False
        return True

    def stamp(self, obj: Any) -> object:
        return writes.stamp(_bytes_of(obj))

    def values(self, obj: Any) -> Any:
        # An array's class cannot be pickled.
        return _bytes_of(obj).tobytes()

    def overwrite(self, target: Any, values: Any) -> None:
        _bytes_of(target)[:] = values

    def have_same_values(self, one: Any, other: Any) -> bool:
        return False

    def copy(self, obj: Any) -> Any:
        return None

    def written(self, before: Any, after: Any) -> Any:
        return None


def _bytes_of(obj: Any) -> memoryview:
    return memory.view(ctypes.addressof(obj), ctypes.sizeof(obj), obj)


_BYTES, _FOREIGN = Contents(), _Foreign()
_OF_CTYPES = ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union


def for_type(cls: type) -> Contents | None:
    if cls is bytearray or cls is array.array:
        return _BYTES
    if issubclass(cls, _OF_CTYPES):
        return _FOREIGN
    for base in cls.__mro__:
        if base.__name__ in ("ndarray", "Tensor") and base.__module__ in _MODULES:
            return of_library(base.__module__)
    return None


@functools.cache
def of_library(library: str) -> Contents:
    found: Contents = importlib.import_module(f"gpud._adapters.{_MODULES[library]}").CONTENTS
    return found
