"""Tells which data in a result the learner still holds, so that writes to its copy can follow.

`state_dict()`, `detach()` and `.data` give new objects on the model's memory, and `model(x)` gives
memory of its own. Which is which shows once the call has ended: the second kind has been freed.
All references here are weak, so a client's copy keeps nothing alive in the worker. `originals` does
the same for containers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import itertools
import os
import pickle
import weakref
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._adapters import contents
from gpud._adapters.contents import SMALL_BYTES
from gpud._adapters.protocols import loading
from gpud._pickling.way import Optional
from gpud._remote import originals

#: Which table, and which of its entries. A restored worker has other tables.
Token = tuple[bytes, int]
#: The owners that have outlived their call since the last news, and those that have been freed.
#: And by its serial, what has become of each copy that was passed back.
#: And by batch, the places of the containers that the learner does not hold.
News = tuple[list[Token], list[Token], dict[int, int], dict[int, list[int]]]
#: The call has got a separate value, a view of the learner's memory, or the learner's own object.
SEPARATE, SHARED, OWN = range(3)

_LIBRARIES = {"torch": "gpud._adapters.torch.views", "numpy": "gpud._adapters.numpy_views"}
_tables: weakref.WeakValueDictionary[bytes, Views] = weakref.WeakValueDictionary()
#: The very objects that were copied, by their owner's token and the id that they had then.
_objects: weakref.WeakValueDictionary[tuple[Token, int], Any] = weakref.WeakValueDictionary()
#: The owners that have come from a snapshot.
_inherited: dict[Token, weakref.ref[object]] = {}


class View(NamedTuple):
    token: Token
    #: The library that knows `layout`. None if the value is its own owner, as a table is.
    library: str | None
    layout: Any
    #: The value's id in the worker.
    key: int


class Unknown(Exception):
    """This worker cannot tell where a view is."""


def library_of(value: object) -> str | None:
    name = getattr(_adapters.for_type(type(value)), "module", None)
    return name if name in _LIBRARIES else None


@functools.cache
def module(library: str) -> Any:
    return importlib.import_module(_LIBRARIES[library])


class Views:
    """In a worker: the owners of the memory of which one client has copies."""

    def __init__(self) -> None:
        self._id = os.urandom(8)
        self._numbers = itertools.count()
        self._owners: dict[Token, weakref.ref[object]] = {}
        self._tokens: dict[int, Token] = {}
        self._new: set[Token] = set()
        self._freed: list[Token] = []
        self._passed_back: dict[int, int] = {}
        #: The keys of the client's batches of `originals`.
        self._batches: set[int] = set()
        _tables[self._id] = self

    def __del__(self) -> None:
        list(map(originals.release, self._batches))

    def release(self, batch: int) -> None:
        self._batches.discard(batch)
        originals.release(batch)

    def note_passed_back(self, serial: int, outcome: int) -> None:
        self._passed_back[serial] = outcome

    def around(self, result: object, data: Iterable[object], containers: list[Any]) -> object:
        """What to pickle for a result that has this data and these containers in it."""
        found = []
        for value in data:
            library = library_of(value)
            if place := (value, None) if library is None else module(library).locate(value):
                # What takes no weak reference, such as a date, cannot be changed either.
                with contextlib.suppress(TypeError):
                    found.append((value, *self._view(value, library, *place)))
        if containers:
            batch, cycles = originals.keep(containers)
            self._batches.add(batch)
            return _adapters.Recipe(_deliver, (result, found, batch, containers, cycles))
        return _adapters.Recipe(_deliver, (result, found)) if found else result

    def pack_plain(self, result: Any) -> bytes | None:
        """Pickles a small plain array, such as a loss, without a `Pickler`. None for any other."""
        array = contents.for_type(type(result))
        if array is None or (plain := array.as_plain(result)) is None:
            return None
        layout, address, nbytes = plain
        if nbytes > SMALL_BYTES or (place := module(array.library).locate(result)) is None:
            return None
        view = self._view(result, array.library, *place)
        arguments = layout, ctypes.string_at(address, nbytes), view
        return pickle.dumps(_adapters.Recipe(_deliver_plain, arguments), 5)

    def news(self) -> News | None:
        """Call it after each call, once its result has been dropped."""
        for batch, places in (lost := originals.take_lost(self._batches)).items():
            if len(places) == originals.size(batch):
                self.release(batch)
        if not (self._new or self._freed or self._passed_back or lost):
            return None
        new, freed, self._new, self._freed = self._new, self._freed, set(), []
        passed_back, self._passed_back = self._passed_back, {}
        return list(new), freed, passed_back, lost

    def _view(self, value: object, library: str | None, owner: object, layout: Any) -> Any:
        """The fields of a `View`."""
        _objects[token := self._token(owner), id(value)] = value
        return token, library, layout, id(value)

    def _token(self, owner: object) -> Token:
        token = self._tokens.get(key := id(owner))
        # An interrupt may have cut `_forget` short, and the id is another object's by now.
        if token is None or self._owners[token]() is not owner:
            token, table = (self._id, next(self._numbers)), weakref.ref(self)
            self._owners[token] = weakref.ref(owner, functools.partial(_forget, table, key))
            self._tokens[key] = token
            self._new.add(token)
        return token


def _forget(reference: weakref.ref[Views], key: int, _: object) -> None:
    if (table := reference()) is not None:
        del table._owners[token := table._tokens.pop(key)]
        table._new.remove(token) if token in table._new else table._freed.append(token)


def find(view: View) -> Any:
    """In a worker: the value to write to, or None if its memory has been freed."""
    if (table := _tables.get(view.token[0])) is not None:
        reference = table._owners.get(view.token)
    elif (reference := _inherited.get(view.token)) is None:
        raise Unknown("the learner has been parked since you read it")
    if (owner := None if reference is None else reference()) is None or view.library is None:
        return owner
    if (target := module(view.library).view(owner, view.layout)) is None:
        raise Unknown("it is more than a plain view of the learner's memory")
    return target


def find_object(view: View) -> Any:
    """In a worker: the object that was copied, if the learner still has it as it was then."""
    if (found := _objects.get((view.token, view.key))) is None or view.library is None:
        return found
    # Older releases of torch must be told that a tensor which only C++ held is in use again.
    getattr(found, "_fix_weakref", tuple)()
    place = module(view.library).locate(found)
    return found if place and place[1] == view.layout else None


def remember(saved: Container[int]) -> _adapters.Recipe:
    """For a snapshot that has the objects and storages with these ids."""
    references = _inherited.copy()
    for table in list(_tables.values()):
        references |= table._owners
    owners = {token: owner for token, each in references.items() if id(owner := each()) in saved}
    # Numbers go as text, since a snapshot would take them for addresses.
    objects = {(token, str(key)): e for (token, key), e in _objects.items() if id(e) in saved}
    batches = {
        str(key): [Optional(each) for each in batch] for key, batch in originals.batches().items()
    }
    return _adapters.Recipe(_recall, (owners, objects, batches))


def _recall(owners: dict[Token, Any], objects: dict[Any, Any], batches: dict[str, Any]) -> None:
    _inherited.update((t, weakref.ref(each)) for t, each in owners.items() if each is not None)
    _objects.update({(token, int(key)): each for (token, key), each in objects.items()})
    for key, batch in batches.items():
        originals.inherit(int(key), [each[0] if each else None for each in batch])


def _deliver(result: object, found: list[Any], *batch: Any) -> object:
    if follow := getattr(loading.receiver, "follow_views", None):
        follow([(value, View(*view)) for value, *view in found], *batch)
    return result


def _deliver_plain(layout: Any, data: bytes, view: tuple[Any, ...]) -> object:
    made = contents.of_library(view[1]).from_bytes(layout, data)
    return _deliver(made, [(made, *view)])
