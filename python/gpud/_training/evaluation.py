"""Evaluates a learner: its mean loss, its accuracy, and metrics from its source."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gpud._system.errors import InvalidRequest
from gpud._training import inference, modes, randomness, results, scoring, source
from gpud._training.learner import Learner
from gpud._training.nests import map_leaves


class Evaluation:
    def __init__(
        self,
        learner: Learner,
        data: scoring.Data,
        metrics: Sequence[str],
        check: Callable[[], None],
    ) -> None:
        self._learner, self.data, self._check = learner, data, check
        with randomness.preserved(learner.device):
            self._metrics = source.metrics(learner.source, metrics)

    @contextlib.contextmanager
    def _batches(self) -> Iterator[Iterator[Any]]:
        learner = self._learner
        with randomness.preserved(learner.device), modes.evaluating(learner.model):
            yield self.data.in_order(self._check)

    def try_one_batch(self) -> bool:
        """Raises if it cannot be scored. Returns whether it has an accuracy."""
        with self._batches() as batches:
            scored = self.data.score(next(batches))
            return scored.kind.hits(scored.outputs, scored.targets) is not None

    def run(self) -> dict[str, Any]:
        """The JSON form of `Metrics`."""
        total, weights, right, answers, examples = 0.0, 0, 0, 0, 0
        outputs, targets = inference.Joiner(None), inference.Joiner(None)
        with self._batches() as batches:
            for batch in batches:
                scored = self.data.score(batch)
                examples += scored.examples
                if self._metrics:
                    outputs.add(results.logits(scored.outputs), scored.examples)
                    if scored.targets is not None:
                        targets.add(scored.targets, scored.examples)
                if weight := scored.kind.weight(scored.targets, scored.examples):
                    total += scoring.finite(self.data, batch, scored.loss, "in evaluation") * weight
                    weights += weight
                if (hits := scored.kind.hits(scored.outputs, scored.targets)) is not None:
                    right, answers = right + int(hits.sum()), answers + hits.numel()
                # Free it now, or the next batch would need memory beside it.
                del scored
            metrics = self._measure(outputs.whole(False), targets.whole(False))
        if not weights:
            raise InvalidRequest(f"every label of {self.data.title} is ignored", "give some labels")
        accuracy = right / answers if answers else None
        found = {"loss": total / weights, "accuracy": accuracy, "examples": examples}
        return found | {"metrics": metrics}

    def _measure(self, outputs: Any, targets: Any) -> dict[str, float]:
        found = {}
        for name, function in self._metrics.items():
            value = function(*map_leaves(_for_metric, (outputs, targets)))
            try:
                found[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                message = f"the metric {name}() returned {type(value).__name__}, not one number"
                raise InvalidRequest(message, "return one number for all examples") from None
        return {name: value for name, value in found.items() if math.isfinite(value)}


def _for_metric(value: Any) -> Any:
    """numpy, and so scikit-learn, has no bfloat16."""
    is_narrow = isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16
    return value.float() if is_narrow else value
