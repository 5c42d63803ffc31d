"""Keeps a worker's `__main__` in step with the notebook's.

The notebook's functions share one namespace in the worker, as they do here. A global travels when
a function that uses it is first sent, and again before any call once it has changed.
"""

from __future__ import annotations

import operator
import os
import types
from typing import Any, NamedTuple

from gpud._client.proxy import Method, Proxy
from gpud._wire import definitions, origins
from gpud._wire.fingerprints import Fingerprint, fingerprint, is_fixed
from gpud._wire.patches import Patch
from gpud._wire.pickling import Pickler

#: Tells this process's functions from those of an earlier client of the same learner.
PROCESS = os.urandom(8)


class _Sent(NamedTuple):
    value: object
    state: Fingerprint | None

    @classmethod
    def of(cls, value: object) -> _Sent:
        return cls(value, None if is_fixed(value) else fingerprint(value))

    def is_current(self, value: object) -> bool:
        return value is self.value and (self.state is None or self.state == fingerprint(value))


def _members(cls: type) -> dict[str, object]:
    return {name: each for name, each in vars(cls).items() if name != "__slotnames__"}


class Namespace:
    def __init__(self) -> None:
        self._globals: dict[str, _Sent] = {}
        self._classes: dict[type, dict[str, object]] = {}
        #: Held, so that their ids stay theirs.
        self._functions: dict[int, object] = {}

    def changed_globals(self) -> dict[str, object]:
        if not self._globals:
            return {}
        main = origins.main()
        # A global that the user has deleted must not be kept alive from here.
        for name in [name for name in self._globals if name not in main]:
            del self._globals[name]
        return {n: main[n] for n, sent in self._globals.items() if not sent.is_current(main[n])}

    def changed_members(self) -> list[Patch]:
        """What has been assigned to the classes that the worker has."""
        found = []
        for cls, before in self._classes.items():
            now = vars(cls)
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                changed = [
                    n for n, v in _members(cls).items() if n not in before or before[n] is not v
                ]
                found += [Patch("assign", cls, name, now[name]) for name in changed]
                self._classes[cls] = dict(now)
        return found

    def stop_following(self, name: str) -> None:
        self._globals.pop(name, None)

    def put_back(self, members: list[Patch]) -> None:
        """After `changed_members` that did not arrive."""
        for patch in members:
            self._classes[patch.owner].pop(patch.name, None)

    def keep_only(self, names: set[str]) -> None:
        """After a restore: the other globals travel again with the next function to use them."""
        self._globals = {name: sent for name, sent in self._globals.items() if name in names}


class Shipment:
    """What one call adds to a worker's namespace. It counts only once the worker has loaded it."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self.globals: dict[str, _Sent] = {}
        self._classes: dict[type, dict[str, object]] = {}
        #: The globals that an earlier message of the same call carries.
        self._ahead: set[str] = set()

    def add(self, name: str, value: object) -> None:
        # Holding a proxy here would keep its learner alive, and sending one again costs nothing.
        if not isinstance(value, Proxy | Method):
            self.globals[name] = _Sent.of(value)

    def next_message(self) -> None:
        self._ahead = set(self.globals)

    def commit(self, was_loaded: bool) -> None:
        """What went ahead of the call counts even if it failed, or it would fail every call."""
        names = self.globals if was_loaded else self._ahead
        for name in names:
            self._namespace._globals[name] = self.globals[name]
        if was_loaded:
            self._namespace._classes.update(self._classes)

    def define(self, definition: Any, pickler: Pickler) -> Any:
        """How to pickle a function or class of the notebook's. None for any other."""
        main = origins.main()
        if isinstance(definition, types.FunctionType) and definition.__globals__ is main:
            reduced = self._function(definition, pickler)
        elif isinstance(definition, type):
            reduced = pickler.reduce_definition(definition)
            if reduced is not NotImplemented and definition not in self._namespace._classes:
                self._classes[definition] = dict(vars(definition))
        else:
            return None
        reduced = definitions.track(definition, reduced)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        own_name = definition.__qualname__
        name = own_name if main.get(own_name) is definition else None
        if name is not None and not isinstance(definition, type):
            self._namespace._functions[id(definition)] = definition
            make, arguments = definitions.function, ((PROCESS, id(definition)), make, arguments)
        return make, arguments, (name, PROCESS, fill, state), None, None, definitions.fill_and_bind

    def _function(self, function: types.FunctionType, pickler: Pickler) -> Any:
        reduced = pickler.reduce_into_main(function)
        slots = reduced[2][1]
        slots["__globals__"] = {
            n: v for n, v in slots["__globals__"].items() if self._is_news(n, v)
        }
        return reduced

    def _is_news(self, name: str, value: object) -> bool:
        """Sending a global that has not changed would undo what the worker has done to it."""
        if name == "get_ipython":  # the worker has a shell of its own
            return False
        sent = self._namespace._globals.get(name)
        is_known = sent is not None and (sent.state is None or sent.state.is_exact)
        if name in self._ahead or (sent is not None and is_known and sent.is_current(value)):
            return False
        self.add(name, value)
        return True
