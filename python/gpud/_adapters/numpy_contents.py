"""Watches and overwrites the values of numpy's arrays."""

from __future__ import annotations

import contextlib
import mmap
import operator
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpud._adapters import mapped_files, numpy_arrays
from gpud._adapters.contents import SMALL_BYTES, Contents
from gpud._system import memory, writes

_layout = operator.attrgetter("shape", "dtype", "strides")
_outline = operator.attrgetter("shape", "dtype", "strides", "flags.num")
#: These fields are no valid attributes, so they hide none.
_CLASS, _NAMES = "its class", "its dtype's names"
#: For each flag that is set on a new array, the field that shows that it is not.
_FLAGS = {"is read-only": "writeable", "is unaligned": "aligned"}
#: `NPY_ARRAY_WRITEABLE`.
_WRITEABLE = 0x400


def _bits(array: Any) -> Any:
    """The same memory, with elements that are equal only if their bytes are, as NaN then is."""
    return array.view(f"{'u' if array.itemsize in (1, 2, 4, 8) else 'V'}{array.itemsize}")


def _are_comparable(*some: Any) -> bool:
    are_plain = all(type(each) is np.ndarray for each in some) and not some[0].dtype.hasobject
    return are_plain and some[0].nbytes > 0 and len({(e.shape, e.dtype) for e in some}) == 1


@contextlib.contextmanager
def _unlocked(array: Any) -> Iterator[None]:
    """The other side may have unlocked its copy for a while, or have written to its base."""
    was_locked = not array.flags.writeable
    if was_locked:
        array.flags.writeable = True
    try:
        yield
    finally:
        if was_locked:
            array.flags.writeable = False


class Arrays(Contents):
    library = "numpy"

    def as_plain(self, obj: Any) -> tuple[Any, int, int] | None:
        if type(obj) is not np.ndarray or obj.dtype.isbuiltin != 1 or obj.dtype.kind not in "biufc":
            return None
        flags, base = obj.flags, obj.base
        is_private = base is None or (type(base) is np.ndarray and base.flags.owndata)
        if not (is_private and flags.c_contiguous and flags.behaved and obj.size):
            return None
        return (obj.dtype.char, obj.shape), obj.ctypes.data, obj.nbytes

    def blank(self, layout: Any) -> tuple[Any, int]:
        made = np.empty(layout[1], layout[0])
        return made, made.ctypes.data

    def from_bytes(self, layout: Any, data: bytes) -> Any:
        return np.frombuffer(data, layout[0]).reshape(layout[1]).copy()

    def form(self, obj: Any) -> tuple[object, bool]:
        return (_layout(obj), [obj.ctypes.data]), obj.flags.behaved

    def is_followed(self, obj: Any) -> bool:
        while isinstance(obj, np.ndarray):
            if isinstance(obj, np.memmap) and obj.filename is not None and obj.mode != "c":
                return False
            obj = obj.base
        return True

    def is_in_a_file(self, obj: Any) -> bool:
        is_mapped = obj.size and isinstance(numpy_arrays.owner_of(obj), mmap.mmap)
        return bool(is_mapped and mapped_files.has(obj.ctypes.data))

    def stamp(self, obj: Any) -> object:
        # A subclass may hold more, as a masked array does.
        if obj.dtype.hasobject or getattr(obj, "__dict__", None):
            return None
        reaches = [(size - 1) * step for size, step in zip(obj.shape, obj.strides, strict=True)]
        span = sum(map(abs, reaches)) + obj.itemsize if obj.size else 0
        if span > obj.nbytes:
            return _layout(obj), writes.stamp(memoryview(obj.tobytes()), False)
        start = obj.ctypes.data + sum(each for each in reaches if each < 0)
        return _layout(obj), writes.stamp(memory.view(start, span, obj))

    def move_between(self, before: Any, now: Any) -> Any:
        """Another shape or dtype shows in the values that come with it. Other strides do not."""
        if type(before) is not tuple or type(now) is not tuple:
            return None
        (*old, old_strides), (*new, strides) = before[0], now[0]
        steps = zip(old[0], old_strides, strides, strict=False)
        return (old == new and any(a != b for size, a, b in steps if size > 1)) or None

    def move(self, target: Any, how: Any) -> None:
        raise ValueError("its strides were set; use np.lib.stride_tricks.as_strided for a view")

    def is_small(self, obj: Any) -> bool:
        is_plain = type(obj) is np.ndarray and not obj.dtype.hasobject and obj.dtype.names is None
        return is_plain and obj.nbytes <= SMALL_BYTES

    def stamp_many(self, small: list[Any], notes: list[Any]) -> object:
        values = zlib.crc32(b"".join(map(np.ndarray.tobytes, small)))
        return values, list(map(_outline, small))

    def members(self, obj: Any) -> Iterable[Any]:
        return np.asarray(obj).flat if obj.dtype == object else ()

    def fields(self, obj: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if not obj.flags.behaved:
            # Reading `writeable` itself warns, for a result of `np.broadcast_arrays`.
            states = obj.flags.num & _WRITEABLE, obj.flags.aligned
            found = {name: True for name, is_set in zip(_FLAGS, states, strict=True) if not is_set}
        if obj.dtype.names is not None:
            found[_NAMES] = obj.dtype.names
        # A masked array's attributes are part of its values, and a memmap's describe its file.
        if type(obj) not in (np.ndarray, np.memmap) and not numpy_arrays.is_masked(obj):
            found |= {_CLASS: type(obj)} | getattr(obj, "__dict__", {})
        return found

    def set_field(self, obj: Any, name: str, value: Any) -> None:
        if name in _FLAGS:
            setattr(obj.flags, _FLAGS[name], False)
        elif name == _NAMES:
            obj.dtype.names = value
        elif name != _CLASS:
            vars(obj)[name] = value
        elif value is not type(obj):
            obj.__class__ = value

    def remove_field(self, obj: Any, name: str) -> None:
        if name in _FLAGS:
            setattr(obj.flags, _FLAGS[name], True)
        else:
            super().remove_field(obj, name)

    def values(self, obj: Any) -> Any:
        return obj.view()

    def overwrite(self, target: Any, values: Any) -> None:
        with _unlocked(target):
            self._overwrite(target, values)

    def _overwrite(self, target: Any, values: Any) -> None:
        if target.dtype.names and len(target.dtype.names) == len(values.dtype.names or ()):
            target.dtype.names = values.dtype.names
        if target.dtype != values.dtype:
            raise ValueError("its dtype has changed")
        if target.shape != values.shape:
            target.resize(values.shape, refcheck=target.size != values.size)
        if not numpy_arrays.is_masked(target):
            target[...] = values
            return
        # Assigning it whole would skip the masked values, and obey a hard mask.
        np.asarray(target)[...] = np.asarray(values)
        target.soften_mask().mask = np.ma.getmask(values)
        target._hardmask = values._hardmask
        if values._fill_value is not None:
            target.fill_value = values.fill_value

    def copy(self, obj: Any) -> Any:
        return obj.copy() if type(obj) is np.ndarray and not obj.dtype.hasobject else None

    def have_same_values(self, one: Any, other: Any) -> bool:
        return (mask := self.written(one, other)) is not None and not mask.any()

    def written(self, before: Any, after: Any) -> Any:
        return np.asarray(_bits(before) != _bits(after)) if _are_comparable(before, after) else None

    def agree_at(self, mask: Any, one: Any, other: Any) -> bool:
        return (own := self.written(one, other)) is not None and not (own & mask).any()

    def overwrite_at(self, mask: Any, target: Any, values: Any) -> None:
        with _unlocked(target):
            np.copyto(_bits(target), _bits(values), where=mask)


CONTENTS = Arrays()
