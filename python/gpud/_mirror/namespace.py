"""Keeps a worker's `__main__` in step with the notebook's.

The notebook's functions share one namespace in the worker, as they do here. A global travels when
a function that uses it is first sent, and again before any call once it has changed.
"""

from __future__ import annotations

import itertools
import os
import types
import weakref
from typing import Any, NamedTuple

from gpud._mirror.fingerprints import Fingerprint, digest, fingerprint, is_fixed
from gpud._mirror.patches import Patch
from gpud._pickling import definitions
from gpud._pickling.pickling import Pickler
from gpud._remote.proxy import Method, Proxy
from gpud._system import origins

#: Tells this process's functions from those of an earlier client of the same learner.
PROCESS = os.urandom(8)
#: A number for each function. `id` would not do, since a redefinition can reuse the old one's.
_numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count()


class _Sent(NamedTuple):
    value: object
    state: Fingerprint | None
    #: Only if `state` is inexact.
    digest: int | None = None

    @classmethod
    def of(cls, value: object) -> _Sent:
        state = None if is_fixed(value) else fingerprint(value)
        return cls(value, state, None if state is None or state.is_exact else digest(value))

    def is_current(self, value: object) -> bool:
        """Whether `value` is unchanged, as far as its fingerprint shows."""
        return value is self.value and (self.state is None or self.state == fingerprint(value))

    def is_surely_current(self, value: object) -> bool:
        if not self.is_current(value):
            return False
        is_exact = self.state is None or self.state.is_exact
        return is_exact or (self.digest is not None and self.digest == digest(value))


class _Members:
    """Which objects a class had as members, noted in a way that does not keep the class alive."""

    def __init__(self, cls: type) -> None:
        ids = self.ids = {name: id(each) for name, each in vars(cls).items()}
        #: So that no id passes to another object unnoticed. Methods may refer to their class.
        self._held = [
            weakref.ref(each, lambda _, name=name: ids.pop(name, None))  # type: ignore[misc]
            if type(each) is types.FunctionType
            else each
            for name, each in vars(cls).items()
            if type(each) not in (types.GetSetDescriptorType, types.MemberDescriptorType)
        ]


class Namespace:
    def __init__(self) -> None:
        self._globals: dict[str, _Sent] = {}
        self._classes: weakref.WeakKeyDictionary[type, _Members] = weakref.WeakKeyDictionary()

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
        for cls, before in list(self._classes.items()) if self._classes else ():
            now = vars(cls)
            if list(map(id, now.values())) != list(before.ids.values()):
                found += [
                    Patch("assign", cls, name, each)
                    for name, each in now.items()
                    if before.ids.get(name) != id(each) and name != "__slotnames__"
                ]
                self._classes[cls] = _Members(cls)
        return found

    def stop_following(self, name: str) -> None:
        self._globals.pop(name, None)

    def put_back(self, members: list[Patch]) -> None:
        """Undoes `changed_members` for patches that did not reach the worker."""
        for patch in members:
            self._classes[patch.owner].ids.pop(patch.name, None)

    def keep_only(self, names: set[str]) -> None:
        """Forgets the globals that a restored worker lacks, so they are sent again when needed."""
        self._globals = {name: sent for name, sent in self._globals.items() if name in names}


class PendingDefinitions:
    """What one call adds to a worker's namespace. It counts only once the worker has loaded it."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self.globals: dict[str, _Sent] = {}
        self._classes: dict[type, _Members] = {}
        #: The globals that an earlier message of the same call carries.
        self._ahead: set[str] = set()
        #: The globals that the worker has already, cached since a check can read a whole value.
        self._unchanged: set[str] = set()

    def add(self, name: str, value: object) -> None:
        # Holding a proxy here would keep its learner alive, and sending one again costs nothing.
        if not isinstance(value, Proxy | Method):
            self.globals[name] = _Sent.of(value)

    def next_message(self) -> None:
        self._ahead = set(self.globals)

    def commit(self, was_loaded: bool) -> None:
        """Records what arrived. Globals sent ahead always count, or a bad one fails every call."""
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
                self._classes[definition] = _Members(definition)
        else:
            return None
        reduced = definitions.track(definition, reduced)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        own_name = definition.__qualname__
        name = own_name if main.get(own_name) is definition else None
        if name is not None and not isinstance(definition, type):
            token = PROCESS, _numbers.setdefault(definition, next(_next_number))
            make, arguments = definitions.function, (token, make, arguments)
        return make, arguments, (name, PROCESS, fill, state), None, None, definitions.fill_and_bind

    def _function(self, function: types.FunctionType, pickler: Pickler) -> Any:
        reduced = pickler.reduce_into_main(function)
        slots = reduced[2][1]
        slots["__globals__"] = {
            n: v for n, v in slots["__globals__"].items() if self._is_news(n, v)
        }
        return reduced

    def _is_news(self, name: str, value: object) -> bool:
        """Whether to send a global. Resending an unchanged one would undo the worker's changes."""
        if name == "get_ipython":  # the worker has a shell of its own
            return False
        sent = self._namespace._globals.get(name)
        if name in self._ahead or name in self._unchanged:
            return False
        if name not in self.globals:
            if sent is not None and sent.is_surely_current(value):
                self._unchanged.add(name)
                return False
            self.add(name, value)
        return True
