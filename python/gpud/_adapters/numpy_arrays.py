"""Pickles arrays as buffers, also where numpy's own pickling would copy or inflate them."""

from __future__ import annotations

import mmap
import pickle
import sys
from typing import Any

import numpy as np

from gpud._adapters import Recipe, mapped_files, overlaps
from gpud._adapters.protocols import Pickler
from gpud._system import memory

_Array: Any = np.ndarray


def reduce(obj: Any, pickler: Pickler) -> Any:
    cls = type(obj)
    if not issubclass(cls, np.ndarray) or obj.nbytes == 0:
        return NotImplemented
    if is_masked(obj) and obj.hardmask:
        return np.ma.MaskedArray.harden_mask, (Recipe(*obj.__reduce__()),)
    if (
        cls.__reduce__ is not np.ndarray.__reduce__
        or cls.__reduce_ex__ is not np.ndarray.__reduce_ex__
    ):
        return NotImplemented
    if obj.dtype.hasobject:
        return _of_objects(obj, pickler)
    # A memmap's attributes describe a file, which a copy does not map.
    state = None if cls is np.memmap else getattr(obj, "__dict__", None)
    plain, make = np.asarray(obj), None
    if isinstance(owner := owner_of(obj), mmap.mmap):
        start, end = _bounds(plain)
        if found := mapped_files.find(owner, start, end - start, pickler):
            make = _in_buffer(cls, plain, *found)
            if isinstance(obj, np.memmap) and obj._mmap is not None:  # type: ignore[attr-defined]
                state = vars(obj) | {"_mmap": found[0]}
    if make is None and (found := overlaps.region_of(pickler, obj, _bounds)):
        make = _in_buffer(cls, plain, *found)
    if make is None:
        overlaps.note(pickler, obj, _bounds, owner is not None)
        make = _alone(cls, plain)
    return (*make, state, None, None, _set_attributes) if state else make


def is_masked(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def _of_objects(array: Any, pickler: Pickler) -> Any:
    """Its bytes mean nothing elsewhere, so one that overlaps another is sent as its base's view."""
    base = array.base
    overlaps.note(pickler, array, _bounds, base is not None)
    is_viewable = isinstance(base, np.ndarray) and base.dtype.kind == "O" and base.flags.forc
    if is_viewable and overlaps.region_of(pickler, array, _bounds):
        return _in_buffer(type(array), array, base, _bounds(array)[0] - base.ctypes.data)
    return NotImplemented


def owner_of(array: Any) -> object:
    """What its memory belongs to. None if that is the array itself."""
    owner = array.base
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner.obj if type(owner) is memoryview else owner


def _bounds(array: Any) -> tuple[int, int]:
    first = array.ctypes.data
    if array.flags.forc:
        return first, first + array.nbytes
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    start = first + sum(each for each in reaches if each < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _in_buffer(cls: type, plain: Any, buffer: object, start: int) -> tuple[Any, ...]:
    offset = start + plain.ctypes.data - _bounds(plain)[0]
    return on, (buffer, offset, cls, plain.shape, plain.dtype, plain.strides, plain.flags.writeable)


def _alone(cls: type, plain: Any) -> tuple[Any, ...]:
    if plain.flags.c_contiguous:
        dense, order = plain, list(range(plain.ndim))
    else:
        # A broadcast axis is sent once, and the others in the order in which they lie in memory.
        core = plain[(*(slice(None) if stride else slice(1) for stride in plain.strides), ...)]
        start, end = _bounds(core)
        if end - start < core.nbytes:  # its own elements overlap, as sliding windows do
            whole = pickle.PickleBuffer(memory.view(start, end - start, plain))
            return _in_buffer(cls, plain, whole, 0)
        order = sorted(range(core.ndim), key=lambda axis: -abs(core.strides[axis]))
        dense = np.require(core.transpose(order), requirements="C")
    raw = dense.reshape(-1).view(np.uint8)
    # A copy on a read-only buffer could never be made writable again.
    held = raw.data if raw.flags.writeable else memory.view(raw.ctypes.data, len(raw), raw)
    buffer = pickle.PickleBuffer(held)
    return _array, (
        cls,
        buffer,
        plain.dtype,
        dense.shape,
        order,
        plain.shape,
        plain.flags.writeable,
    )


def on(
    buffer: Any, offset: int, cls: type, shape: Any, dtype: Any, strides: Any, is_writable: bool
) -> Any:
    array = _Array.__new__(cls, shape, dtype, buffer, offset, strides)
    if not is_writable:
        _Array.setflags(array, write=False)
    return array


def _view(base: Any, dtype: Any, offset: int, shape: Any, strides: Any, writeable: bool) -> Any:
    """Snapshots of format 1 name this."""
    view: Any = np.ndarray(shape, dtype, base, offset, strides)
    if not writeable:
        view.flags.writeable = False
    return view


def _array(
    cls: type[Any],
    buffer: Any,
    dtype: np.dtype[Any],
    dense_shape: tuple[int, ...],
    order: list[int],
    shape: tuple[int, ...],
    writeable: bool,
) -> Any:
    array = np.frombuffer(buffer, np.uint8).view(dtype).reshape(dense_shape)
    array = array.transpose([order.index(axis) for axis in range(len(order))])
    if array.shape != shape:
        array = np.broadcast_to(array, shape)
    if not writeable:
        array.flags.writeable = False
    return array if cls is np.ndarray else array.view(cls)


def _set_attributes(array: Any, state: dict[str, Any]) -> None:
    vars(array).update(state)
