"""Stands, in a worker, for a generator in one of the caller's modules, which cannot be copied."""

from __future__ import annotations

import types
from collections.abc import Callable, Generator
from typing import Any

from gpud._mirror import own_modules, packed_edits, variables
from gpud._mirror.variables import Path
from gpud._pickling import lending
from gpud._system import sources
from gpud._system.errors import TransferError

#: In a worker: gives what runs a function in the client that is calling, if one is.
find_caller: Callable[[], Callable[..., Any] | None] = lambda: None  # noqa: E731


class Relay(Generator[Any, Any, Any]):
    def __init__(self, module: str, path: Path, own: Any = None) -> None:
        """`own` is what the worker's import has made. It serves the imports that are repeated."""
        self._place, self._own = (module, path), own

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.GeneratorType

    def send(self, value: Any) -> Any:
        return self._advance("send", value)

    def throw(self, error: Any, value: Any = None, _: Any = None) -> Any:
        return self._advance("throw", value or error)

    def _advance(self, method: str, argument: object) -> Any:
        if self._own is not None and sources.repeating.modules is not None:
            return getattr(_as_generator(self._own), method)(argument)
        if (ask := find_caller()) is None:
            raise TransferError(
                f"{variables.name_of(*self._place)} is in the caller, which is not calling",
                "make the generator or the iterator in the function that uses it",
            )
        is_last, value = ask(_advance, self._place, method, argument)
        if is_last:
            raise StopIteration(value)
        return value

    def _gpud_reduce_(self, pickler: object) -> Any:
        return _revive, self._place


def _revive(module: str, path: Path) -> object:
    is_caller = module in own_modules.known
    return packed_edits.find((module, path)) if is_caller else Relay(module, path)


def _advance(place: tuple[str, Path], method: str, argument: Any) -> object:
    return lending._advance(_as_generator(packed_edits.find(place)), method, argument)


def _as_generator(iterator: Any) -> Any:
    return iterator if hasattr(iterator, "send") else (each for each in iterator)
