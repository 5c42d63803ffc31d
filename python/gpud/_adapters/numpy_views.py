"""Finds the memory of an array in a worker, and notices writes to the copy that a client holds."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpud import _adapters
from gpud._adapters import watches
from gpud._system import writes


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
    return owner, (_address(owner), _address(array), array.dtype, array.shape, array.strides)


def _masked() -> Any:
    return getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)


def view(owner: Any, layout: Any) -> Any:
    """The array that `locate` described, if that is enough to write to it."""
    if not layout or _address(owner) != layout[0]:
        return None
    _, address, dtype, shape, strides = layout
    interface = {"data": (address, False), "shape": shape, "strides": strides, "version": 3}
    raw = types.SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{dtype.itemsize}"})
    raw.owner = owner
    return np.asarray(raw).view(dtype)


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


def _references(array: Any) -> int:
    """Counts the views of an array that is itself one. Views of any other refer to it."""
    return 0 if (root := _root(array)) is array else sys.getrefcount(root)


def _read_all(held: list[Any]) -> list[bytes]:
    return list(map(np.ndarray.tobytes, held))


def watch(arrived: Sequence[Any]) -> list[watches.Watch | None]:
    # The adapter makes an array read-only if it is too large to compare.
    adapter = _adapters.for_module("numpy")
    return [None if adapter.snapshot(each) is None else _Watch(each) for each in arrived]
