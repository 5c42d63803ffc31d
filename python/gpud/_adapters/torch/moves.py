"""Repeats on a tensor's copy what gave its elements other places, such as `t_()` or `.data = y`.

Only new values would give the copy the right elements, but its other views the wrong ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


@dataclass(slots=True)
class Layout:
    shape: Any
    stride: tuple[int, ...]
    dtype: Any
    #: Other memory that has the same values is no change, until it is written to.
    storage: int = field(compare=False)
    offset: int = field(compare=False)

    @property
    def reach(self) -> tuple[int, int, int, Any]:
        """Alike for two that have the same elements in another order."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.offset, last, math.prod(self.shape), self.dtype


class Move(NamedTuple):
    old: Layout
    new: Layout
    #: Whether the old memory may have been written to first.
    is_written: bool


def layout_of(tensor: Any) -> Layout:
    place = tensor.untyped_storage()._cdata, tensor.storage_offset()
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, *place)


def move_between(old: Layout, new: Layout, is_written: bool) -> Move | None:
    is_same = old == new and (old.storage, old.offset) == (new.storage, new.offset)
    return None if is_same else Move(old, new, is_written)


def move(target: Any, how: Move) -> None:
    """Turn autograd and `__torch_function__` off first. The values are then undefined."""
    old, new = how.old, how.new
    is_rebound, is_view = old.storage != new.storage, target._base is not None
    # A view with wide gaps is sent without them, so its strides here are not those there.
    if not is_rebound and layout_of(target) == old and old.reach == new.reach:
        target.data = target.as_strided(new.shape, new.stride)
    elif is_view and (how.is_written or not is_rebound):
        raise ValueError(
            "it is a view, and has been resized or put on other memory; send a clone() of it"
        )
    elif not is_rebound and _can_resize(target, how):
        target.data = target.data.resize_(new.shape)
    else:
        target.data = torch.empty_strided(
            new.shape, _without_gaps(new), dtype=new.dtype, device=target.device
        )


def _can_resize(target: Any, how: Move) -> bool:
    is_plain = how.old.offset == how.new.offset and how.new.dtype == target.dtype
    is_in_order = torch.empty(how.new.shape, device="meta").stride() == how.new.stride
    return bool(is_plain and is_in_order and target.untyped_storage().resizable())


def _without_gaps(layout: Layout) -> tuple[int, ...]:
    like = torch.empty_strided(layout.shape, layout.stride, device="meta")
    return torch.empty_like(like).stride()
