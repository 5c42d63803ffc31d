"""Walks the tuples, lists and dicts in which a model takes its inputs. None is no leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpud._training.inference import like


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(each)
    elif value is not None:
        yield value


def map_leaves(
    function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """`is_leaf` picks the sequences that `function` gets whole."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, each, is_leaf) for key, each in value.items()}
    if isinstance(value, tuple | list) and not is_leaf(value):
        return like(type(value), [map_leaves(function, each, is_leaf) for each in value])
    return None if value is None else function(value)
