"""Saves a numpy array as a view of the memory that it really uses."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np

from gpud._adapters import same
from gpud._adapters.numpy_arrays import on
from gpud._pickling import anatomy, instances
from gpud._pickling.way import Way
from gpud._snapshot import archive, regions
from gpud._snapshot.regions import Regions
from gpud._system import memory

_Array: Any = np.ndarray


def way(obj: Any, spans: Regions) -> Way | None:
    if not issubclass(type(obj), np.ndarray):
        return None
    plain = np.asarray(obj)
    if not plain.nbytes:
        return None
    address, owner = plain.ctypes.data, _Array.base.__get__(obj)
    base: Any = owner.obj if type(owner) is memoryview else owner
    make: tuple[Any, ...]
    layout = type(obj), plain.shape, plain.dtype, plain.strides, plain.flags.writeable
    own = anatomy.attributes(obj)
    if issubclass(type(base), np.ndarray) and _can_be_viewed(base):
        make = on, (base, address - base.ctypes.data, *layout)
    elif plain.dtype.hasobject:
        return _of_objects(obj, plain, own) if _can_be_viewed(plain) else None
    elif type(base) is mmap.mmap:
        make = on, (base, address - memory.address(memoryview(base)), *layout)
    else:
        reaches = [(size - 1) * step for size, step in zip(plain.shape, plain.strides, strict=True)]
        offset = -sum(each for each in reaches if each < 0)
        nbytes = sum(map(abs, reaches)) + plain.itemsize
        span = spans.add(same, obj, address - offset, nbytes)
        make = _of_span, (span, offset, base is None and nbytes == plain.nbytes, *layout)
    return instances.of_reduced((*make, own or None, None, None, instances.set_attributes))


def _can_be_viewed(array: Any) -> bool:
    return bool(array.flags.forc and (array.dtype.kind == "O" or not array.dtype.hasobject))


def _of_objects(obj: Any, plain: Any, own: dict[str, Any]) -> Way:
    """numpy's own pickling moves the array's memory when it fills it, from under its views."""
    make = on, (None, 0, type(obj), plain.shape, plain.dtype, plain.strides, True)
    return Way(make, (_fill, plain.ravel().tolist(), plain.flags.writeable, own))


def _fill(array: Any, items: list[Any], is_writable: bool, own: dict[str, Any]) -> None:
    np.asarray(array)[...] = np.fromiter(items, object, len(items)).reshape(array.shape)
    _Array.setflags(array, write=is_writable)
    instances.set_attributes(array, own)


def _of_span(number: int, offset: int, owns_memory: bool, *layout: Any) -> Any:
    source = archive.current()
    piece, _, nbytes, is_alone = source.spans[number]
    if source.is_trial or not (is_alone and owns_memory):
        return on(regions.view(number), offset, *layout)
    memory.require(nbytes)
    array = on(None, 0, *layout)
    source.read_into(memory.view(np.asarray(array).ctypes.data, nbytes, array), piece)
    return array
