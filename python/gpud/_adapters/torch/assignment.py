"""Moves a tensor that a client assigns to a parameter, buffer or gradient onto the same device.

A client cannot make a tensor on the worker's GPU, and a model with one weight on the host fails.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def set_attribute(owner: Any, name: str, value: torch.Tensor) -> None:
    setattr(owner, name, _beside(_replaced(owner, name), value))


def set_item(owner: Any, key: Any, value: torch.Tensor) -> None:
    if isinstance(owner, nn.ParameterList) and isinstance(key, int):
        value = _beside(owner[key], value)
    elif isinstance(owner, nn.ParameterDict):
        value = _beside(owner.get(key), value)
    owner[key] = value


def _replaced(owner: Any, name: str) -> object:
    if isinstance(owner, torch.Tensor):
        return owner if name in ("data", "grad") else None
    if isinstance(owner, nn.Module):
        return owner._parameters.get(name, owner._buffers.get(name))
    return None


def _beside(target: object, value: torch.Tensor) -> torch.Tensor:
    # A weight on `meta` has no values, and assigning is how it gets them.
    if not isinstance(target, torch.Tensor) or target.is_meta or value.is_meta:
        return value
    if value.device != target.device:
        # In place, so that a Parameter stays a Parameter. The value is the worker's own copy.
        value.data = value.data.to(target.device)
    return value
