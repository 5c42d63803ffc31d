"""Carries the states of the global random generators to the worker and back with each call."""

from __future__ import annotations

import _random
import os
import random
import sys
from collections.abc import Callable
from typing import Any

from gpud import _adapters
from gpud._adapters import twister
from gpud._adapters.protocols import Generator
from gpud._system import memory


class _Python:
    module = "random"
    _shared: Any = random.getstate.__self__  # type: ignore[attr-defined]
    _fields = memory.fields_of(_shared, _random.Random)

    def mark(self) -> object:
        # getstate builds 625 integers, which costs more than the rest of a short call.
        # Normal numbers are made in pairs, and drawing the second changes only `gauss_next`.
        return self._fields.tobytes(), self._shared.gauss_next

    def get(self) -> Any:
        return random.getstate()

    def set(self, state: Any) -> None:
        random.setstate(state)

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def draw(self) -> int:
        return random.getrandbits(32)

    def place(self) -> object:
        return self._fields[:4].tobytes()

    def divert(self) -> Callable[[], None]:
        # The words follow their index, which is a C int.
        undo_words = twister.divert(self._fields[4 : 4 + twister.STATE_BYTES])
        normal, self._shared.gauss_next = self._shared.gauss_next, None

        def undo() -> None:
            undo_words()
            self._shared.gauss_next = normal

        return undo

    def set_on_device(self, state: Any) -> None:
        pass


_PYTHON: Generator = _Python()
#: The modules of all generators, whether or not they have been imported.
MODULES = ("random", "numpy.random", "torch")


#: A cache: the active adapters, the number of modules, and the generators found for those.
_found: tuple[object, int, dict[str, Generator]] = (None, 0, {})


def generators() -> dict[str, Generator]:
    global _found
    adapters, modules = _adapters.active(), len(sys.modules)
    before, modules_before, found = _found
    if adapters is not before or modules != modules_before:
        every = [_PYTHON, *filter(None, (adapter.generator() for adapter in adapters))]
        found = {each.module: each for each in every}
        _found = adapters, modules, found
    return found


class Stream:
    """Tracks the generator states that the client and the worker last had in common."""

    def __init__(self) -> None:
        self.marks: dict[str, object] = {}
        #: For each generator that is diverted: its mark just afterwards, and what switches it back.
        self._diverted: dict[str, tuple[object, Callable[[], None]]] = {}

    def news(self) -> dict[str, Any]:
        """The states that have changed since the two last agreed."""
        states = {}
        for name, generator in generators().items():
            if (mark := generator.mark()) != self.marks.get(name):
                self.marks[name], states[name] = mark, generator.get()
        return states

    def divert(self) -> dict[str, int]:
        """After `news`: keeps this process from drawing the numbers that the worker will.

        Returns seeds for the worker, for those generators that another thread has drawn from since.
        """
        seeds = {}
        for name, generator in generators().items():
            place = generator.place()
            if is_diverted := generator.mark() == self.marks.get(name):
                undo = generator.divert()
                self._diverted[name] = generator.mark(), undo
            # A thread may also have drawn between the check and the diversion.
            if not is_diverted or generator.place() != place:
                seeds[name] = int.from_bytes(os.urandom(7), "little")
                self._diverted[name] = None, lambda: None
        return seeds

    def rejoin(self) -> None:
        """Switches back the generators that no thread has used. The others go on as they are."""
        while self._diverted:
            name, (mark, undo) = self._diverted.popitem()
            if generators()[name].mark() == mark:
                undo()
            else:
                self.marks.pop(name, None)

    def follow(self, news: dict[str, Any]) -> None:
        """In a worker: takes the "states" and "seeds" that a callback has left."""
        for name, state in news.get("states", {}).items():
            self.adopt(name, state)
        for name in generators().keys() & news.get("seeds", {}):
            generators()[name].seed(news["seeds"][name])

    def adopt(self, name: str, state: Any) -> None:
        if (generator := generators().get(name)) is None:
            return
        if name in self._diverted and generator.mark() != self._diverted[name][0]:
            # Another thread has drawn, and may have set a seed that it counts on.
            generator.set_on_device(state)
            return
        self._diverted.pop(name, None)
        generator.set(state)
        self.marks[name] = generator.mark()
