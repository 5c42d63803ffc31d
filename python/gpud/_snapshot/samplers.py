"""Saves torch's samplers part of the way through an epoch, which lets a loader go on from there.

They are generators, which Python cannot save. So each is read, and saved as what is left of it.
"""

from __future__ import annotations

import copy
import gc
import operator
import sys
from typing import Any

import torch

from gpud._pickling.way import Way
from gpud._snapshot import open_loops

_data: Any = torch.utils.data
#: How many indices `RandomSampler` draws at a time, with replacement.
_DRAWN = 32


class _Chain:
    """`itertools.chain` cannot be saved in every Python."""

    def __init__(self, *sources: Any) -> None:
        self._sources = list(sources)

    def __iter__(self) -> _Chain:
        return self

    def __next__(self) -> Any:
        while self._sources:
            # A sampler begins only when it is reached, since that draws numbers.
            if not hasattr(self._sources[0], "__next__"):
                self._sources[0] = iter(self._sources[0])
            for index in self._sources[0]:
                return index
            del self._sources[0]
        raise StopIteration


def way(started: Any) -> Way | None:
    variables, code = started.gi_frame.f_locals, started.gi_code
    sampler, drawn = variables.get("self"), started.gi_yieldfrom
    inside = gc.get_referents(started if sys.version_info >= (3, 11) else started.gi_frame)
    loops = [e for e in inside if hasattr(type(e), "__next__") and type(e) is not zip]
    if type(drawn) is list:
        drawn = open_loops.rest(started, drawn)
    if code is _data.BatchSampler.__iter__.__code__:
        indices = variables["sampler_iter"] if "sampler_iter" in variables else loops[0]
        return Way((_batches, (indices, sampler.batch_size, sampler.drop_last)))
    if code is _data.SubsetRandomSampler.__iter__.__code__:
        loops = loops or [open_loops.rest(started, e) for e in inside if type(e) is list]
        return Way((map, (sampler.indices.__getitem__, loops[0])))
    if code is _data.WeightedRandomSampler.__iter__.__code__:
        return Way((_Chain, (drawn,)))
    if code is not _data.RandomSampler.__iter__.__code__:
        return None
    if not (rounds := [each for each in loops if each is not drawn]):
        return Way((_Chain, (drawn,)))
    size = _DRAWN if sampler.replacement else variables["n"]
    rest = copy.copy(sampler)
    rest._num_samples = operator.length_hint(rounds[0]) * size + sampler.num_samples % size
    rest.generator = variables["generator"]
    return Way((_Chain, (drawn, rest)))


def _batches(indices: Any, size: int, drops_last: bool) -> Any:
    return iter(_data.BatchSampler(_Chain(indices), size, drops_last))
