"""numpy: its arrays, its error settings and its global random generator."""

from __future__ import annotations

import ctypes
import pickle
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from gpud._adapters import Adapter, numpy_arrays

if TYPE_CHECKING:
    from gpud._wire.pickling import Pickler


#: A larger array is not compared with itself before each call.
_COMPARED_BYTES = 1 << 20


class _Generator:
    module = "numpy.random"

    def mark(self) -> object:
        bits: Any = np.random.mtrand._rand._bit_generator
        if type(bits) is not np.random.MT19937:
            return repr(bits.state)
        return ctypes.string_at(bits.ctypes.state_address, 625 * 4)

    def get(self) -> Any:
        return pickle.dumps(np.random.get_state(legacy=False))

    def set(self, state: Any) -> None:
        state = pickle.loads(state)
        if np.random.get_state(legacy=False)["bit_generator"] != state["bit_generator"]:
            vars(np.random)["set_bit_generator"](getattr(np.random, state["bit_generator"])())
        np.random.set_state(state)

    def seed(self, seed: int) -> None:
        np.random.seed(seed % (1 << 32))

    def draw(self) -> int:
        return int(np.random.randint(1 << 31))


class Numpy(Adapter):
    module = "numpy"

    def is_data(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray | np.generic | np.dtype)

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        return numpy_arrays.reduce(obj)

    def fingerprint(self, obj: Any, modes: bool) -> tuple[object, bool] | None:
        if not isinstance(obj, np.ndarray):
            return (obj.tobytes(), True) if isinstance(obj, np.generic) else None
        is_exact = obj.nbytes <= _COMPARED_BYTES // 16
        sample = obj if is_exact else np.asarray(obj).flat[:: max(1, obj.size // 256)]
        return (obj.shape, hash(sample.tobytes())), is_exact and not obj.dtype.hasobject

    def snapshot(self, obj: Any) -> object:
        if not isinstance(obj, np.ndarray):
            return None
        if obj.nbytes > _COMPARED_BYTES:
            obj.flags.writeable = False
            return None
        return obj.tobytes()

    def edit_since(self, obj: Any, snapshot: Any) -> str | None:
        return None if obj.tobytes() == snapshot else "overwrite"

    def settings(self) -> dict[str, Any]:
        return {"errors": np.geterr()}

    def apply_settings(self, changed: dict[str, Any]) -> None:
        np.seterr(**changed["errors"])

    def generator(self) -> _Generator | None:
        return _Generator() if "numpy.random" in sys.modules else None

    def preload(self) -> None:
        import numpy.random  # noqa: F401

    def reseed(self) -> None:
        if "numpy.random" in sys.modules:
            np.random.seed()


ADAPTER = Numpy()
