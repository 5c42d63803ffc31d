"""Tells whether any of many copies has changed, in a few loops that run in C."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection
from typing import Any

from gpud._adapters.watches import Probe


class Settled:
    def __init__(self) -> None:
        self._collections: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._elements: list[Any] = []
        #: For each function, the values that it reads and what it should find.
        self._probes: dict[Any, tuple[list[Any], list[object]]] = {}

    def add(self, container: Collection[Any], before: Collection[Any]) -> None:
        """Watches a list, dict or set, whose contents should be those of `before`."""
        pairs = [(container, before)]
        if isinstance(container, dict) and isinstance(before, dict):
            pairs.append((container.values(), before.values()))
        for live, expected in pairs:
            self._collections.append(live)
            self._lengths.append(len(expected))
            self._elements += expected

    def add_probe(self, probe: Probe) -> None:
        values, expected = self._probes.setdefault(probe[0], ([], []))
        values.append(probe[1])
        expected.append(probe[2])

    def has_changed(self) -> bool:
        elements = itertools.chain.from_iterable(self._collections)
        return (
            list(map(len, self._collections)) != self._lengths
            or any(map(operator.is_not, elements, self._elements))
            or any(read(values) != expected for read, (values, expected) in self._probes.items())
        )
