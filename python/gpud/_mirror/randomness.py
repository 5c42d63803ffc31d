"""The global random generators, which a call carries to the worker and back."""

from __future__ import annotations

import _random
import random
import sys
from typing import Any, Protocol

from gpud import _adapters
from gpud._wire import memory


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


#: The generators, after what they depend on: the active adapters and the number of modules.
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
