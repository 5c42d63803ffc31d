"""Functions and classes that travel by value, because they cannot be imported."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

#: Definitions that came from another process, by id.
arrived: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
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
    # When an instance comes home, cloudpickle would overwrite the methods of the user's own class
    # with copies that no longer see the user's globals.
    if isinstance(definition, type) and definition in _native:
        return
    fill, state = how
    fill(definition, state)
    arrived[id(definition)] = definition
