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

#: The batches that are measured first when a model cannot be traced. Batch norm needs 2.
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


def trace(
    plan: Plan, batch_size: int, budget: int | None, builds_fakes: bool
) -> tuple[Study, Footprint]:
    """Steps on fake tensors: at `batch_size`, or up to it at the sizes that come near `budget`.

    Unless `builds_fakes`, the factory makes real weights, as it must to read them from a file.
    """
    own = devices.own()
    own.warm_up()
    with resolved(plan) as plan, own.bounded(None):
        stepper = Stepper(plan, own.device)
        is_built = False
        try:
            built = None if builds_fakes else stepper.make_model()
            with fakes.fake_mode() as mode, Tracker(own.device) as tracker:
                model = stepper.make_model() if built is None else built
                is_built = True
                stepper.build(model, lambda part: fakes.make_fake(mode, part))
                study = _trace(stepper, tracker, batch_size, budget)
        except Error:
            raise
        except Exception as error:
            if batch_size == 1 and budget is None and _needs_two(error):
                raise
            # If the fault is the model's, real steps will raise it again.
            study = Study(None, reason=fakes.explain(error), is_built=is_built)
    return study, own.footprint()


def _trace(stepper: Stepper, tracker: Tracker, batch_size: int, budget: int | None) -> Study:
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


def measure(plan: Plan, batch_size: int | None, cap: int | None) -> tuple[Study | None, Footprint]:
    """Counts the real tensors of a step at `batch_size`. None if that does not fit.

    Small batches say little about large ones, since memory may grow with the square of the size.
    So they give the curve only without a `batch_size`, for a search that goes on to try its sizes.
    """
    own = devices.own()
    with resolved(plan) as plan:
        try:
            with own.bounded(cap), Tracker(own.device) as tracker:
                room = own.free_bytes()
                stepper = Stepper(plan, own.device)
                stepper.build(stepper.make_model())
                stepper.step(_SMALL[0])
                smaller, larger = (tracker.record(stepper, size) for size in _SMALL)
                curve = Curve.through(larger, smaller)
                if batch_size is not None:
                    # There is no need to fill the device to learn this.
                    if curve.at(batch_size) - larger.peak > room:
                        return None, Footprint()
                    real = _record_with_scratch(own, tracker, stepper, batch_size)
                    curve = Curve.through(real, smaller if batch_size == _SMALL[1] else larger)
        except Exception as error:
            if not _is_too_large(error):
                raise
            return None, Footprint()
    return Study(curve, tracker.bytes_of(stepper.weights())), Footprint()


def _record_with_scratch(
    own: devices.Host | devices.Gpu, tracker: Tracker, stepper: Stepper, batch_size: int
) -> Timeline:
    """A step's timeline, with what its kernels were seen to allocate for themselves."""
    stepper.model.zero_grad()
    before = tracker.live_bytes
    timeline, added = own.most_allocated_by(lambda: tracker.record(stepper, batch_size))
    return timeline.raised_to(before + added)


def probe(plan: Plan, batch_size: int, cap: int) -> tuple[Trial, Footprint]:
    """Takes real steps, with no tracker, and measures their peak."""
    own = devices.own()
    with resolved(plan) as plan:
        try:
            with own.bounded(cap):
                stepper = Stepper(plan, own.device)
                stepper.build(stepper.make_model())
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
