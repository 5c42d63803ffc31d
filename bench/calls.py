"""Rows on calling: a call that does nothing, and training."""

import contextlib
from collections.abc import Iterator

import gpud
import subjects
import torch
from figures import Line, at_least, faster_than_ray, timed, typical
from rig import Rig

_HERE = "in this process"
#: A step of this width takes about 2 ms on one core.
_STEP_WIDTH = 384


def empty_call(rig: Rig) -> Iterator[Line]:
    """A method that does nothing, with torch and numpy loaded on both sides."""
    # Its settings and generator are then checked at every call, as torch's are.
    with contextlib.suppress(ImportError):
        import numpy.random  # noqa: F401

    repeats = rig.choose(400, 20)
    with rig.workers("gpud", "ray", "base") as workers:
        samples = rig.compare(
            15, lambda column: typical(repeats, workers[column].call, "empty"), "gpud ray base"
        )
    yield Line("Empty method call", samples, [faster_than_ray(10)], "multiprocessing pipe")


def training(rig: Rig, device: str = "cpu", width: int = 256) -> Iterator[Line]:
    """A perceptron with Adam, beside the same loop in the caller.

    First it trains for a quarter of a second in one call. Then a wider one, whose step takes about
    2 ms, has a call for each step: a tensor goes in, and the loss comes out as a float.
    """
    with gpud.learner(subjects.Trainer, device, width, device=device) as remote:
        trainers = {"gpud": remote, "base": subjects.Trainer(device, width)}
        for trainer in trainers.values():
            trainer.fit(rig.choose(20, 1))
        # As many as take a quarter of a second.
        steps = rig.choose(max(1, round(5 / timed(trainers["base"].fit, 20)[0])), 2)

        def in_one_call(column: str) -> float:
            return float(steps / timed(trainers[column].fit, steps)[0])

        samples = rig.compare(21, in_one_call, "gpud base")
    yield Line("Training", samples, [at_least(0.98)], _HERE, "steps/s")
    yield _step_by_step(rig, device, max(width, _STEP_WIDTH))


def _step_by_step(rig: Rig, device: str, width: int) -> Line:
    """Each call takes a batch as a tensor, and returns the loss."""
    batch, steps = torch.randn(64, width), rig.choose(100, 2)
    with gpud.learner(subjects.Trainer, device, width, device=device) as remote:
        trainers = {"gpud": remote, "base": subjects.Trainer(device, width)}
        for trainer in trainers.values():
            typical(rig.choose(20, 1), trainer.step, batch)
        samples = rig.compare(
            15, lambda c: 1 / typical(steps, trainers[c].step, batch), "gpud base"
        )
    return Line("Training, with a call for each step", samples, [at_least(0.9)], _HERE, "steps/s")
