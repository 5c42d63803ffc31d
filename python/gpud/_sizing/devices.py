"""Bounds and measures a worker's memory from inside it."""

from __future__ import annotations

import contextlib
import itertools
import os
import resource
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import nn

from gpud._adapters.torch import version
from gpud._sizing.workers import Footprint, Trial
from gpud._system import grant, memory, proc
from gpud._system.errors import InvalidRequest
from gpud._worker import cap

T = TypeVar("T")

#: The shares of free host memory that a budget may have, and that a worker may ever map.
_USABLE, _MAPPABLE = 0.85, 0.92
#: Libraries map scratch space that they never touch, so the bound must lie above the budget.
_SLACK_BYTES, _SLACK_SHARE = 256 << 20, 0.1


def usable_host_bytes() -> int:
    return int(_free_host_bytes() * _USABLE)


def _free_host_bytes() -> int:
    """The host memory that is free within every cgroup above this worker, without swap."""
    return max(0, min([*proc.sizes("meminfo", "MemAvailable"), *memory.headrooms()]))


def _warm_up(device: torch.device) -> None:
    """Runs a tiny model, so that libraries make their lasting handles, workspaces and threads."""
    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 8)
    with torch.enable_grad():  # type: ignore[no-untyped-call,unused-ignore]
        model = nn.Sequential(*layers).to(device)
        model(torch.ones(4, 8, 8, 8, device=device)).sum().backward()
        torch.optim.Adam(model.parameters()).step()


@contextlib.contextmanager
def _host_bound(budget: int | None) -> Iterator[None]:
    """Makes an allocation fail, as an ordinary error, before the machine runs short."""
    # If others take the memory meanwhile, the kernel should end this worker and not them.
    memory.offer_to_oom_killer()
    room = int(_free_host_bytes() * _MAPPABLE)
    if budget is not None:
        room = min(room, budget + max(_SLACK_BYTES, int(budget * _SLACK_SHARE)))
    before = resource.getrlimit(resource.RLIMIT_DATA)
    (mapped,) = proc.sizes("self/status", "VmData")
    if mapped and (before[0] == resource.RLIM_INFINITY or mapped + room < before[0]):
        resource.setrlimit(resource.RLIMIT_DATA, (mapped + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


class Host:
    """Measures on `cpu`, where a worker's memory is what it does not share with its fork server."""

    device = torch.device("cpu")
    #: How many steps a probe takes. The second is the first to start with the optimiser's state.
    steps = 2

    def __init__(self) -> None:
        if not os.path.exists("/proc/self/smaps_rollup"):
            message = "this kernel does not report a process's private memory"
            raise InvalidRequest(message, "size the model on a GPU, or outside this sandbox")
        self._context = 0

    def warm_up(self) -> None:
        _warm_up(self.device)
        self._context = self._private()

    @contextlib.contextmanager
    def bounded(self, budget: int | None) -> Iterator[None]:
        # Starts OpenMP's threads, whose stacks would count against the bound.
        torch.ones(1 << 18).sum()
        with _host_bound(budget):
            yield

    def free_bytes(self) -> int:
        return usable_host_bytes()

    def most_allocated_by(self, work: Callable[[], T]) -> tuple[T, int]:
        """The result, and the most bytes that torch's allocator had added at any moment."""
        profiler: Any = torch.autograd.profiler
        # The profiler would print an error about finding no GPU.
        quiet = mock.patch.dict(os.environ, KINETO_LOG_LEVEL="5")
        with quiet, profiler.profile(profile_memory=True) as profile:
            result = work()
        events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
        events.sort(key=lambda e: e.start_ns() if hasattr(e, "start_ns") else e.start_us())
        return result, max(itertools.accumulate(each.nbytes() for each in events), default=0)

    def trial(self) -> Trial:
        highest, resident = proc.sizes("self/status", "VmHWM", "VmRSS")
        peak = self._private() + highest - resident
        return Trial(needed=peak, held=peak)

    def footprint(self) -> Footprint:
        return Footprint(workspaces=self._context)

    def _private(self) -> int:
        private, shared = proc.sizes("self/smaps_rollup", "Private_Dirty", "Pss_Shmem")
        # Without handles, which outlive the worker.
        return max(0, private - shared)


class Gpu:
    device = torch.device("cuda", 0)
    #: The allocator's blocks take one more step to settle.
    steps = 3

    def __init__(self) -> None:
        version.require_cuda(InvalidRequest)
        self._workspaces = 0
        # This makes the context, so that there is one to measure.
        cap.device_memory(0)

    def warm_up(self) -> None:
        # A model that was shared from a GPU is here already.
        before = torch.cuda.memory_allocated()
        _warm_up(self.device)
        self._workspaces = torch.cuda.memory_allocated() - before

    @contextlib.contextmanager
    def bounded(self, budget: int | None) -> Iterator[None]:
        if budget is not None:
            cap.hold_under(0, budget)
        # Most factories build the model on the host.
        with _host_bound(None):
            yield
        torch.cuda.synchronize()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def most_allocated_by(self, work: Callable[[], T]) -> tuple[T, int]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return work(), torch.cuda.max_memory_allocated() - before

    def trial(self) -> Trial:
        return Trial(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

    def footprint(self) -> Footprint:
        free = cap.device_memory(0)[0]
        return Footprint(self._workspaces, torch.cuda.memory_reserved(), free, cap.measure(0))


def own() -> Host | Gpu:
    return Gpu() if grant.gpus() else Host()
