"""Lets a loader that is part of the way through an epoch be saved.

Its place is in generators, which Python cannot save. So the rest of the epoch's indices are drawn
now, and the loader goes on from that list.
"""

from __future__ import annotations

import gc
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

_FINITE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))), zip, map)


class _Rest:
    """The indices that are left. A sampler may draw from its generator once more at its end."""

    def __init__(self, source: Iterator[Any], generator: Any) -> None:
        self._generator = generator
        self._before = generator and generator.get_state()
        self._indices = iter(list(source))
        self._after = generator and generator.get_state()
        if generator:
            generator.set_state(self._before)

    def __iter__(self) -> _Rest:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._indices)
        except StopIteration:
            generator, self._generator = self._generator, None
            if generator and generator.get_state().tolist() == self._before.tolist():
                generator.set_state(self._after)
            raise


def settle(batches: Any) -> None:
    source = batches._sampler_iter
    is_generator = type(source) is types.GeneratorType
    if is_generator and inspect.getgeneratorstate(source) == inspect.GEN_SUSPENDED:
        sampler = getattr(batches._index_sampler, "sampler", batches._index_sampler)
        if _is_torchs(source):
            batches._sampler_iter = _Rest(source, getattr(sampler, "generator", None))


def _is_torchs(source: Any) -> bool:
    """Whether only torch's code would run. The user's may never end, or have effects."""
    if type(source) is not types.GeneratorType:
        return type(source) in _FINITE
    inner = [each for each in gc.get_referents(source) if hasattr(type(each), "__next__")]
    is_torchs = source.gi_code.co_filename == torch.utils.data.sampler.__file__
    return is_torchs and all(map(_is_torchs, inner))
