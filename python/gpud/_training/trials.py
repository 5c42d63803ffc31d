"""Tries the user's code on a few examples, to learn what it takes without guessing."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from gpud._system.errors import Error
from gpud._system.out_of_memory import is_out_of_memory
from gpud._training import randomness, undoing
from gpud._training.buffers import Backup
from gpud._training.nests import walk


def save(model: torch.nn.Module, device: torch.device) -> Callable[[], None]:
    """Returns a function that puts back the model's buffers and attributes, and the generators."""
    # A lazy layer draws its first weights in a trial, as it would in a plain loop, and keeps them.
    if any(map(torch.nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        return lambda: None
    state, buffers = randomness.save(device), Backup(model, has_all=True)
    steps = undoing.save(model)
    buffers.save()

    def restore() -> None:
        for step in steps:
            step()
        buffers.restore()
        randomness.restore(state, device)

    return restore


def attempt(model: torch.nn.Module, device: torch.device, work: Callable[[], Any]) -> Any:
    """The result of `work`, or the exception that it raised. The model is left as it was."""
    restore = save(model, device)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return work()
    except Exception as error:
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        return error
    finally:
        restore()


def failed(result: object) -> bool:
    return isinstance(result, Exception)


def differ(one: object, other: object) -> bool:
    """Whether two results have a tensor in the same place that differs by more than rounding."""
    others = dict(walk(other))
    pairs = ((each, others.get(place)) for place, each in walk(one))
    return any(
        _differ(a, b)
        for a, b in pairs
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.shape == b.shape
    )


def _differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    steps = [torch.finfo(each.dtype).eps for each in (a, b) if each.is_floating_point()]
    a, b = (each.detach().cpu().to(torch.complex128) for each in (a, b))
    scale = float(a.abs().nan_to_num(0, 0).max()) if a.numel() else 0
    return not torch.allclose(a, b, 0, scale * max(steps, default=0) ** 0.5, equal_nan=True)
