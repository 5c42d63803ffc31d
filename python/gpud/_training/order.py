"""Goes through the epochs of training data, from where the learner last stopped.

`RowOrder` does so for arrays. `resuming.LoaderOrder` does for data from a function.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from gpud._system.errors import InvalidRequest
from gpud._training.feed import Examples
from gpud._training.learner import Learner


class Order(Protocol):
    #: How many batches the present epoch has left and a whole one has, if that is known.
    lengths: tuple[int, int] | None

    def take(self, count: int) -> Iterator[Any]:
        """The next batches: this many, or the rest of the epoch."""

    def advance(self) -> bool:
        """Moves past those, once they have been trained on. True if they ended the epoch."""

    def end_epoch(self) -> None: ...

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Inside this block, the learner and the generators hold all that is needed to go on."""

    def close(self) -> None:
        """The same for good."""


class RowOrder:
    def __init__(
        self, learner: Learner, data: Examples, request: Mapping[str, Any], restarts: bool
    ) -> None:
        self._learner, self._data, place = learner, data, learner.place
        self._smallest = data.batch_size if request["drop_last"] else 1
        if not self._batches_after(0):
            raise InvalidRequest(
                f"there are {len(data)} examples, fewer than one whole batch of {data.batch_size}",
                "use a smaller batch size, or do not drop the last batch",
            )
        shuffle = request["shuffle"] is not False
        is_same = not restarts and (place.examples, place.shuffle) == (len(data), shuffle)
        if place.seen and is_same and place.data is not None:
            is_same = place.data == data.digest()
        if not (is_same and self._batches_after(place.seen)):
            abandon_epoch(learner)
        place.examples, place.shuffle, learner.bookmark = len(data), shuffle, None
        self.lengths: tuple[int, int] | None = (
            self._batches_after(place.seen),
            self._batches_after(0),
        )
        self._rows, self._shuffler = _draw(learner)

    def _batches_after(self, seen: int) -> int:
        return (len(self._data) - seen - self._smallest) // self._data.batch_size + 1

    def take(self, count: int) -> Iterator[torch.Tensor]:
        seen, size = self._learner.place.seen, self._data.batch_size
        for number in range(min(count, self._batches_after(seen))):
            yield self._rows[seen + number * size : seen + (number + 1) * size]

    def advance(self) -> bool:
        return not self._batches_after(self._learner.place.seen)

    def end_epoch(self) -> None:
        self._learner.shuffler = self._shuffler
        self._learner.place.end_epoch()
        self._rows, self._shuffler = _draw(self._learner)

    def paused(self) -> contextlib.AbstractContextManager[object]:
        self.close()
        return contextlib.nullcontext()

    def close(self) -> None:
        # Only an unfinished epoch needs the digest, which takes a pass over all of the data.
        if self._learner.place.seen:
            self._learner.place.data = self._data.digest()


def abandon_epoch(learner: Learner) -> None:
    if learner.place.seen:
        learner.shuffler = _draw(learner)[1]
        learner.place.end_epoch()


def _draw(learner: Learner) -> tuple[torch.Tensor, torch.Tensor]:
    """The present epoch's rows, and the state from which the next epoch's are drawn."""
    if not learner.place.shuffle:
        return torch.arange(learner.place.examples), learner.shuffler
    generator = torch.Generator()
    generator.set_state(learner.shuffler)
    return torch.randperm(learner.place.examples, generator=generator), generator.get_state()
