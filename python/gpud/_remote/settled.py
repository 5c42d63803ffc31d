"""Tells whether any of many containers has changed, in a few loops that run in C."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection
from typing import Any


class Settled:
    def __init__(self) -> None:
        self._collections: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._elements: list[Any] = []

    def add(self, container: Collection[Any], before: Collection[Any]) -> None:
        """Watches a list, dict or set, whose contents should be those of `before`."""
        pairs = [(container, before)]
        if isinstance(container, dict) and isinstance(before, dict):
            pairs.append((container.values(), before.values()))
        for live, expected in pairs:
            self._collections.append(live)
            self._lengths.append(len(expected))
            self._elements += expected

    def has_changed(self) -> bool:
        elements = itertools.chain.from_iterable(self._collections)
        return list(map(len, self._collections)) != self._lengths or any(
            map(operator.is_not, elements, self._elements)
        )
