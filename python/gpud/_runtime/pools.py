"""Lets multiprocessing, inside a worker, send the functions and classes that came from the client.

Plain pickle finds a definition by its name in `__main__`. A child that was spawned, or forked
before the definition arrived, has no such name, so it is sent the definition itself.
"""

from __future__ import annotations

import multiprocessing.context
import pickle
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

from gpud._pickling import definitions
from gpud._pickling.pickling import Pickler
from gpud._system import origins

#: In a child: the definitions that it has been sent, by the worker's id for each.
_received: dict[int, Any] = {}


def install() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment,unused-ignore]


def _reduce(pickler: object, obj: Any) -> Any:
    if not isinstance(obj, types.FunctionType | type) or id(obj) not in definitions.arrived:
        return NotImplemented
    key = next((key for key, known in _received.items() if known is obj), id(obj))
    strangers = definitions.children_at_arrival.get(obj, ())
    is_inherited = multiprocessing.context.get_spawning_popen() is None and all(
        getattr(child._popen, "method", "fork") == "fork" and child.pid not in strangers
        for child in definitions.children()
    )
    # A definition can take a data set along, so it is left out when every child has it.
    return _find, (key, obj.__qualname__, None if is_inherited else _dumps(obj))


def _dumps(definition: object) -> bytes:
    pickler = Pickler(in_band=True)
    pickler.define = _define
    return b"".join(pickler.pickle(definition).stream)


def _define(definition: Any, pickler: Pickler) -> Any:
    if getattr(definition, "__globals__", None) is not origins.main():
        return None
    *head, fill = pickler.reduce_into_main(definition)
    return definitions.track(definition, (*head[:2], (fill, head[2]), None, None, _fill_gently))


def _fill_gently(function: Any, how: Any) -> None:
    """Keeps the globals that the child has, which the pool's initialiser may have set."""
    fill, (attributes, slots) = how
    slots["__globals__"] = {
        k: v for k, v in slots["__globals__"].items() if k not in origins.main()
    }
    fill(function, (attributes, slots))


def _find(key: int, name: str, pickled: bytes | None) -> Any:
    install()
    for found in (_received.get(key), definitions.arrived.get(key)):
        if getattr(found, "__qualname__", None) == name:
            return found
    if pickled is None:
        raise pickle.UnpicklingError(f"this process was not sent {name}")
    found = _received[key] = pickle.loads(pickled)
    return found
