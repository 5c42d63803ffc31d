"""Picks the loss and the logits out of what a model returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gpud._training.nests import parts_of, walk


def _part(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def _is_number(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 0 and value.is_floating_point()


def own_loss(outputs: Any) -> Any:
    """The part named "loss", else the one part that is a single number, else None."""
    if (named := _part(outputs, "loss")) is not None:
        return named
    parts = outputs if isinstance(outputs, tuple | list) else [outputs]
    numbers = list(filter(_is_number, parts))
    return numbers[0] if len(numbers) == 1 else None


def logits(outputs: Any) -> Any:
    """The part named "logits", else all."""
    return outputs if (named := _part(outputs, "logits")) is None else named


def without_loss(outputs: Any) -> Any:
    """The outputs of a model that has had the targets. One that is left alone is unwrapped."""
    loss = own_loss(outputs)
    if loss is None or _part(outputs, "logits") is not None or not (parts := parts_of(outputs)):
        return outputs
    rest = {key: part for key, part in parts.items() if part is not loss and part is not None}
    return next(iter(rest.values())) if len(rest) == 1 else rest


def predictions(outputs: Any, is_one_wanted: bool) -> Any:
    """What goes into a file. Beside logits, a loss or a cache is no example's output."""
    named = _part(outputs, "logits")
    if named is None:
        return outputs
    if is_one_wanted or (parts := parts_of(outputs)) is None:
        return named
    return {
        key: part
        for key, part in parts.items()
        if key != "loss" and all(isinstance(leaf, torch.Tensor) for _, leaf in walk(part))
    }
