"""Finds the memory of an array in a worker, and notices writes to the copy that a client holds."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpud import _adapters
from gpud._adapters import watches
from gpud._adapters.layouts import Layout
from gpud._system import memory, writes


def _root(array: Any) -> Any:
    while issubclass(type(array.base), np.ndarray):
        array = array.base
    return array


def _address(owner: Any) -> int:
    return int(owner.ctypes.data if isinstance(owner, np.ndarray) else owner.data_ptr())


def locate(array: Any) -> tuple[object, Any] | None:
    """What owns an array's memory, and where the array lies in it."""
    if not issubclass(type(array), np.ndarray):
        return None
    owner = _root(array)
    # The base of what `tensor.numpy()` returns is a tensor that nothing else refers to.
    if issubclass(type(owner.base), getattr(sys.modules.get("torch"), "Tensor", ())):
        owner = owner.base.untyped_storage()
    if array.dtype.hasobject or not array.flags.writeable or type(array) is _masked():
        return owner, ()
    offset = _address(array) - _address(owner)
    return owner, (_size(owner), offset, array.dtype, array.shape, array.strides)


def _size(owner: Any) -> int:
    return int(owner.nbytes if isinstance(owner, np.ndarray) else owner.nbytes())


def _masked() -> Any:
    return getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)


def view(owner: Any, layout: Any) -> Any:
    """The array that `locate` described, if that is enough to write to it."""
    if not layout or _size(owner) != layout[0]:
        return None
    _, offset, dtype, shape, strides = layout
    return _on(owner, Layout(_address(owner) + offset, shape, strides, dtype.itemsize), dtype)


def _on(owner: Any, layout: Layout, dtype: Any) -> Any:
    buffer: Any
    if isinstance(owner, np.ndarray) and owner.flags.c_contiguous and owner.flags.writeable:
        buffer, start = owner, _address(owner)
    else:
        start, end = layout.bounds()
        buffer = memory.view(start, end - start, owner)
    return np.ndarray(layout.shape, dtype, buffer, layout.start - start, layout.strides)


def layout_of(array: Any) -> Layout | None:
    if not issubclass(type(array), np.ndarray) or isinstance(array, _masked() or ()):
        return None
    if array.dtype.hasobject or not array.nbytes:
        return None
    return Layout(_address(array), array.shape, array.strides, array.itemsize)


def gpu_of(array: Any) -> None:
    return None


def is_bare(array: Any) -> bool:
    """Whether `lay` makes all of it."""
    return type(array) is np.ndarray


def form_of(array: Any) -> tuple[Any, bool]:
    return array.dtype, array.flags.writeable


def lay(base: Any, layout: Layout, form: tuple[Any, bool]) -> Any:
    """An array at these addresses, which are among those of a numpy array or a tensor."""
    if not isinstance(base, np.ndarray):
        base = importlib.import_module("gpud._adapters.torch.views").host_bytes(base)
        if base is None:
            return None
    made = _on(base, layout, form[0])
    made.flags.writeable = form[1] and base.flags.writeable
    return made


def move_onto(array: Any, other: Any) -> Any:
    """An array on the other's memory, with this one's class and attributes."""
    made = other.view(type(array))
    getattr(made, "__dict__", {}).update(getattr(array, "__dict__", {}))
    return made


def have_same_fields(one: Any, other: Any) -> bool:
    return getattr(one, "__dict__", {}).keys() == getattr(other, "__dict__", {}).keys()


def have_same_values(one: Any, other: Any) -> bool:
    """By their bytes."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    first, second = (np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in (one, other))
    return np.array_equal(first, second)


def checksum(array: Any) -> int:
    return writes.checksum(memoryview(array.tobytes()))


def sendable(array: Any) -> Any:
    return array


class _Watch(watches.Watch):
    def __init__(self, array: Any) -> None:
        self.reset(array)
        self._references = _references(array)

    def has_changed(self, value: Any) -> bool:
        return bool(value.tobytes() != self._before)

    def has_aliases(self, value: Any) -> bool:
        return _references(value) > self._references

    def reset(self, value: Any) -> None:
        self._before = value.tobytes()
        self.checksum = None if value.dtype.hasobject else checksum(value)

    def probe(self, value: Any) -> watches.Probe:
        is_plain = type(value) is np.ndarray
        return (_read_all, value, self._before) if is_plain else super().probe(value)


class _Locked(_Watch):
    """For an array that has been made read-only, since it is too large to compare."""

    def __init__(self, array: Any) -> None:
        self._references = _references(array)

    def has_changed(self, value: Any) -> bool:
        return False

    def probe(self, value: Any) -> watches.Probe:
        return watches.Watch.probe(self, value)

    def end(self, value: Any, is_writable: bool) -> None:
        value.flags.writeable = is_writable


def _references(array: Any) -> int:
    """Counts the views of an array that is itself one. Views of any other refer to it."""
    return 0 if (root := _root(array)) is array else sys.getrefcount(root)


def _read_all(held: list[Any]) -> list[bytes]:
    return list(map(np.ndarray.tobytes, held))


def watch(arrived: Sequence[Any]) -> list[watches.Watch | None]:
    # The adapter makes an array read-only if it is too large to compare.
    adapter = _adapters.for_module("numpy")
    return [_watch(each, adapter.snapshot(each)) for each in arrived]


def _watch(value: Any, snapshot: object) -> watches.Watch | None:
    if not isinstance(value, np.ndarray):
        return None
    return _Locked(value) if snapshot is None else _Watch(value)
