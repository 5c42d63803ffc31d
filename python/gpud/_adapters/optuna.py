"""Optuna: a trial stays with its study. A copy would record its suggestions where no one looks."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from gpud._adapters import Adapter

if TYPE_CHECKING:
    from gpud._wire.pickling import Pickler


class Optuna(Adapter):
    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        if pickler.lend is not None and isinstance(obj, sys.modules["optuna"].Trial):
            return pickler.lend(obj)
        return NotImplemented


ADAPTER = Optuna()
