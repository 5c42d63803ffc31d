"""Rebuilds functions and classes that are pickled by value, because they cannot be imported."""

from __future__ import annotations

import linecache
import marshal
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from gpud._pickling.state import state
from gpud._system import origins

#: Definitions that came from another process, by id.
arrived: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: For each arrived definition, the child processes that started too early to inherit it.
children_at_arrival: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
#: Classes that were defined in this process, and have been sent to another.
_native: weakref.WeakSet[type] = weakref.WeakSet()


def track(definition: Any, reduced: Any) -> Any:
    """Routes cloudpickle's way of filling in a definition through `_fill`."""
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    if isinstance(definition, type) and id(definition) not in arrived:
        _native.add(definition)
    make, arguments, contents, _, _, fill = reduced
    return make, arguments, (fill, contents), None, None, _fill


def _fill(definition: Any, how: tuple[Callable[[Any, Any], object], Any]) -> None:
    # A class exists once in a process. cloudpickle would fill it again each time it is mentioned,
    # resetting its attributes and giving it methods that no longer see its globals.
    if isinstance(definition, type) and (definition in _native or id(definition) in arrived):
        return
    fill, contents = how
    fill(definition, contents)
    if id(definition) not in arrived:
        arrived[id(definition)] = definition
        children_at_arrival[definition] = {child.pid for child in children()}


def children() -> list[Any]:
    """The processes that multiprocessing has started from this one."""
    return list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))


def code(marshalled: bytes, source: Any) -> types.CodeType:
    loaded: types.CodeType = marshal.loads(marshalled)
    if source is not None:
        linecache.cache[loaded.co_filename] = source
    return loaded


def function(token: object, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Makes the function for a token, or reuses the earlier one while anything refers to it."""
    found = state.functions[token] = state.functions.get(token) or make(*arguments)
    return found


class Main:
    """Pickles as the receiver's `__main__`."""

    def __reduce__(self) -> Any:
        return origins.main, ()
