"""Checks data against a learner, and feeds it in batches of the types that model and loss take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training import conversion, modes, randomness, trials
from gpud._training.data import Column
from gpud._training.learner import Learner
from gpud._training.losses import Setting
from gpud._wire import faults


class Inputs:
    def __init__(self, learner: Learner, column: Column) -> None:
        """Tries the model on two examples, in a way that changes nothing."""
        self.column, self._device = column, learner.device
        rows = torch.arange(min(2, len(column)))

        def outputs_for(dtype: torch.dtype) -> Any:
            with modes.evaluating(learner.model):
                return trials.attempt(
                    learner.model,
                    learner.device,
                    lambda: learner.forward(column.take(rows, dtype).to(learner.device)),
                )

        errors = []
        for self._dtype in _input_types(learner.float_type, column.dtype):
            self.sample = outputs_for(self._dtype)
            if not trials.failed(self.sample):
                break
            errors.append(faults.explain(self.sample))
        else:
            raise InvalidRequest(
                f"the model cannot take {column.title}, of shape {column.array.shape} "
                f"and type {column.array.dtype}: {errors[0]}",
                "check that the first axis counts examples, and that the rest suit the model",
            )
        column.check_conversion(self._dtype)
        saved = column.dtype
        is_widened = not saved.is_floating_point and saved != self._dtype
        if is_widened and trials.differ(outputs_for(self._dtype), outputs_for(saved)):
            one, other = conversion.name_of(saved), conversion.name_of(self._dtype)
            raise InvalidRequest(
                f"the model gives other outputs for {column.title} as {one} than as {other}",
                f"begin `forward` with the one that you mean: x = x.to(torch.{one}), "
                f"or x = x.to(torch.{other})",
            )

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        return self.column.take(rows, self._dtype).to(self._device)

    def in_order(self, batch_size: int, check: Callable[[], None]) -> Iterator[torch.Tensor]:
        """The rows of each batch. `check` may raise between them."""
        for at in range(0, len(self.column), batch_size):
            check()
            yield torch.arange(at, min(at + batch_size, len(self.column)))


class Examples:
    def __init__(self, learner: Learner, inputs: Column, targets: Column) -> None:
        self._learner, self._inputs = learner, Inputs(learner, inputs)

        def attempt(work: Callable[[], Any]) -> Any:
            with learner.autocast():
                return trials.attempt(learner.model, learner.device, work)

        setting = Setting(self._inputs.sample, learner.float_type, learner.device, attempt)
        self._targets, self._dtype = learner.loss.prepare(setting, targets)

    def __len__(self) -> int:
        return len(self._targets)

    def digest(self) -> str:
        """The same for the same examples, whichever handle they came in."""
        return (self._inputs.column.digest() + self._targets.digest()).hex()

    def take(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        targets = self._targets.take(rows, self._dtype).to(self._learner.device)
        return self._inputs.take(rows), targets

    def evaluate(self, batch_size: int, check: Callable[[], None]) -> dict[str, Any]:
        """The JSON form of `Metrics`."""
        learner, total, weights, right, answers = self._learner, 0.0, 0, 0, 0
        with randomness.preserved(learner.device), modes.evaluating(learner.model):
            for rows in self._inputs.in_order(batch_size, check):
                inputs, targets = self.take(rows)
                if not (weight := learner.loss.weight(targets)):
                    continue
                outputs, loss = learner.score(inputs, targets)
                total += self.finite(loss, rows, "in evaluation") * weight
                weights += weight
                if (hits := learner.loss.hits(outputs, targets)) is not None:
                    right, answers = right + int(hits.sum()), answers + hits.numel()
        if not weights:
            raise InvalidRequest(
                f"every label of {self._targets.title} is ignored", "give some labels"
            )
        accuracy = right / answers if answers else None
        return {"loss": total / weights, "accuracy": accuracy, "examples": len(self)}

    def finite(self, loss: torch.Tensor, rows: torch.Tensor, when: str) -> float:
        """The loss as a number. If it is not finite, this raises and names the likely cause."""
        if math.isfinite(value := loss.item()):
            return value
        message = f"the loss is not finite ({value}) {when}"
        for column in (self._inputs.column, self._targets):
            for row in rows.tolist():
                values = np.ravel(column.array[row])
                if len(bad := values[~np.isfinite(values)]):
                    message += f": {column.title} has {bad[0]} in row {row}"
                    raise InvalidRequest(
                        message, "drop or fill in such values; the learner is intact"
                    )
        hint = "training has probably diverged: use a lower learning rate, or scale the inputs"
        raise DaemonError(message, hint)


def _input_types(floats: torch.dtype, saved: torch.dtype) -> list[torch.dtype]:
    """The types to try, in order. Floats that could change a value come last."""
    order = [floats] if conversion.holds(floats, saved) else []
    if saved.is_floating_point:
        order += [saved]
    else:
        # Arithmetic on narrow integers wraps around, but `~` is another operation for booleans.
        order += [saved, torch.int64] if saved == torch.bool else [torch.int64, saved]
    return list(dict.fromkeys([*order, floats]))
