"""Describes how to make an object again, for a snapshot or for another process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class Way(NamedTuple):
    #: A function and its arguments, which make the object. None leaves that to pickle.
    make: tuple[Any, tuple[Any, ...]] | None
    #: A function, and the arguments with which it fills the object, which is passed first.
    fill: tuple[Any, ...] | None = None
    #: What filling it will hash.
    keys: Sequence[Any] = ()
    #: Whether to fill it before the rest of its cycle, as code is, which the rest may run.
    is_first: bool = False
    #: Whether it keeps the object's real state, so that what comes back can be compared with it.
    is_exact: bool = False
    #: Whether at least its class can be.
    keeps_class: bool = False


class Optional:
    """A value that is kept if it can be. It loads as a tuple of the value, or as ()."""

    def __init__(self, value: object, is_limited: bool = False) -> None:
        self.value = value
        #: Whether a class has chosen to drop it, so that it is not sent if it is large.
        self.is_limited = is_limited


def kept(*value: Any) -> tuple[Any, ...]:
    return value
