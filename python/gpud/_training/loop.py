"""Runs the training loop. A step that fails changes no weight, and the next call repeats it."""

from __future__ import annotations

import time
from typing import Any

import torch

from gpud._runtime import recovery
from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training.buffers import Backup
from gpud._training.feed import Examples
from gpud._training.learner import Learner
from gpud._wire.job import Job


def train(
    learner: Learner, job: Job, data: Examples, validation: Examples | None, batch_size: int
) -> None:
    place = learner.place
    step = place.step
    try:
        _train(learner, job, data, validation, batch_size)
    finally:
        # Only an unfinished epoch needs the digest, which takes a pass over all of the data.
        if place.seen and place.step != step:
            place.data = data.digest()


def _train(
    learner: Learner, job: Job, data: Examples, validation: Examples | None, batch_size: int
) -> None:
    stepper, place, request = _Stepper(learner), learner.place, job.request
    shuffle = request["shuffle"] is not False
    smallest = batch_size if request["drop_last"] else 1

    def steps_after(seen: int) -> int:
        return (len(data) - seen - smallest) // batch_size + 1

    def note_data() -> None:
        place.data = place.data or (data.digest() if place.seen else None)

    if not steps_after(0):
        message = f"there are {len(data)} examples, fewer than one whole batch of {batch_size}"
        raise InvalidRequest(message, "use a smaller batch size, or do not drop the last batch")
    is_same = (place.examples, place.shuffle) == (len(data), shuffle)
    if place.seen and is_same and place.data is not None:
        is_same = place.data == data.digest()
    if place.seen and not (is_same and steps_after(place.seen)):
        _end_epoch(learner, _draw_order(learner)[1])
    place.examples, place.shuffle = len(data), shuffle
    rest, whole = steps_after(place.seen), steps_after(0)
    total = request["steps"] or rest + ((request["epochs"] or 1) - 1) * whole

    order, shuffler = _draw_order(learner)
    began, validating, examples = time.perf_counter(), 0.0, 0
    for done in range(1, total + 1):
        job.check()
        rows = order[place.seen : place.seen + batch_size]
        loss = stepper.step(data, rows)
        place.step += 1
        place.seen += len(rows)
        place.loss_sum += loss * len(rows)
        examples += len(rows)
        seconds = time.perf_counter() - began
        progress: dict[str, Any] = {
            "step": place.step,
            "epoch": place.epochs + 1,
            "loss": loss,
            "examples_per_second": examples / (seconds - validating),
            "steps_done": done,
            "steps_total": total,
            "seconds": seconds,
        }
        if ends_epoch := not steps_after(place.seen):
            progress["epoch_loss"] = place.loss_sum / place.seen
            _end_epoch(learner, shuffler)
            order, shuffler = _draw_order(learner)
        if validation is not None and (ends_epoch or done == total):
            progress["validation"] = validation.evaluate(batch_size, job.check)
            validating += time.perf_counter() - began - seconds
        job.report(progress)
        if recovery.schedule is not None:
            recovery.schedule.after_step(note_data)


def _draw_order(learner: Learner) -> tuple[torch.Tensor, torch.Tensor]:
    """The present epoch's rows, and the state from which the next epoch's are drawn."""
    if not learner.place.shuffle:
        return torch.arange(learner.place.examples), learner.shuffler
    generator = torch.Generator()
    generator.set_state(learner.shuffler)
    return torch.randperm(learner.place.examples, generator=generator), generator.get_state()


def _end_epoch(learner: Learner, shuffler: torch.Tensor) -> None:
    learner.shuffler = shuffler
    learner.place.epochs += 1
    learner.place.seen, learner.place.loss_sum, learner.place.data = 0, 0.0, None


class _Stepper:
    def __init__(self, learner: Learner) -> None:
        if learner.optimizer is None:
            message = "the model has no parameters to train"
            raise DaemonError(message, "give it some that require gradients")
        self._learner, self._optimizer = learner, learner.optimizer
        self._backup = Backup(learner.model)

    def step(self, data: Examples, rows: torch.Tensor) -> float:
        learner, scaler = self._learner, self._learner.scaler
        self._backup.save()
        try:
            _, loss = learner.score(*data.take(rows))
            (scaler.scale(loss) if scaler else loss).backward()  # type: ignore[no-untyped-call,unused-ignore]
            # Read the loss only now, so that the GPU runs the backward pass during the wait.
            value = data.finite(loss, rows, f"at step {learner.place.step + 1}")
            if scaler:
                scaler.step(self._optimizer)
                scaler.update()
            else:
                self._optimizer.step()
            return value
        except BaseException as error:
            self._backup.restore()
            if len(rows) == 1 and "more than 1 value per channel" in str(error):
                message = "batch normalisation cannot train on a batch of one example"
                hint = (
                    "leave out each epoch's last batch, as with --drop-last, or use larger batches"
                )
                raise InvalidRequest(message, hint) from error
            raise
        finally:
            self._optimizer.zero_grad()
