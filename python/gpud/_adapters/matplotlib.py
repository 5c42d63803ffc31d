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
        if not isinstance(params["backend"], str):
            del params["backend"]
        return params

    def apply_settings(self, changed: dict[str, Any]) -> None:
        matplotlib = sys.modules["matplotlib"]
        if "inline" in changed.get("backend", ""):
            # It sets a style of its own when it starts, which must not come after the caller's.
            __import__("matplotlib.pyplot").pyplot.switch_backend(changed["backend"])
        dict.update(matplotlib.rcParams, {k: v for k, v in changed.items() if k != "backend"})


ADAPTER = Matplotlib()
