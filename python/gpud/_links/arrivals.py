"""Defines the functions that a client's pickle calls as it loads, to reach its `WorkerSide`."""

from __future__ import annotations

import types
from typing import Any

from gpud._adapters import contents
from gpud._adapters.protocols import loading
from gpud._links.changes import Change
from gpud._links.messages import BUILT_IN, FIRST, Tail
from gpud._links.namespace import stand_ins
from gpud._links.worker_side import WorkerSide
from gpud._pickling.state import state
from gpud._system import origins


def side() -> WorkerSide:
    receiver: Any = loading.receiver
    found: WorkerSide = receiver.side
    return found


def variables() -> dict[str, Any]:
    """The globals of the client's functions."""
    return side().namespace.variables


def define(definition: Any, how: tuple[Any, ...]) -> None:
    """Fills in a function or a class, with the globals that it brings, and binds its name."""
    name, offers, fill, contents = how
    own = side()
    bind(offers)
    fill(definition, contents)
    if isinstance(definition, type):
        state.homes[definition] = own.home
        own.call.is_news = True
        if definition not in own.members:
            own.members.note(definition)
    elif type(definition) is types.FunctionType:
        own.owners.note_function(definition)
    if name is not None:
        own.namespace.offer(name, definition, FIRST, own.owners.is_trained)
        # Plain pickle looks for it there.
        origins.main().setdefault(name, definition)


def bind(offers: list[tuple[str, Any, int]]) -> dict[str, Any]:
    for name, value, how in offers:
        if how == BUILT_IN:
            variables().setdefault(name, stand_ins[name])
        else:
            side().call.is_news = True
            side().owners.offer(name, value, how)
    return {}


def finish(value: Any, changes: list[Change], are_pushed: bool, tail: Tail) -> Any:
    """Ends the loading of a message, and gives its value."""
    side().take(changes, are_pushed, tail)
    return value


def from_tray(library: str, layout: Any, place: int, nbytes: int) -> Any:
    return side().take_array(contents.of_library(library), layout, place, nbytes)


def finish_direct(value: Any, serial: int, first_number: int, objects: list[Any]) -> Any:
    """Ends the loading of a call that `direct` has packed."""
    side().take_direct(serial, first_number, objects)
    return value


def drop(numbers: list[int]) -> dict[str, Any]:
    side().drop(numbers)
    return {}


def clear_gradients(cleared: dict[int, str]) -> dict[str, Any]:
    side().call.is_news = True
    side().owners.models.clear_gradients(cleared)
    return {}


def let_go(deleted: list[str]) -> dict[str, Any]:
    side().owners.let_go(deleted)
    return {}
