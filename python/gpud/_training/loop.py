"""Runs the training loop. A step that fails changes no weight, and the next call repeats it."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

from gpud._runtime import recovery
from gpud._training import schedules, scoring
from gpud._training.evaluation import Evaluation
from gpud._training.learner import Learner
from gpud._training.order import Order
from gpud._training.recipe import Recipe
from gpud._training.saving import Saver
from gpud._training.stepping import Stepper
from gpud._wire.job import Job


def train(
    learner: Learner,
    job: Job,
    recipe: Recipe,
    data: scoring.Data,
    order: Order,
    validation: Evaluation | None,
) -> None:
    @contextlib.contextmanager
    def as_if_ended() -> Iterator[None]:
        held_out = validation.data.set_aside() if validation else contextlib.nullcontext()
        with order.paused(), held_out, data.set_aside():
            yield

    stepper, saver = Stepper(learner, data, recipe), Saver(learner, recipe, validation)
    length, place = _Length(learner, job.request, recipe, order), learner.place
    began, aside, examples = time.perf_counter(), 0.0, 0
    for done in itertools.count(1):
        job.check()
        loss, count, lr = stepper.step(order.take(recipe.accumulate))
        place.step += 1
        place.seen += count
        place.loss_sum += loss * count
        examples += count
        progress: dict[str, Any] = {"step": place.step, "epoch": place.epochs + 1, "loss": loss}
        if ends_epoch := order.advance():
            progress["epoch_loss"] = place.loss_sum / place.seen
            order.end_epoch()
        seconds = time.perf_counter() - began
        is_last = length.is_reached(done, place.epochs)
        validates = validation is not None and (ends_epoch or is_last)
        saves = saver.is_due(ends_epoch, is_last)
        if is_last or validates or saves:
            stepper.check_weights()
        if validation is not None and validates:
            progress["validation"] = validation.run()
            progress["wrote_best"] = saver.keep_if_best(progress["validation"])
        if saves:
            with order.paused():
                saver.write_checkpoint()
            progress["wrote_checkpoint"] = True
        progress |= {
            "lr": lr,
            "examples_per_second": examples / (seconds - aside),
            "steps_done": done,
            "steps_total": done if is_last else length.expected(done),
            "seconds": seconds,
        }
        aside += time.perf_counter() - began - seconds
        job.report(progress)
        if recovery.schedule is not None:
            recovery.schedule.after_step(as_if_ended)
        if is_last:
            return


class _Length:
    """How long a call trains. It also gives the learner the call's schedule, whose end is one."""

    def __init__(
        self, learner: Learner, request: Mapping[str, Any], recipe: Recipe, order: Order
    ) -> None:
        steps, epochs, place = request["steps"], request["epochs"] or 1, learner.place
        total = steps
        if not steps and order.lengths:
            rest, whole = (-(-batches // recipe.accumulate) for batches in order.lengths)
            total = rest + (epochs - 1) * whole
        asked = f"{steps} steps" if steps else f"{epochs} epochs"
        learner.schedule = schedules.choose(learner.schedule, recipe, place.step, asked, total)
        left = schedules.steps_left(learner.schedule, place.step)
        self._most_steps = min(filter(None, (steps, left)), default=None)
        self._last_epoch = None if steps else place.epochs + epochs
        self._expected: int = min(filter(None, (total, left)), default=0)

    def is_reached(self, steps: int, epochs: int) -> bool:
        return steps == self._most_steps or epochs == self._last_epoch

    def expected(self, done: int) -> int:
        """0 if it is not known. A stream may be longer than its `__len__` says."""
        return self._expected and max(self._expected, done + 1)
