"""Gives up a GPU whose context is ruined, so that the rest of the process can still be parked."""

from __future__ import annotations

from typing import Any

import torch

from gpud._adapters.torch import settings
from gpud._reclaim import dead_tensors, holders
from gpud._reclaim.census import Census, is_on_gpu, storages_of, walking

_cuda: Any = torch.cuda
#: Never freed: the allocator may call CUDA for that, and an error there ends the process.
_abandoned: list[Any] = []


def lose_device(reason: str) -> list[str]:
    if not _cuda.is_initialized():
        return []
    affected, fate = [name for name, _ in holders.on_gpu()], f"was lost with the GPU: {reason}"
    with walking() as walker:
        census = Census(walker)
        lost = list(filter(is_on_gpu, census.tensors))
        _abandoned.extend(storage for each in lost for storage in storages_of(each))
        dead_tensors.cut_graphs(census, lost, fate)
        del census
        dead_tensors.kill(lost, fate, set())
    settings.GENERATOR.remember_gpu_state()
    # Whatever would call CUDA, in gpud and in torch, asks this first.
    _cuda._initialized = False
    return affected
