"""Sends JAX and CuPy arrays as numpy arrays, since loading their own would claim a GPU."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gpud._adapters import Adapter
from gpud._adapters.protocols import Pickler
from gpud._system import grant


class DeviceArrays(Adapter):
    def is_data(self, cls: type) -> bool:
        return cls.__name__ in ("ArrayImpl", "ndarray")

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        if pickler.snapshot and type(obj).__name__ == "ndarray":
            return _to_cupy, (obj.get(), obj.device.id)
        if pickler.keep_devices or not self.is_data(type(obj)):
            return NotImplemented
        numpy = sys.modules["numpy"]
        return numpy.asarray, (obj.get() if type(obj).__name__ == "ndarray" else numpy.array(obj),)

    def is_sent_as(self, obj: Any, copy: Any) -> bool:
        numpy = sys.modules["numpy"]
        if type(obj).__name__ != "ArrayImpl" or type(copy) is not numpy.ndarray:
            return False
        is_alike = not obj.is_deleted() and (obj.dtype, obj.shape) == (copy.dtype, copy.shape)
        return is_alike and numpy.asarray(obj).tobytes() == copy.tobytes()

    def remember(self, saved: Iterable[Any]) -> object:
        return dict(sys.modules["jax"].config.values) if "jax" in sys.modules else None

    def recall(self, remembered: Any) -> None:
        config = sys.modules["jax"].config
        for name, value in config.values.items():
            if remembered.get(name, value) != value and "platform" not in name:
                config.update(name, remembered[name])

    def registered(self) -> Iterable[str]:
        nodes = getattr(sys.modules.get("jax._src.tree_util"), "_registry", ())
        return (f"the pytree {each.__qualname__}" for each in nodes)


def _to_cupy(array: Any, index: int) -> Any:
    """A worker without a GPU, such as the one that tries a snapshot, keeps the numpy array."""
    if not (count := len(grant.gpus())):
        return array
    with sys.modules["cupy"].cuda.Device(index % count):
        return sys.modules["cupy"].asarray(array)


ADAPTER = DeviceArrays()
