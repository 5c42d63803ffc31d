"""Carries the states of the global random generators to the worker and back with each call."""

from __future__ import annotations

import _random
import random
import sys
from typing import Any

from gpud import _adapters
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

    def news(self) -> dict[str, Any]:
        """The states that have changed since the two last agreed."""
        states = {}
        for name, generator in generators().items():
            if (mark := generator.mark()) != self.marks.get(name):
                self.marks[name], states[name] = mark, generator.get()
        return states

    def adopt(self, name: str, state: Any) -> None:
        if (generator := generators().get(name)) is not None:
            generator.set(state)
            self.marks[name] = generator.mark()
