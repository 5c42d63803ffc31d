"""Passes an Optuna trial by reference, since a copy's suggestions would never reach the study."""

from __future__ import annotations

import sys
from typing import Any

from gpud._adapters import Adapter
from gpud._adapters.protocols import Pickler


class Optuna(Adapter):
    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        if pickler.lend is not None and isinstance(obj, sys.modules["optuna"].Trial):
            return pickler.lend(obj)
        return NotImplemented


ADAPTER = Optuna()
