"""Checks data against a learner, and feeds it in batches of the types that model and loss take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpud._system.errors import DaemonError, Error, InvalidRequest
from gpud._system.out_of_memory import is_out_of_memory
from gpud._training import inference, randomness
from gpud._training.data import Column
from gpud._training.learner import Learner
from gpud._wire import faults


class Inputs:
    def __init__(self, learner: Learner, column: Column) -> None:
        """Tries the model on two examples, in a way that changes nothing."""
        self.column, self._device = column, learner.device
        errors = []
        for self._dtype in _input_types(learner, column):
            try:
                # A lazy layer draws its first weights here, as it would in a plain loop.
                is_lazy = any(map(torch.nn.parameter.is_lazy, learner.model.parameters()))
                state = randomness.save(learner.device)
                with inference.evaluating(learner.model):
                    self.sample = learner.forward(self.take(torch.arange(min(2, len(column)))))
                if not is_lazy:
                    randomness.restore(state, learner.device)
                return
            except Exception as error:
                if isinstance(error, Error) or is_out_of_memory(error):
                    raise
                errors.append(faults.explain(error))
        raise InvalidRequest(
            f"the model cannot take {column.title}, of shape {column.array.shape} "
            f"and type {column.array.dtype}: {errors[0]}",
            "check that the first axis counts examples, and that the rest suit the model",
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
        self._targets, are_integers = learner.loss.prepare(self._inputs.sample, targets)
        self._dtype = torch.int64 if are_integers else learner.float_type

    def __len__(self) -> int:
        return len(self._targets)

    def take(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        targets = self._targets.take(rows, self._dtype).to(self._learner.device)
        return self._inputs.take(rows), targets

    def evaluate(self, batch_size: int, check: Callable[[], None]) -> dict[str, Any]:
        """The JSON form of `Metrics`."""
        learner, total, weights, right, answers = self._learner, 0.0, 0, 0, 0
        with randomness.preserved(learner.device), inference.evaluating(learner.model):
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


def _input_types(learner: Learner, column: Column) -> list[torch.dtype]:
    """The dtypes to try, in order. Integers are probably indices if the model has an embedding."""
    if column.array.dtype.kind == "f":
        return [learner.float_type]
    lookups = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    if any(isinstance(module, lookups) for module in learner.model.modules()):
        return [torch.int64, learner.float_type]
    return [learner.float_type, torch.int64]
