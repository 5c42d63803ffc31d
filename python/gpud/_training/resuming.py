"""Goes through a function's data as a plain loop would, and finds the place again in a later call.

No iterator outlives a call, since none could be parked or put in a file. The learner keeps a
bookmark instead: the states of the generators when the epoch began and when training stopped, how
many batches lie between, and a digest of the batch that was next. A later call begins the epoch
again from the first states, passes over those batches, takes on the second states, and goes on
only if the same batch is next. A batch on which training failed may have been mended since, so then
an earlier one is the witness.

A seed for each batch would make this cheap, but the weights would no longer be a plain loop's.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from gpud._system.errors import DaemonError
from gpud._training import batches, generators
from gpud._training.learner import Learner
from gpud._training.loaded import Loaded
from gpud._training.order import abandon_epoch

_END = object()


class LoaderOrder:
    def __init__(
        self, learner: Learner, data: Loaded, restarts: bool, check: Callable[[], None]
    ) -> None:
        self._learner, self._data, self._loader, self._check = learner, data, data.loader, check
        self._begin_afresh()
        mark = None if restarts else learner.bookmark
        if mark is None or not self._go_on_from(mark):
            abandon_epoch(learner)
        learner.place.examples, whole = 0, self._loader.length
        self.lengths = None if whole is None else (max(whole - self._taken, 1), whole)

    def _begin_afresh(self) -> None:
        #: The present epoch's batches, once it has begun, and how many have been trained on.
        self._batches: Iterator[Any] | None = None
        self._taken = 0
        #: Whether the loader has been through an earlier epoch.
        self._is_used = False
        #: The states and the first batch's digest with which it began its first epoch.
        self._first: dict[str, Any] | None = None
        self._start = self._now = self._states()
        #: How many batches the present step has had.
        self._in_hand = 0
        #: `_taken`, `_now` and `_next` as they were a step ago in this epoch.
        self._earlier: tuple[int, list[Any], Any] | None = None

    def _states(self) -> list[Any]:
        return generators.states(self._loader.generators)

    def _restore(self, states: list[Any]) -> None:
        generators.restore(self._loader.generators, states)

    def _go_on_from(self, mark: dict[str, Any]) -> bool:
        """False for other data. Raises if it is the same data, and cannot go on exactly."""
        loader, shared = self._loader, len(generators.GLOBAL)
        present = generators.states(generators.GLOBAL)
        is_alike = mark["shape"] == loader.shape and (
            mark["witness"] or mark["call"] == loader.call
        )
        if is_alike and self._reaches(mark):
            return True
        is_same = mark["code"] == loader.code
        # Between epochs, data that has changed or never repeats itself has no place to lose.
        if is_same and (mark["taken"] or (is_alike and self._repeats(mark["first"]))):
            raise DaemonError(
                f"training cannot go on exactly: {loader.title} does not give the batch that was "
                f"next after step {self._learner.place.step}",
                "use the same batch size, workers and files as before. A state that the data "
                "keeps itself, or in persistent workers, cannot be brought back. "
                "--restart begins a new epoch",
            )
        if is_alike:
            self._data.make()
            own = mark["now"][shared:] if is_same else self._states()[shared:]
            self._restore([*present, *own])
            self._begin_afresh()
        return False

    def _reaches(self, mark: dict[str, Any]) -> bool:
        self._taken, self._is_used, self._first = mark["taken"], mark["is_used"], mark["first"]
        if self._is_used and self._loader.is_persistent:
            # Only its first epoch starts the processes, and draws their seed.
            next(self._loader.batches(), None)
        self._start = mark["start"]
        self._restore(self._start)
        witness = mark["witness"] or {"taken": 0, "states": mark["start"], "digest": None}
        self._batches = self._loader.batches(skip=witness["taken"])
        self._pass_over(witness["taken"])
        self._restore(witness["states"])
        self._load_next()
        if isinstance(self._next, Exception):
            raise self._next
        if self._next is _END or witness["digest"] not in (None, batches.digest(self._next)):
            return False
        if witness["taken"] < self._taken:
            self._pass_over(self._taken - witness["taken"] - 1)
            self._restore(mark["now"])
            self._load_next()
        return self._next is not _END

    def _pass_over(self, count: int) -> None:
        for _ in itertools.islice(self._batches or (), count):
            self._check()

    def _repeats(self, first: dict[str, Any] | None) -> bool:
        """Whether the data, made anew, begins as it first did."""
        if first is None:
            return False
        self._data.make()
        self._restore(first["start"])
        return bool(batches.digest(next(self._loader.batches(), None)) == first["next"])

    def _load_next(self) -> None:
        """Loads one batch ahead, which shows where an epoch ends. Its error waits for its turn."""
        self._now = self._states()
        try:
            self._next = next(self._batches or iter(()), _END)
        except Exception as error:
            self._next = error

    def _begin_epoch(self) -> None:
        self._batches = self._loader.batches()
        self._load_next()
        self._start = self._now
        if self._next is _END:
            self._next = self._loader.no_examples()
        if not (self._is_used or isinstance(self._next, Exception)):
            self._first = {
                "start": generators.plain(self._start),
                "next": batches.digest(self._next),
            }

    def take(self, count: int) -> Iterator[Any]:
        if self._batches is None:
            self._begin_epoch()
        if isinstance(self._next, Exception):
            raise self._next
        # A model may change its input in place, and the batch can then witness nothing.
        self._writes = batches.writes(self._next)
        rest = itertools.islice(self._batches or (), count - 1)
        for number, batch in enumerate(itertools.chain([self._next], rest), 1):
            self._in_hand = number
            yield batch

    def advance(self) -> bool:
        is_intact = batches.writes(self._next) == self._writes
        self._earlier = (self._taken, self._now, self._next) if is_intact else None
        self._taken, self._in_hand = self._taken + self._in_hand, 0
        self._load_next()
        return self._next is _END

    def end_epoch(self) -> None:
        self._batches, self._earlier, self._taken, self._is_used = None, None, 0, True
        self._learner.place.end_epoch()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if self._batches is None:
            self._begin_epoch()
        ahead = self._states()
        self.close()
        try:
            yield
        finally:
            self._restore(ahead)

    def close(self) -> None:
        if self._batches is None:
            self._begin_epoch()
        self._restore(self._now)
        self._learner.bookmark = {
            "call": self._loader.call,
            "code": self._loader.code,
            "shape": self._loader.shape,
            "first": self._first,
            "is_used": self._is_used,
            "start": generators.plain(self._start),
            "taken": self._taken,
            "now": generators.plain(self._now),
            "witness": self._witness(),
        }

    def _witness(self) -> dict[str, Any] | None:
        has_failed = self._in_hand or isinstance(self._next, Exception)
        if not (place := self._earlier if has_failed else (self._taken, self._now, self._next)):
            return None
        taken, states, batch = place
        return {"taken": taken, "states": generators.plain(states), "digest": batches.digest(batch)}
