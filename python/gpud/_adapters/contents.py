"""Defines how the values in an array or a tensor are watched and overwritten in place."""

from __future__ import annotations

import array
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from gpud._system import memory, writes

#: For each top-level package, the module here whose `CONTENTS` knows its arrays.
_MODULES = {"torch": "torch.contents", "numpy": "numpy_contents"}
#: Small arrays are looked at together, since a log may hold many thousands.
SMALL_BYTES = 16 << 10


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

    def blank(self, layout: Any) -> tuple[Any, int]:
        """A new plain array to be filled, and its address."""
        raise NotImplementedError

    def from_bytes(self, layout: Any, data: bytes) -> Any:
        """A new plain array, made by operations that a caller's tracer or mode can follow."""
        raise NotImplementedError

    def form(self, obj: Any) -> tuple[object, bool]:
        """For one that `blank` has made: all that `stamp` shows but its bytes, with their address.

        And whether it still has `plain_fields`.
        """
        raise NotImplementedError

    def is_followed(self, obj: Any) -> bool:
        """False if the two processes have the same memory anyway."""
        return True

    def stamp(self, obj: Any) -> object:
        """A value that differs once the values or the shape do. None if only a pickle shows."""
        return writes.stamp(memoryview(obj).cast("B"))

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

    def fields(self, obj: Any) -> dict[str, Any]:
        """Its state other than its values."""
        return {}

    def set_field(self, obj: Any, name: str, value: Any) -> None:
        setattr(obj, name, value)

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
        return False

    def is_conversion(self, old: Any, new: Any) -> bool:
        """Whether `new` looks like `old` on another device or in another type."""
        return False

    def copy(self, obj: Any) -> Any:
        """A copy for `merge`, or None if it cannot be merged."""
        return None

    def merge(self, target: Any, original: Any, values: Any) -> bool:
        """Writes the elements of `values` that differ from `original`, if `target` has not."""
        return False


def merge_elements(
    target: Any, original: Any, values: Any, differs: Callable[[Any, Any], Any]
) -> bool:
    """`Contents.merge` for arrays of one shape and type. `differs` gives a mask of elements."""
    written = differs(original, values)
    if (written & differs(original, target)).any():
        return False
    target[written] = values[written]
    return True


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
