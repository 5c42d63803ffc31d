"""JAX and CuPy. Their arrays would claim a GPU where they are loaded, so they leave as numpy's."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from gpud._adapters import Adapter

if TYPE_CHECKING:
    from gpud._wire.pickling import Pickler


class DeviceArrays(Adapter):
    def is_data(self, cls: type) -> bool:
        return cls.__name__ in ("ArrayImpl", "ndarray")

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        if pickler.keep_devices or not self.is_data(type(obj)):
            return NotImplemented
        numpy = sys.modules["numpy"]
        return numpy.asarray, (obj.get() if type(obj).__name__ == "ndarray" else numpy.array(obj),)


ADAPTER = DeviceArrays()
