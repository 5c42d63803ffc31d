"""Tells the caller what the loops of a running call use, for `_client.flags`."""

from __future__ import annotations

import collections
import contextlib
import itertools
import pickle
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from gpud._mirror import variables
from gpud._runtime import asking, cycles, notices
from gpud._system import origins, sources
from gpud._wire import frames, payload

#: A signal handler must be brief, so it looks at no more objects, and no more of one container's.
_MOST_OBJECTS, _MOST_MEMBERS = 2000, 16
#: The methods that code uses without naming them.
_IMPLIED = ("__bool__", "__call__", "__contains__", "__getitem__", "__len__")


def tell(frame: types.FrameType | None) -> None:
    """It runs in a signal handler, so it takes no lock and runs none of the user's code."""
    caller: Any = asking.caller
    if notices.listener is None or caller is None:
        return
    # An odd object, or a thread that changes a container meanwhile, must not fail the call.
    with contextlib.suppress(Exception):
        reads, ends, waits = (e.finish(caller.side.links.by_id) for e in _uses_of_loops(frame))
        found = [reads, (ends[0] | waits[0], ends[1] | waits[1]), waits]
        body = payload.pack([pickle.dumps(("loops", found))], [])
        frames.send(notices.listener, frames.NOTICE, body=body)


def _uses_of_loops(frame: types.FrameType | None) -> tuple[_Uses, _Uses, _Uses]:
    """What they read, what they end by, and what they wait for."""
    reads, decides, waits = _Uses(sources.words), _Uses(cycles.of_result), _Uses(sources.words)
    for each, _ in traceback.walk_stack(frame) if frame else ():
        if not each.f_code.co_filename.startswith(origins.PACKAGE):
            for loop in cycles.around(each.f_code, each.f_lasti):
                own = {cycles.LOCAL + name: value for name, value in each.f_locals.items()}
                scope = collections.ChainMap(own, dict(each.f_locals), each.f_globals)
                reads.add(loop.reads, scope)
                (waits if loop.waits else decides).add(loop.decides, scope)
    return reads, decides, waits


class _Uses:
    """Some names, the objects that they lead to, and the names in the user's functions there."""

    def __init__(self, names_in: Callable[[types.CodeType], Iterable[str]]) -> None:
        self._names_in = names_in
        self._names = set(_IMPLIED)
        self._objects: dict[int, Any] = {}

    def add(self, names: Collection[str], scope: Any) -> None:
        self._names.update(names)
        self._take(scope[name] for name in names if name in scope)

    def _take(self, values: Iterable[Any]) -> None:
        for each in values:
            if type(each) not in variables.ATOMS and len(self._objects) < _MOST_OBJECTS:
                self._objects[id(each)] = each

    def finish(self, links: dict[int, Any]) -> tuple[set[str], set[int]]:
        """The names, and the numbers of the objects' links."""
        sizes = None
        while sizes != (sizes := (len(self._names), len(self._objects))):
            for each in list(self._objects.values()):
                self._take(self._parts(each))
        return self._names, {links[key].number for key in self._objects if key in links}

    def _parts(self, obj: Any) -> Iterator[Any]:
        cls = type(obj)
        if cls is types.FunctionType:
            yield from self._of_function(obj)
        elif cls is types.MethodType:
            yield from (obj.__func__, obj.__self__)
        elif cls is types.BuiltinMethodType:
            yield obj.__self__
        elif issubclass(cls, dict):
            named = [dict.get(obj, key) for key in self._names if dict.__contains__(obj, key)]
            yield from named or itertools.islice(dict.values(obj), _MOST_MEMBERS)
        elif cls in (list, tuple):
            yield from obj[:_MOST_MEMBERS]
        yield from sources.wrapped_by(obj)
        owners = obj.__mro__ if issubclass(cls, type) else cls.__mro__
        for members in (variables.members_of(obj), *map(variables.attributes, owners)):
            yield from (members[name] for name in members.keys() & self._names)

    def _of_function(self, function: Any) -> Iterator[Any]:
        home = function.__globals__
        if home.get("__name__") == "__main__" or origins.is_users(home):
            codes = sources.nested(function.__code__)
            self.add(set[str]().union(*map(self._names_in, codes)), home)
            yield from function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                yield cell.cell_contents
