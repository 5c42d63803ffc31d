"""Counts the references that torch keeps to a tensor in C++."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch


def _read(tensor: Any) -> int:
    """torch 2.3 has no method for it. The count follows the pointer to the class's methods."""
    return ctypes.c_uint32.from_address(tensor._cdata + ctypes.sizeof(ctypes.c_void_p)).value


#: Python's object has one of them.
count: Callable[[Any], int] = getattr(torch.Tensor, "_use_count", _read)
