"""Walks the tuples, lists, dicts and dataclasses of a model's inputs and outputs, skipping None."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

#: The keys and positions that lead to one leaf.
Place = tuple[Any, ...]


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, torch.Tensor) or bool(numpy and isinstance(value, numpy.ndarray))


def parts_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def walk(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if not isinstance(value, torch.Tensor) and (parts := parts_of(value)) is not None:
        for key, part in parts.items():
            yield from walk(part, (*place, key))
    elif value is not None:
        yield place, value


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    return (leaf for _, leaf in walk(value) if isinstance(leaf, torch.Tensor))


def leaves(value: Any) -> list[Any]:
    """What `map_leaves` would pass on. It cannot rebuild a dataclass, so that is one leaf."""
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def is_text(value: Any) -> bool:
    """Whether it holds only strings and paths, such as the names of a batch's files."""
    return all(isinstance(each, str | os.PathLike) for each in leaves(value))


def map_leaves(
    function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """`is_leaf` picks the sequences that `function` gets whole."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, each, is_leaf) for key, each in value.items()}
    if isinstance(value, tuple | list) and not is_leaf(value):
        return like(type(value), [map_leaves(function, each, is_leaf) for each in value])
    return None if value is None else function(value)


def like(cls: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of these items."""
    if hasattr(cls, "_make"):
        return cls._make(items)
    if hasattr(cls, "n_fields"):  # such as what torch.max returns
        return cls(items)
    return tuple(items) if issubclass(cls, tuple) else items
