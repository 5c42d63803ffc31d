"""The global random generators, which a call carries to the worker and back."""

from __future__ import annotations

import _random
import ctypes
import random
from typing import Any, Protocol

from gpud import _adapters


class Generator(Protocol):
    #: The module that must have been imported for it to exist.
    module: str

    def mark(self) -> object:
        """Differs whenever the state does. It is taken twice in every call, so it must be cheap."""

    def get(self) -> Any:
        """The state, in built-in types only."""

    def set(self, state: Any) -> None: ...

    def seed(self, seed: int) -> None: ...

    def draw(self) -> int: ...


class _Python:
    module = "random"
    _address = id(random.getstate.__self__) + object.__basicsize__  # type: ignore[attr-defined]
    _size = _random.Random.__basicsize__ - object.__basicsize__

    def mark(self) -> object:
        # getstate builds 625 integers, which costs more than the rest of a short call.
        return ctypes.string_at(self._address, self._size)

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


def generators() -> dict[str, Generator]:
    found = [_PYTHON, *filter(None, (adapter.generator() for adapter in _adapters.active()))]
    return {each.module: each for each in found}


class Stream:
    """One end's memory of the states that both ends last agreed on."""

    def __init__(self) -> None:
        self.marks: dict[str, object] = {}

    def news(self) -> dict[str, Any]:
        """The states that have changed since then."""
        states = {}
        for name, generator in generators().items():
            if (mark := generator.mark()) != self.marks.get(name):
                self.marks[name], states[name] = mark, generator.get()
        return states

    def adopt(self, name: str, state: Any) -> None:
        if (generator := generators().get(name)) is not None:
            generator.set(state)
            self.marks[name] = generator.mark()
