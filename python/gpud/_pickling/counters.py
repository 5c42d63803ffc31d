"""Reads an `itertools.count`, which Python 3.14 cannot pickle."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable
from typing import Any

from gpud._pickling.way import Way


def start_and_step(counter: Any) -> tuple[Any, Any]:
    """It holds its step, and its next number too unless that is a machine's integer."""
    held = [each for each in gc.get_referents(counter) if not isinstance(each, type)]
    if len(held) == 2:
        return held[0], held[1]
    return int(repr(counter).partition("(")[2].rstrip(")")), 1


def reduce(counter: Any) -> tuple[Any, ...]:
    return itertools.count, start_and_step(counter)


WAYS: dict[type, Callable[[Any], Way | None]] = {
    itertools.count: lambda each: Way(reduce(each)) if type(each) is itertools.count else None
}
