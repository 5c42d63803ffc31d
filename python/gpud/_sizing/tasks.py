"""Defines the tasks of a sizing worker. Each returns its result and what the worker then holds."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gpud._sizing import devices, fakes
from gpud._sizing.curve import Curve, Timeline
from gpud._sizing.plan import Plan
from gpud._sizing.source import resolved
from gpud._sizing.steps import Stepper
from gpud._sizing.tracker import Tracker
from gpud._sizing.workers import Footprint, Study, Trial
from gpud._system import grant
from gpud._system.errors import Error
from gpud._system.out_of_memory import means_too_large
from gpud._wire import faults

#: The batches that are measured when a model cannot be traced. Batch norm needs 2.
_SMALL = 2, 4
#: Where a search first traces. Kernels are chosen differently for the smallest batches.
_TYPICAL = 32
_MOST_RETRACES = 8


def bounds() -> tuple[tuple[int, list[int]], Footprint]:
    """The host memory that a probe may use, and the limit that the daemon gives a worker."""
    return (devices.usable_host_bytes(), grant.limits()), Footprint()


def gpu_bytes() -> tuple[tuple[int, int], Footprint]:
    """What is free beside this worker's context, and the total, as CUDA counts them."""
    return torch.cuda.mem_get_info(devices.own().device), Footprint()


def trace(plan: Plan, batch_size: int, budget: int | None) -> tuple[Study, Footprint]:
    """Steps on fake tensors: at `batch_size`, or up to it at the sizes that come near `budget`."""
    own = devices.own()
    own.warm_up()
    with resolved(plan) as plan, own.bounded(None):
        stepper = Stepper(plan, own.device)
        try:
            study = _trace(stepper, own.device, batch_size, budget)
        except Error:
            raise
        except Exception as error:
            if batch_size == 1 and budget is None and _needs_two(error):
                raise
            # If the fault is the model's, real steps will raise it again.
            study = Study(None, reason=fakes.explain(error))
    return study, own.footprint()


def _trace(stepper: Stepper, device: torch.device, batch_size: int, budget: int | None) -> Study:
    with fakes.fake_mode() as mode, Tracker(device) as tracker:
        stepper.build(lambda model: fakes.make_fake(mode, model))
        first = batch_size if budget is None else max(2, min(batch_size, _TYPICAL))
        # The first step makes the optimiser's state, and the second is like all that follow.
        stepper.step(first)
        timeline = tracker.record(stepper, first)
        if budget is None:
            curve = Curve.through(timeline, tracker.record(stepper, first + 1))
        else:
            curve = _home_in(lambda n: tracker.record(stepper, n), timeline, batch_size, budget)
        return Study(curve, tracker.bytes_of(stepper.weights()))


def _home_in(record: Callable[[int], Timeline], last: Timeline, at_most: int, budget: int) -> Curve:
    """Traces again until the curve is right near the answer. A pairwise loss is not linear."""
    before, last = last, record(last.batch_size * 2)
    curve = Curve.through(last, before)
    for _ in range(_MOST_RETRACES):
        size = max(2, min(curve.largest(budget), at_most))
        if before.batch_size <= size <= last.batch_size or size == last.batch_size:
            break
        before, last = last, record(size)
        expected, curve = curve.at(size), Curve.through(last, before)
        if abs(expected - last.peak) <= last.peak / 100:
            break
    return curve


def measure(plan: Plan, cap: int | None) -> tuple[Study | None, Footprint]:
    """Counts the real tensors of small batches."""
    own = devices.own()
    with resolved(plan) as plan:
        try:
            with own.bounded(cap), Tracker(own.device) as tracker:
                stepper = Stepper(plan, own.device)
                stepper.build()
                stepper.step(_SMALL[0])
                smaller, larger = (tracker.record(stepper, size) for size in _SMALL)
        except Exception as error:
            if not _is_too_large(error):
                raise
            return None, Footprint()
    return Study(Curve.through(larger, smaller), tracker.bytes_of(stepper.weights())), Footprint()


def probe(plan: Plan, batch_size: int, cap: int) -> tuple[Trial, Footprint]:
    """Takes real steps, with no tracker, and measures their peak."""
    own = devices.own()
    with resolved(plan) as plan:
        try:
            with own.bounded(cap):
                stepper = Stepper(plan, own.device)
                stepper.build()
                for _ in range(own.steps):
                    stepper.step(batch_size)
        except Exception as error:
            if batch_size == 1 and _needs_two(error):
                return Trial(is_too_small=True), Footprint()
            if not _is_too_large(error):
                raise
            return Trial(), Footprint()
    return own.trial(), own.footprint()


def _is_too_large(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(map(means_too_large, faults.messages(error)))


def _needs_two(error: Exception) -> bool:
    return "more than 1 value per channel" in str(error)
