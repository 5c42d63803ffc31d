"""Tells which data in a result the learner still holds, so that writes to its copy can follow.

`state_dict()`, `detach()` and `.data` give new objects on the model's memory, and `model(x)` gives
memory of its own. Which is which shows once the call has ended: the second kind has been freed.
All references here are weak, so a client's copy keeps nothing alive in the worker.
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
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._adapters import contents
from gpud._adapters.contents import SMALL_BYTES
from gpud._adapters.protocols import loading

#: Which table, and which of its entries. A restored worker has other tables.
Token = tuple[bytes, int]
#: The owners that have outlived their call since the last news, and those that have been freed.
News = tuple[list[Token], list[Token]]

_LIBRARIES = {"torch": "gpud._adapters.torch.views", "numpy": "gpud._adapters.numpy_views"}
_tables: weakref.WeakValueDictionary[bytes, Views] = weakref.WeakValueDictionary()


class View(NamedTuple):
    token: Token
    #: The library that knows `layout`. None if the value is its own owner, as a table is.
    library: str | None
    layout: Any


class Unknown(Exception):
    """The worker that knew a view has been parked."""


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
        _tables[self._id] = self

    def around(self, result: object, data: Iterable[object]) -> object:
        """What to pickle for a result that has this data in it."""
        found = []
        for value in data:
            library = library_of(value)
            if place := (value, None) if library is None else module(library).locate(value):
                # What takes no weak reference, such as a date, cannot be changed either.
                with contextlib.suppress(TypeError):
                    found.append((value, self._token(place[0]), library, place[1]))
        return _adapters.Recipe(_deliver, (result, found)) if found else result

    def pack_plain(self, result: Any) -> bytes | None:
        """Pickles a small plain array, such as a loss, without a `Pickler`. None for any other."""
        array = contents.for_type(type(result))
        if array is None or (plain := array.as_plain(result)) is None:
            return None
        layout, address, nbytes = plain
        if nbytes > SMALL_BYTES or (place := module(array.library).locate(result)) is None:
            return None
        view = self._token(place[0]), array.library, place[1]
        arguments = layout, ctypes.string_at(address, nbytes), view
        return pickle.dumps(_adapters.Recipe(_deliver_plain, arguments), 5)

    def news(self) -> News | None:
        """Call it after each call, once its result has been dropped."""
        if not (self._new or self._freed):
            return None
        new, freed, self._new, self._freed = self._new, self._freed, set(), []
        return list(new), freed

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
    if (table := _tables.get(view.token[0])) is None:
        raise Unknown("the learner has been parked since you read it")
    reference = table._owners.get(view.token)
    if (owner := None if reference is None else reference()) is None or view.library is None:
        return owner
    if (target := module(view.library).view(owner, view.layout)) is None:
        raise Unknown("it is more than a plain view of the learner's memory")
    return target


def _deliver(result: object, found: list[Any]) -> object:
    if follow := getattr(loading.receiver, "follow_views", None):
        follow([(value, View(*view)) for value, *view in found])
    return result


def _deliver_plain(layout: Any, data: bytes, view: tuple[Any, ...]) -> object:
    made = contents.of_library(view[1]).from_bytes(layout, data)
    return _deliver(made, [(made, *view)])
