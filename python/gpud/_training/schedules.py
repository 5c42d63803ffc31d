"""Computes each step's learning rate from the step's number alone, so a run can stop anywhere."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training.recipe import Recipe


@dataclass(frozen=True)
class Schedule:
    kind: str
    warmup: int
    #: How many steps the learner had taken when it began.
    first: int
    #: How many it takes. A constant one has no end, and this is its warm-up.
    steps: int
    #: The length that the call which began it asked for, such as "10 epochs".
    asked: str

    def settings(self, step: int, group: dict[str, Any]) -> dict[str, Any]:
        """What to change in an optimiser's group, once the learner has taken so many steps."""
        at, peak = step - self.first, group["lr"]
        if self.kind == "one cycle":
            return self._one_cycle(at, group)
        if at < self.warmup:
            return {"lr": peak * (at / self.warmup)}
        if self.kind == "constant":
            return {}
        if self.kind == "linear":
            return {"lr": peak * ((self.steps - at) / (self.steps - self.warmup))}
        share = (at - self.warmup) / (self.steps - self.warmup)
        return {"lr": peak * (0.5 * (1 + math.cos(math.pi * share)))}

    def _one_cycle(self, at: int, group: dict[str, Any]) -> dict[str, Any]:
        """The figures are the defaults of torch's OneCycleLR."""
        top, peak = (self.warmup or 0.3 * self.steps) - 1, group["lr"]
        if at < top:
            share, rates, momenta = at / top, (peak / 25, peak), (0.95, 0.85)
        else:
            share = (at - top) / (self.steps - 1 - top)
            rates, momenta = (peak, peak / 25 / 1e4), (0.85, 0.95)
        lr, momentum = (
            end + (start - end) / 2 * (math.cos(math.pi * share) + 1)
            for start, end in (rates, momenta)
        )
        if "betas" in group:
            return {"lr": lr, "betas": (momentum, group["betas"][1])}
        return {"lr": lr, "momentum": momentum}

    def __str__(self) -> str:
        length = "" if self.kind == "constant" else f" of {self.steps} steps"
        return f"the {self.kind.replace(' ', '-')} schedule{length} with a warm-up of {self.warmup}"


@contextlib.contextmanager
def applied(
    schedule: Schedule | None, step: int, optimizer: torch.optim.Optimizer
) -> Iterator[None]:
    """The optimiser has the step's settings only inside the block, and its own otherwise."""
    groups = optimizer.param_groups if schedule else []
    usual = [dict(group) for group in groups]
    try:
        for group in groups:
            group.update(schedule.settings(step, group) if schedule else {})
        yield
    finally:
        for group, settings in zip(groups, usual, strict=True):
            group.update(settings)


def choose(
    old: Schedule | None, recipe: Recipe, step: int, asked: str, total: int | None
) -> Schedule | None:
    """The schedule for a call of `total` steps: the learner's unfinished one, or a new one."""
    given = recipe.schedule, recipe.warmup_steps, recipe.schedule_steps
    if old is not None and not (recipe.restart and given != (None, None, None)):
        own, left = (old.kind, old.warmup, old.steps), old.first + old.steps - step
        is_same = all(each in (None, ours) for each, ours in zip(given, own, strict=True))
        if is_same and old.kind == "constant":
            return old
        if left > 0 and is_same and (asked == old.asked or (total or 0) <= left):
            return old
        if left > 0:
            raise DaemonError(
                f"{old} has {left} steps left, and this call "
                + (f"would take {total}" if is_same else "asks for another"),
                f"to finish it, repeat the command that began it, or give --steps {left} alone; "
                "--restart with --schedule begins a new one",
            )
    return _new(recipe, step, asked, total)


def _new(recipe: Recipe, step: int, asked: str, total: int | None) -> Schedule | None:
    kind, warmup = recipe.schedule or "constant", recipe.warmup_steps or 0
    if kind == "constant":
        if recipe.schedule_steps:
            message = "a constant learning rate has no schedule to give a length"
            raise InvalidRequest(message, "choose one, as with --schedule cosine")
        return Schedule(kind, warmup, step, warmup, asked) if warmup else None
    if (steps := recipe.schedule_steps or total) is None:
        raise InvalidRequest(
            "the data has no length, so the schedule's number of steps is not known",
            "give it, as with --steps or --schedule-steps, or give the data set a `__len__`",
        )
    if (total or 0) > steps:
        message = f"this call would take {total} steps, and the schedule has {steps}"
        raise InvalidRequest(message, "train for fewer, or make the schedule longer")
    if warmup >= steps:
        message = f"a warm-up of {warmup} steps leaves nothing of a schedule of {steps}"
        raise InvalidRequest(message, "make the warm-up shorter, or train for longer")
    return Schedule(kind, warmup, step, steps, asked)


def steps_left(schedule: Schedule | None, step: int) -> int | None:
    """None if there is no end."""
    if schedule is None or schedule.kind == "constant":
        return None
    return schedule.first + schedule.steps - step
