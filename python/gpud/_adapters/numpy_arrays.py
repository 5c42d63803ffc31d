"""Pickles arrays as buffers, also where numpy's own pickling would copy or inflate them."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from gpud._adapters.protocols import Pickler


def reduce(obj: Any, pickler: Pickler) -> Any:
    cls = type(obj)
    if not issubclass(cls, np.ndarray) or obj.dtype.hasobject or obj.nbytes == 0:
        return NotImplemented
    if (
        cls.__reduce__ is not np.ndarray.__reduce__
        or cls.__reduce_ex__ is not np.ndarray.__reduce_ex__
    ):
        return NotImplemented
    plain = np.asarray(obj)
    # A broadcast axis is sent once, and the others in the order in which they lie in memory.
    core = plain[(*(slice(None) if stride else slice(1) for stride in plain.strides), ...)]
    order = sorted(range(core.ndim), key=lambda axis: -abs(core.strides[axis]))
    dense = np.require(core.transpose(order), requirements="C")
    buffer = pickle.PickleBuffer(dense.reshape(-1).view(np.uint8).data)
    layout = (dense.shape, order, plain.shape, plain.flags.writeable)
    # A memmap's attributes describe a file that the copy does not map.
    state = None if cls is np.memmap else getattr(obj, "__dict__", None)
    return (
        _array,
        (cls, buffer, plain.dtype, *layout),
        state or None,
        None,
        None,
        _set_attributes,
    )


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
