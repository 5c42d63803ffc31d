"""Finds how far a suspended generator has gone through a list.

From Python 3.15 a loop or a `yield from` over a list makes no iterator. The generator's stack has
the list itself, and after it the next index, which is no object and so is read from memory.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from gpud._system import memory

#: A word of the stack has a tag in its lowest bits. All are set for an index.
_TAG_BITS, _TAG = 2, 0b11


def rest(generator: Any, items: list[Any]) -> Iterator[Any]:
    """What the generator has yet to take from a list that only its stack holds."""
    if not _is_readable() or (index := _next_index(generator, items)) is None:
        raise TypeError("this Python hides how far it has gone")
    return iter(items[index:])


def _next_index(generator: Any, items: list[Any]) -> int | None:
    words = memory.view(id(generator), generator.__sizeof__() // 8 * 8, generator).cast("Q")
    for at, word in enumerate(words[:-1]):
        if word & ~_TAG == id(items) and words[at + 1] & _TAG == _TAG:
            return words[at + 1] >> _TAG_BITS
    return None


@functools.cache
def _is_readable() -> bool:
    """Whether known places are read rightly, since another Python may lay its stack out anew."""

    def delegate() -> Iterator[int]:
        yield from items

    def loop() -> Iterator[int]:
        for each in items:  # noqa: UP028
            yield each

    items = [1, 2, 3]
    return all(_next_index(g, items) == taken for g in (delegate(), loop()) for taken in g)
