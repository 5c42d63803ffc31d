"""matplotlib: a worker's figures have the caller's style."""

from __future__ import annotations

import sys
from typing import Any

from gpud._adapters import Adapter


class Matplotlib(Adapter):
    module = "matplotlib"

    def settings(self) -> dict[str, Any]:
        # As a plain dict: asking RcParams for the backend would choose one.
        params = dict(dict.items(sys.modules["matplotlib"].rcParams))
        del params["backend"]
        return params

    def apply_settings(self, changed: dict[str, Any]) -> None:
        matplotlib = sys.modules["matplotlib"]
        backend = dict.get(matplotlib.rcParams, "backend")
        if changed.get("interactive") and "inline" in str(backend):
            # It has started in the caller. Starting sets a style, which must not undo the caller's.
            __import__("matplotlib.pyplot").pyplot.switch_backend(backend)
        dict.update(matplotlib.rcParams, changed)


ADAPTER = Matplotlib()
