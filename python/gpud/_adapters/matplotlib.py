"""Gives a worker the caller's matplotlib settings, so that its figures have the same style."""

from __future__ import annotations

import sys
from typing import Any

from gpud._adapters import Adapter


class Matplotlib(Adapter):
    module = "matplotlib"
    #: A copy of rcParams from its last change, and the part of that copy that workers get.
    _read: tuple[dict[str, Any], dict[str, Any]] = ({}, {})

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
