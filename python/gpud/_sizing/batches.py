"""Turns one example into a batch, as a DataLoader would."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from gpud._sizing.plan import Blank
from gpud._system.errors import InvalidRequest
from gpud._training.nests import map_leaves


@dataclass(frozen=True)
class _Leaf:
    tensor: torch.Tensor
    #: Floats that did not come as a tensor take the model's type: numpy's default is float64.
    adapts: bool = False


class Example:
    def __init__(self, value: object, what: str) -> None:
        self._leaves = 0
        self._tree = map_leaves(lambda item: self._read(item, what), value, _is_numbers)
        if not self._leaves:
            hint = "give one example: a tensor or an array, or a tuple or dict of them"
            raise InvalidRequest(f"the {what} is {type(value).__name__}, with no tensor", hint)

    def batch(self, size: int, device: torch.device, floats: torch.dtype) -> Any:
        def repeat(leaf: object) -> object:
            if not isinstance(leaf, _Leaf):
                return [leaf] * size if isinstance(leaf, str) else leaf
            dtype = floats if leaf.adapts else leaf.tensor.dtype
            batch = torch.empty((size, *leaf.tensor.shape), dtype=dtype, device=device)
            return batch.copy_(leaf.tensor.to(device))

        return map_leaves(repeat, self._tree)

    def _read(self, item: Any, what: str) -> object:
        if isinstance(item, bool | str):
            return item
        self._leaves += 1
        if isinstance(item, torch.Tensor):
            return _Leaf(item.detach())
        if isinstance(item, Blank):
            dtype = getattr(torch, item.dtype or "float32")
            return _Leaf(torch.zeros((), dtype=dtype).expand(item.shape), item.dtype is None)
        try:
            # The copy is for arrays that are read-only or have negative strides.
            tensor = torch.as_tensor(item.copy() if hasattr(item, "__array__") else item)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            message = f"the {what} holds {type(item).__name__}, which cannot be batched: {error}"
            raise InvalidRequest(message, "convert it to a tensor first") from None
        return _Leaf(tensor, tensor.is_floating_point())


def _is_numbers(value: object) -> bool:
    """Whether a value is numbers, such as a tokenizer's ids, that make a single tensor."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_numbers, value))
    return isinstance(value, int | float)
