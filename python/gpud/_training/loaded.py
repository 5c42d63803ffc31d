"""Feeds a learner the data that a function has made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from gpud._training import batches, generators, loading, results
from gpud._training.learner import Learner
from gpud._training.nests import walk
from gpud._training.scoring import Scored, Scorer


class Loaded:
    def __init__(
        self, learner: Learner, loader: loading.Loader, data: Mapping[str, Any], is_first: bool
    ) -> None:
        """If `is_first`, the function's random draws count, as those before a plain loop do."""
        self._learner, self.loader, self.title = learner, loader, loader.title
        self._names = data["inputs"], data["targets"]
        self._scorer = Scorer(learner, self.title, *self._names)
        self.make(is_first)

    def make(self, is_first: bool = False) -> None:
        learner = self._learner
        if learner.origin is None:
            learner.origin = generators.plain(generators.states(generators.GLOBAL))
        with loading.from_origin(learner.origin, learner.device, is_first):
            self.loader.make()

    def in_order(self, check: Callable[[], None]) -> Iterator[Any]:
        is_empty = True
        for batch in self.loader.batches():
            check()
            is_empty = False
            yield batch
        if is_empty:
            raise self.loader.no_examples()

    def score(self, batch: Any) -> Scored:
        return self._scorer.score(batch)

    def outputs(self, check: Callable[[], None]) -> Iterator[tuple[Any, int]]:
        """The model's outputs for each batch, and how many examples that has."""
        learner = self._learner
        splitter = batches.Splitter(learner.model, *self._names, offers_targets=False)
        runner = batches.Runner(learner.model, learner.device, splitter, self.title)
        for batch in self.in_order(check):
            with learner.autocast():
                call, outputs = runner.run(batch, needs_targets=False)
            yield (
                results.without_loss(outputs) if call.has_targets else outputs,
                batches.count(call),
            )
            del outputs

    def bad_value(self, batch: Any) -> str | None:
        for place, leaf in walk(batch):
            if hasattr(leaf, "isfinite") and not leaf.is_sparse and not leaf.isfinite().all():
                where = "".join(f"[{key!r}]" for key in place)
                return f"batch{where} of {self.title} has {leaf[~leaf.isfinite()][0].item()}"
        return None

    def set_aside(self) -> AbstractContextManager[object]:
        return self.loader.set_aside()

    def digest(self) -> str:
        return self.loader.call
