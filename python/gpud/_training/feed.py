"""Checks arrays against a learner, and feeds them in batches of the types that it takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from gpud._system.errors import InvalidRequest
from gpud._training import conversion, modes, trials
from gpud._training.data import Column
from gpud._training.learner import Learner
from gpud._training.losses import Setting
from gpud._training.scoring import Scored, Scorer
from gpud._wire import faults


class Inputs:
    def __init__(
        self, learner: Learner, column: Column, forward: Callable[[torch.Tensor], Any]
    ) -> None:
        """Tries the model on two examples, in a way that changes nothing."""
        self.column, self._device = column, learner.device
        rows = torch.arange(min(2, len(column)))

        def outputs_for(dtype: torch.dtype) -> Any:
            with modes.evaluating(learner.model):
                return trials.attempt(
                    learner.model,
                    learner.device,
                    lambda: forward(column.take(rows, dtype).to(learner.device)),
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
    """Arrays of inputs and targets. A batch is the numbers of its rows."""

    def __init__(self, learner: Learner, inputs: Column, targets: Column, batch_size: int) -> None:
        self._learner, self.title, self.batch_size = learner, targets.title, batch_size
        #: Set if the model returns its own loss.
        self._scorer: Scorer | None = None
        try:
            self._inputs = Inputs(learner, inputs, learner.forward)
        except InvalidRequest:
            if self._try_own_loss(inputs, targets):
                return
            raise
        sample = self._inputs.sample
        if not isinstance(sample, torch.Tensor) and self._try_own_loss(inputs, targets):
            return

        def attempt(work: Callable[[], Any]) -> Any:
            with learner.autocast():
                return trials.attempt(learner.model, learner.device, work)

        setting = Setting(learner.loss.select(sample), learner.float_type, learner.device, attempt)
        self._targets, self._dtype = learner.loss.prepare(setting, targets)

    def _try_own_loss(self, inputs: Column, targets: Column) -> bool:
        learner = self._learner
        if not learner.prefers_own_loss:
            return False
        dtype = learner.float_type if targets.dtype.is_floating_point else torch.int64
        scorer, first = Scorer(learner, inputs.title), torch.arange(min(2, len(targets)))
        try:
            tried = Inputs(
                learner, inputs, lambda x: scorer.score((x, targets.take(first, dtype))).loss
            )
        except InvalidRequest:
            return False
        if scorer.is_own:
            targets.check_conversion(dtype)
            self._inputs, self._targets, self._dtype, self._scorer = tried, targets, dtype, scorer
        return bool(scorer.is_own)

    def __len__(self) -> int:
        return len(self._targets)

    def digest(self) -> str:
        """The same for the same examples, whichever handle they came in."""
        return (self._inputs.column.digest() + self._targets.digest()).hex()

    def set_aside(self) -> AbstractContextManager[object]:
        return nullcontext()

    def in_order(self, check: Callable[[], None]) -> Iterator[torch.Tensor]:
        return self._inputs.in_order(self.batch_size, check)

    def score(self, batch: torch.Tensor) -> Scored:
        learner = self._learner
        targets = self._targets.take(batch, self._dtype).to(learner.device)
        if self._scorer:
            return self._scorer.score((self._inputs.take(batch), targets))
        outputs, loss = learner.score(self._inputs.take(batch), targets)
        return Scored(loss, len(batch), outputs, targets, learner.loss)

    def bad_value(self, batch: torch.Tensor) -> str | None:
        for column in (self._inputs.column, self._targets):
            for row in batch.tolist():
                values = np.ravel(column.array[row])
                if len(bad := values[~np.isfinite(values)]):
                    return f"{column.title} has {bad[0]} in row {row}"
        return None


def _input_types(floats: torch.dtype, saved: torch.dtype) -> list[torch.dtype]:
    """The types to try, in order. Floats that could change a value come last."""
    order = [floats] if conversion.holds(floats, saved) else []
    if saved.is_floating_point:
        order += [saved]
    else:
        # Arithmetic on narrow integers wraps around, but `~` is another operation for booleans.
        order += [saved, torch.int64] if saved == torch.bool else [torch.int64, saved]
    return list(dict.fromkeys([*order, floats]))
