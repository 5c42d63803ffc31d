"""Lets multiprocessing, inside a worker, send the functions and classes that came from the client.

Plain pickle finds a definition by its name in `__main__`, and the worker's `__main__` has none.
"""

from __future__ import annotations

import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

from gpud._wire import definitions
from gpud._wire.pickling import dumps

#: Imported when a process is first started in a way that does not inherit our memory.
_FRESH_STARTS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")


def install() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment,unused-ignore]


def _reduce(pickler: object, obj: Any) -> Any:
    if not isinstance(obj, types.FunctionType | type) or id(obj) not in definitions.arrived:
        return NotImplemented
    # A forked child has the very same object, with the globals that its initialiser has set.
    if _inherited and not any(name in sys.modules for name in _FRESH_STARTS):
        return _find, (id(obj), obj.__qualname__)
    return _load, (dumps(obj),)


_inherited = True


def _find(key: int, name: str) -> Any:
    found = definitions.arrived.get(key)
    if getattr(found, "__qualname__", None) != name:
        raise pickle.UnpicklingError(f"{name} was sent after this pool started; start a new pool")
    return found


def _load(pickled: bytes) -> Any:
    global _inherited
    _inherited = False
    install()
    return pickle.loads(pickled)
