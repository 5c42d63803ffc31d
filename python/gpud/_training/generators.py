"""Finds the random generators that data draws from, and saves and restores their states."""

from __future__ import annotations

import functools
import gc
import random
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

#: Those that Python, numpy and torch draw from unless told otherwise.
GLOBAL: tuple[Any, ...] = (random, np.random, torch.default_generator)
_KINDS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
#: Anything that refers to more objects than this is taken to be the examples themselves.
_MOST_PARTS = 1000
_MOST_OBJECTS = 50_000


def held_by(*roots: object) -> list[Any]:
    """The generators that these objects hold, in an order that is the same in every process."""
    seen: set[int] = set()
    found, waiting = [], list(roots)
    for each in waiting:
        if id(each) in seen or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(each))
        if issubclass(type(each), _KINDS):
            found += [] if isinstance(each, random.SystemRandom) else [each]
        else:
            waiting += _parts(each)
    return found


def behind(value: object) -> Any:
    """What has the state, if the value is a generator."""
    if issubclass(type(value), (*_KINDS, np.random.Generator)):
        return next(iter(held_by(value)), None)
    return None


def _parts(value: Any) -> Sequence[object]:
    cls = type(value)
    if issubclass(cls, np.random.Generator):
        return [value.bit_generator]
    if cls is FunctionType:
        return [value.__closure__, value.__defaults__]
    if cls is functools.partial:
        return [value.func, value.args, value.keywords]
    if issubclass(cls, type | ModuleType | torch.Tensor | set | frozenset):
        return []
    if cls in (list, tuple, dict) and len(value) > _MOST_PARTS:
        return []
    # Whether an instance has a dict yet depends on what has looked at it.
    if cls.__dictoffset__ and not issubclass(cls, list | tuple | dict):
        return list(vars(value).values())
    return gc.get_referents(value)


def states(generators: Sequence[Any]) -> list[Any]:
    return [_state(each) for each in generators]


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False)


def restore(generators: Sequence[Any], saved: Sequence[Any]) -> None:
    """Takes states as `states` gives them, or as `plain` does."""
    for generator, state in zip(generators, saved, strict=True):
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.as_tensor(state, dtype=torch.uint8, device="cpu"))
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        else:
            generator.set_state(state)


def plain(state: Any) -> Any:
    """The same in types that JSON has."""
    if isinstance(state, dict):
        return {key: plain(each) for key, each in state.items()}
    if isinstance(state, list | tuple):
        is_flat = all(type(each) is int for each in state)
        return list(state) if is_flat else [plain(each) for each in state]
    return state.tolist() if hasattr(state, "tolist") else state
