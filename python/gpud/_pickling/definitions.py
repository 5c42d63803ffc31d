"""Functions and classes that travel by value, because they cannot be imported."""

from __future__ import annotations

import linecache
import marshal
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from gpud._wire import origins

#: Definitions that came from another process, by id.
arrived: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: For each of those, the child processes that are too old to have inherited it.
children_at_arrival: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
#: For a class that a client sent, that client's token. It can go back without its contents.
homes: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
#: Classes that were defined in this process, and have been sent to another.
_native: weakref.WeakSet[type] = weakref.WeakSet()


def track(definition: Any, reduced: Any) -> Any:
    """Routes cloudpickle's way of filling in a definition through `_fill`."""
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    if isinstance(definition, type) and id(definition) not in arrived:
        _native.add(definition)
    make, arguments, state, _, _, fill = reduced
    return make, arguments, (fill, state), None, None, _fill


def _fill(definition: Any, how: tuple[Callable[[Any, Any], object], Any]) -> None:
    # A class exists once in a process. cloudpickle would fill it again each time it is mentioned,
    # resetting its attributes and giving it methods that no longer see its globals.
    if isinstance(definition, type) and (definition in _native or id(definition) in arrived):
        return
    fill, state = how
    fill(definition, state)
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


#: The notebook's named functions, by the client's token for each. A function that is sent again is
#: the same object here, because plain pickle insists that its name leads back to it.
functions: dict[object, Any] = {}


def function(token: object, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if token not in functions:
        functions[token] = make(*arguments)
    return functions[token]


def fill_and_bind(
    definition: Any, how: tuple[str | None, bytes, Callable[[Any, Any], object], Any]
) -> None:
    """Also names it in `__main__`, where torch.save and multiprocessing look for it."""
    name, home, fill, state = how
    fill(definition, state)
    if isinstance(definition, type):
        homes[definition] = home
    if name is not None:
        origins.main()[name] = definition


class Main:
    """Pickles as the receiver's `__main__`."""

    def __reduce__(self) -> Any:
        return origins.main, ()
