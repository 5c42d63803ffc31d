"""Restores tensors that had an autograd graph, which a snapshot does not keep."""

from __future__ import annotations

import functools
from typing import Any

import torch

_torch: Any = torch


def view_of(base: Any, cls: type, offset: int, shape: Any, stride: Any) -> Any:
    """Rebuilds a view, such as a weight's transpose, so that gradients still reach its base."""
    with _torch._C.DisableTorchFunctionSubclass():
        view = base.as_strided(shape, stride, offset)
    return view if cls is torch.Tensor else view.as_subclass(cls)


class Parked(torch.autograd.Function):
    """Replaces a lost graph and raises in backward. Detaching would silently train nothing."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "this tensor was computed before the learner was parked, and its autograd graph was "
            "not kept; compute it again, or detach it"
        )


@functools.cache
def _parked_as(name: str) -> Any:
    """A tensor's text shows the name of its node."""
    function: Any = type(Parked)("Parked", (Parked,), {})  # type: ignore[misc,unused-ignore]
    function._backward_cls.__name__ = name
    return function


def result_of(data: Any, cls: type, name: str = "ParkedBackward") -> Any:
    result = _parked_as(name).apply(torch.empty(0, device="cpu", requires_grad=True), [data])
    return result if cls is torch.Tensor else result.as_subclass(cls)
