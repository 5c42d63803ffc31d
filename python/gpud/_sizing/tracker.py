"""Counts the bytes of a device's live tensors, real or fake, after every operator."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpud._sizing import fakes
from gpud._sizing.curve import Moment, Timeline
from gpud._sizing.scratch import scratch_bytes
from gpud._sizing.steps import Stepper
from gpud._training.nests import tensors_in


class Tracker(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._type = device.type
        self._sizes: dict[int, int] = {}
        self.live_bytes = 0
        self._moments: list[Moment] = []
        self._phase = 0

    def record(self, stepper: Stepper, batch_size: int) -> Timeline:
        for storage in self._storages(stepper.weights()):
            self._count(storage)
        self._moments, self._phase = [], 0
        stepper.step(batch_size)
        return Timeline(batch_size, list(self._moments))

    def bytes_of(self, tensors: list[torch.Tensor]) -> int:
        return sum({id(each): each.nbytes() for each in list(self._storages(tensors))}.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        fakes.check_complete(func, result)
        if not (made := list(self._storages(result))):
            return result
        # A view of what the step did not make, such as a shared data set, costs it nothing.
        given = {id(each): each for each in self._storages(args)}
        for storage in made:
            if id(storage) in self._sizes or id(storage) not in given:
                self._count(storage)
        # Views are left out, since which ones are taken can depend on the batch size.
        if not func.is_view:
            is_backward = torch._C._current_graph_task_id() != -1
            self._phase += is_backward != self._phase % 2
            name = func._schema.name
            nbytes = self.live_bytes + scratch_bytes(name, args, result)
            self._moments.append(Moment(name, self._phase, nbytes))
        return result

    def _storages(self, value: object) -> Iterator[torch.UntypedStorage]:
        for tensor in tensors_in(value):
            if tensor.device.type != self._type:
                continue
            if tensor.layout == torch.strided:
                yield tensor.untyped_storage()
            elif tensor.layout == torch.sparse_coo:
                yield from self._storages([tensor._indices(), tensor._values()])

    def _count(self, storage: torch.UntypedStorage) -> None:
        # torch keeps a storage's Python object for as long as the storage itself.
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live_bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)
