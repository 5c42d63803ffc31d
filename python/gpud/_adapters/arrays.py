"""Sends JAX and CuPy arrays as numpy arrays, since loading their own would claim a GPU."""

from __future__ import annotations

import sys
from typing import Any

from gpud._adapters import Adapter
from gpud._adapters.protocols import Pickler


class DeviceArrays(Adapter):
    def is_data(self, cls: type) -> bool:
        return cls.__name__ in ("ArrayImpl", "ndarray")

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        if pickler.keep_devices or not self.is_data(type(obj)):
            return NotImplemented
        numpy = sys.modules["numpy"]
        return numpy.asarray, (obj.get() if type(obj).__name__ == "ndarray" else numpy.array(obj),)


ADAPTER = DeviceArrays()
