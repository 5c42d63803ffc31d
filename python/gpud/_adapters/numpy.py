"""Adapts numpy: its arrays, its error settings and its global random generator."""

from __future__ import annotations

import functools
import os
import pickle
import struct
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gpud._adapters import Adapter, numpy_arrays, twister
from gpud._adapters.protocols import Pickler
from gpud._system import memory

#: A larger copy is made read-only, since checking it for edits before each call is too slow.
_COMPARED_BYTES = 1 << 20


class _Generator:
    module = "numpy.random"

    def __init__(self) -> None:
        #: The global RandomState, its fields, its bit generator, and a Mersenne Twister's words.
        self._views: tuple[Any, ...] = (None, None, None, None)

    def mark(self) -> object:
        shared, fields, bits, words = self._views
        if shared is None or shared._bit_generator is not bits:
            shared = np.random.mtrand._rand
            # The fields cache the second of a pair of normal numbers, which uses no new bits.
            fields, bits = memory.fields_of(shared, np.random.RandomState), shared._bit_generator
            is_twister = type(bits) is np.random.MT19937
            words = memory.view(bits.ctypes.state_address, 625 * 4, bits) if is_twister else None
            self._views = shared, fields, bits, words
        return fields.tobytes(), repr(bits.state) if words is None else words.tobytes()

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

    def place(self) -> object:
        words = self._views[3]
        return None if words is None else words[twister.STATE_BYTES :].tobytes()

    def divert(self) -> Callable[[], None]:
        self.mark()
        _, fields, bits, words = self._views
        if words is not None and (flag := _place_of_cached_normal()) >= 0:
            return twister.divert(words[: twister.STATE_BYTES], fields[flag:])
        before = self.get()
        other = type(bits)(self.draw()).state
        np.random.set_state({**other, "has_gauss": 0, "gauss": 0.0})
        return functools.partial(self.set, before)

    def set_on_device(self, state: Any) -> None:
        pass


@functools.cache
def _place_of_cached_normal() -> int:
    """Where a RandomState's fields say that it has a normal number in store, or -1."""
    spare = np.random.RandomState(0)
    spare.set_state({**spare.get_state(legacy=False), "has_gauss": 1, "gauss": 0.123})
    fields = memory.fields_of(spare, np.random.RandomState).tobytes()
    return fields.find(struct.pack("<i4xd", 1, 0.123))


_GENERATOR = _Generator()
#: numpy 2 keeps its error settings here, in an object that every change replaces.
_ERRORS = getattr(sys.modules.get("numpy._core._ufunc_config"), "_extobj_contextvar", None)


class Numpy(Adapter):
    module = "numpy"
    _read: tuple[object, dict[str, Any]] = (None, {})

    def is_data(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray | np.generic | np.dtype)

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        return numpy_arrays.reduce(obj, pickler)

    def summary(self, obj: Any, is_exact: bool) -> object:
        if not issubclass(type(obj), np.ndarray):
            return None
        plain, values = np.asarray(obj), None
        if is_exact:
            # A large one is not read, and equals no other process's array.
            is_read = plain.nbytes <= _COMPARED_BYTES and not plain.dtype.hasobject
            values = zlib.crc32(plain.tobytes()) if is_read else os.getpid()
        return plain.dtype.str, plain.shape, values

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
        now = object() if _ERRORS is None else _ERRORS.get()
        before, settings = self._read
        if now is not before:
            settings = {"errors": np.geterr()}
            self._read = now, settings
        return settings

    def apply_settings(self, changed: dict[str, Any]) -> None:
        np.seterr(**changed["errors"])

    def generator(self) -> _Generator | None:
        return _GENERATOR if "numpy.random" in sys.modules else None

    def preload(self) -> None:
        import numpy.random  # noqa: F401

    def reseed(self) -> None:
        if "numpy.random" in sys.modules:
            np.random.seed()


ADAPTER = Numpy()
