"""Watches and overwrites the values of numpy's arrays."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpud._adapters import numpy_arrays
from gpud._adapters.contents import SMALL_BYTES, Contents, merge_elements
from gpud._system import memory, writes

_layout = operator.attrgetter("shape", "dtype")


def _bytes_of_elements(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(array.size, -1)


def _differs(one: Any, other: Any) -> Any:
    """By their bytes, so that NaN equals itself."""
    return (_bytes_of_elements(one) != _bytes_of_elements(other)).any(axis=1).reshape(one.shape)


class Arrays(Contents):
    library = "numpy"

    def as_plain(self, obj: Any) -> tuple[Any, int, int] | None:
        if type(obj) is not np.ndarray or obj.dtype.isbuiltin != 1 or obj.dtype.kind not in "biufc":
            return None
        flags, base = obj.flags, obj.base
        is_private = base is None or (type(base) is np.ndarray and base.flags.owndata)
        if not (is_private and flags.c_contiguous and flags.writeable and obj.size):
            return None
        return (obj.dtype.char, obj.shape), obj.ctypes.data, obj.nbytes

    def blank(self, layout: Any) -> tuple[Any, int]:
        made = np.empty(layout[1], layout[0])
        return made, made.ctypes.data

    def from_bytes(self, layout: Any, data: bytes) -> Any:
        return np.frombuffer(data, layout[0]).reshape(layout[1]).copy()

    def form(self, obj: Any) -> tuple[object, bool]:
        return (obj.ctypes.data, obj.shape, obj.strides, obj.dtype), True

    def is_followed(self, obj: Any) -> bool:
        while isinstance(obj, np.ndarray):
            if isinstance(obj, np.memmap) and obj.filename is not None and obj.mode != "c":
                return False
            obj = obj.base
        return True

    def stamp(self, obj: Any) -> object:
        # A subclass may hold more, as a masked array does.
        if obj.dtype.hasobject or getattr(obj, "__dict__", None):
            return None
        reaches = [(size - 1) * step for size, step in zip(obj.shape, obj.strides, strict=True)]
        span = sum(map(abs, reaches)) + obj.itemsize if obj.size else 0
        if span > obj.nbytes:
            return obj.shape, obj.dtype, writes.stamp(memoryview(obj.tobytes()), False)
        start = obj.ctypes.data + sum(each for each in reaches if each < 0)
        return obj.shape, obj.dtype, writes.stamp(memory.view(start, span, obj))

    def is_small(self, obj: Any) -> bool:
        return type(obj) is np.ndarray and obj.nbytes <= SMALL_BYTES and not obj.dtype.hasobject

    def stamp_many(self, small: list[Any], notes: list[Any]) -> object:
        values = zlib.crc32(b"".join(map(np.ndarray.tobytes, small)))
        return values, list(map(_layout, small))

    def members(self, obj: Any) -> Iterable[Any]:
        return np.asarray(obj).flat if obj.dtype == object else ()

    def values(self, obj: Any) -> Any:
        return obj.view()

    def overwrite(self, target: Any, values: Any) -> None:
        if target.shape != values.shape:
            target.resize(values.shape, refcheck=target.size != values.size)
        if target.dtype != values.dtype:
            raise ValueError("its dtype has changed")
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

    def merge(self, target: Any, original: Any, values: Any) -> bool:
        if len({(each.shape, each.dtype) for each in (target, original, values)}) > 1:
            return False
        return merge_elements(target, original, values, _differs)


CONTENTS = Arrays()
