"""Gives a worker the caller's matplotlib settings, and leaves artists to their figures' twins."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gpud._adapters import Adapter
from gpud._adapters.protocols import Pickler


class Matplotlib(Adapter):
    module = "matplotlib"
    #: A copy of rcParams from its last change, and the part of that copy that workers get.
    _read: tuple[dict[str, Any], dict[str, Any]] = ({}, {})

    def has_twins(self, cls: type) -> bool:
        return issubclass(cls, getattr(sys.modules.get("matplotlib.artist"), "Artist", ()))

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        if pickler.twin is not None and self.has_twins(type(obj)):
            return pickler.twin(obj, pickler)
        return NotImplemented

    def remember(self, saved: Iterable[Any]) -> object:
        figure: Any = getattr(sys.modules.get("matplotlib.figure"), "Figure", ())
        callbacks = (each.stale_callback for each in saved if issubclass(type(each), figure))
        return [each for each in callbacks if hasattr(each, "recall")]

    def recall(self, remembered: Any) -> None:
        for each in remembered:
            each.recall()

    def settings(self) -> dict[str, Any]:
        # As a plain dict: asking RcParams for the backend would choose one.
        params, (before, settings) = sys.modules["matplotlib"].rcParams, self._read
        try:
            is_same = dict.__eq__(params, before) is True
        except ValueError:  # comparing arrays gives no single bool
            is_same = False
        if not is_same:
            now = dict(dict.items(params))
            settings = {name: value for name, value in now.items() if name != "backend"}
            self._read = now, settings
        return settings

    def apply_settings(self, changed: dict[str, Any]) -> None:
        matplotlib = sys.modules["matplotlib"]
        backend = dict.get(matplotlib.rcParams, "backend")
        if changed.get("interactive") and "inline" in str(backend):
            # Start the inline backend first, since it sets a style that would undo the caller's.
            __import__("matplotlib.pyplot").pyplot.switch_backend(backend)
        dict.update(matplotlib.rcParams, changed)


ADAPTER = Matplotlib()
