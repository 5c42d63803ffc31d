"""Finds the loss of a batch: the one that the model returns, or the learner's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training import batches, conversion, formats, inference, losses, results
from gpud._training.data import Column
from gpud._training.learner import Learner
from gpud._training.nests import is_array


@dataclass
class Scored:
    loss: torch.Tensor
    examples: int
    outputs: Any
    targets: Any
    #: What says how much the batch counts for in a mean, and which answers are right.
    kind: losses.Loss


class Data(Protocol):
    """Examples with targets, from arrays or from a function."""

    title: str

    def in_order(self, check: Callable[[], None]) -> Iterator[Any]:
        """The batches for an evaluation. `check` may raise between them."""

    def score(self, batch: Any) -> Scored: ...

    def bad_value(self, batch: Any) -> str | None:
        """Where the batch has a value that is not finite, in words."""

    def digest(self) -> str:
        """The same for the same data in another call."""

    def set_aside(self) -> AbstractContextManager[object]:
        """Keeps the data out of a snapshot that is taken inside this block."""


def finite(data: Data, batch: Any, loss: torch.Tensor, when: str) -> float:
    """The loss as a number. If it is not finite, this raises and names the likely cause."""
    if math.isfinite(value := loss.item()):
        return value
    message = f"the loss is not finite ({value}) {when}"
    if where := data.bad_value(batch):
        hint = "drop or fill in such values; the learner is intact"
        raise InvalidRequest(f"{message}: {where}", hint)
    hint = "training has probably diverged: use a lower learning rate, or scale the inputs"
    raise DaemonError(message, hint)


class Scorer:
    def __init__(self, learner: Learner, title: str, inputs: str = "", targets: str = "") -> None:
        self._learner, self._title, self._floats = learner, title, learner.float_type
        splitter = batches.Splitter(learner.model, inputs, targets, learner.prefers_own_loss)
        self._runner = batches.Runner(learner.model, learner.device, splitter, title)
        #: Whether the model returns its own loss. The first batch shows.
        self.is_own: bool | None = None

    def score(self, batch: Any) -> Scored:
        with self._learner.autocast():
            call, outputs = self._runner.run(batch, needs_targets=True)
            examples = batches.count(call)
            if self.is_own is None:
                self.is_own = self._returns_loss(call, outputs, examples)
            if self.is_own:
                loss, outputs = results.own_loss(outputs), results.without_loss(outputs)
                if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                    message = "the model's own loss is not a tensor with one number"
                    raise InvalidRequest(message, "return the mean over the batch")
                return Scored(loss, examples, outputs, call.targets, losses.Own())
            kind = self._learner.loss
            outputs = results.without_loss(outputs) if call.has_targets else outputs
            outputs, targets = self._suit(kind.select(outputs), call.targets, examples)
            return Scored(kind(outputs, targets), examples, outputs, targets, kind)

    def _returns_loss(self, call: batches.Call, outputs: Any, examples: int) -> bool:
        if not self._learner.prefers_own_loss:
            return False
        is_informed = call.has_targets or call.targets is None
        # From a model that has not seen the targets, a number beside the outputs is a penalty at
        # best, and a lone one may be a single example's output.
        is_doubtful = isinstance(outputs, tuple | list) and not hasattr(outputs, "loss")
        is_doubtful |= isinstance(outputs, torch.Tensor) and examples == 1
        if results.own_loss(outputs) is not None and (is_informed or not is_doubtful):
            return True
        if call.has_targets:
            raise InvalidRequest(
                "the model takes the targets, and returned no loss",
                "return it, or create the learner with a loss, as with --loss cross-entropy",
            )
        return False

    def _suit(self, outputs: Any, targets: Any, examples: int) -> tuple[Any, Any]:
        """The outputs and targets as the loss takes them. A bad label never reaches a GPU."""
        learner = self._learner
        if targets is None:
            raise InvalidRequest(
                f"a batch of {self._title} has no targets, and the model returned no loss",
                'make each example a pair (input, target), or a dict with the key "labels"',
            )
        if not learner.loss.is_built_in:
            return outputs, self._runner.place(targets)
        if not is_array(targets):
            raise InvalidRequest(
                f"the targets of {self._title} are not numbers or tensors",
                "number any labels from 0, and make a tensor of a list of numbers",
            )
        if isinstance(outputs, torch.Tensor):
            outputs = inference.with_batch_axis(outputs, examples)
        array = formats.to_numpy(targets) if isinstance(targets, torch.Tensor) else targets
        column = Column(f"a batch of targets from {self._title}", array.reshape(array.shape or 1))
        setting = losses.Setting(outputs, self._floats, learner.device, lambda work: work())
        column, dtype = learner.loss.prepare(setting, column)
        targets = conversion.from_array(column.array)
        return outputs, targets.to(learner.device, dtype, non_blocking=True)
