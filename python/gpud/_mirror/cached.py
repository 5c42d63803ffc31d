"""Reads and writes the results of the user's cached functions, as if each were a dict."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._pickling import anatomy, caches, classes
from gpud._system import sources

#: A call's arguments, its keywords with their values, and the types, since `1 == 1.0 == True`.
Key = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...], tuple[str, ...]]
#: In place of its type, for an argument that is given as its module and name, as `self` may be.
_VARIABLE = "a variable"
#: The same for one that another process could not name. It is given as the name of its class.
_STRANGER = "an object"
#: Each with its attribute that has a function.
_WRAPPERS = {
    property: "fget",
    **dict.fromkeys((staticmethod, classmethod, types.MethodType), "__func__"),
    functools.partial: "func",
}
#: A cache of more is a table.
FEW = 32
#: `ledger` sets it.
on_news: Callable[[Cache, Any], None] = lambda cache, news: None  # noqa: E731
#: `misses` sets it.
on_miss: Callable[[Cache, tuple[Any, ...], dict[str, Any]], Any] | None = None
_all: weakref.WeakSet[Cache] = weakref.WeakSet()
lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class Again(enum.IntEnum):
    """What the function would give in a process that lacks a result."""

    ALIKE = 0
    #: It has drawn random numbers.
    ANOTHER = 1
    #: The result has been changed in a way that this process has no record of.
    UNCHANGED = 2


@dataclass
class Lacking:
    """A result that the other process has, and this one has not."""

    module: str
    #: That of the function.
    path: tuple[Any, ...]
    again: Again = Again.ALIKE
    #: What has been done to it since it was computed.
    edits: dict[object, Any] = field(default_factory=dict)


class Cache(caches.Between):
    """What gpud knows of one cache. It can stand between that and its function."""

    def __init__(self, function: Any) -> None:
        self.function, self.compute = function, caches.callee(function)
        self.clears = self.refills = 0
        self.lacking: dict[Key, Lacking] = {}
        #: The module and the path of the function, once another process has told of it.
        self.home: tuple[str, tuple[Any, ...]] = "", ()
        #: For `ledger`, which is told when the cache is cleared.
        self.ledger: Any = None
        #: For `results`, which is told when the cache is cleared.
        self.births: Any = None
        #: For `entries`.
        self.entries: Any = None
        self._answers: dict[int, Any] = {}
        self._is_between = False
        self._index: dict[Key, Any] | None = None
        self._indexed: object = None

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        if self._answers and threading.get_ident() in self._answers:
            return self._answers[threading.get_ident()]
        self._index = None
        return self.compute(*given, **named) if on_miss is None else on_miss(self, given, named)

    def stand_between(self, is_between: bool = True) -> None:
        with lock:
            if is_between != self._is_between:
                caches.set_callee(self.function, self if is_between else self.compute)
                self._is_between = is_between

    def clear(self) -> None:
        with lock:
            self.clears += 1
            self.lacking, self._index = {}, None
            caches.CachedFunction.cache_clear(self.function)
            if self.ledger is not None:
                self.ledger.clear()
            if self.births is not None:
                self.births.clear()
                self.stand_between()

    def counts(self) -> object:
        """It differs once the cache has other results."""
        _, misses, _, size = self.function.cache_info()
        return misses, size, self.clears, self.refills

    def results(self) -> dict[Key, Any]:
        """Those that another process can name."""
        if (found := self._index) is None or self._indexed != self.counts():
            counts, entries = self.counts(), keyed(self.function, caches.pairs_in(self.function))
            found = {key: entry[2] for key, entry in entries if not has_stranger(key)}
            self._index, self._indexed = found, counts
        return found

    def put(self, key: Key, result: Any) -> None:
        # This process may lack the variable that is its argument.
        with lock, contextlib.suppress(KeyError):
            entry = *arguments_of(key), result
            self.remove(key)
            index, size = self.results(), self.function.cache_info().currsize
            self._add([entry])
            # So that many in a row do not each read the whole cache.
            if self.function.cache_info().currsize > size:
                index[key], self._indexed = result, self.counts()

    def remove(self, key: Key) -> None:
        with lock:
            self.lacking.pop(key, None)
            if key in self.results():
                self._refill([entry for each, entry in self._entries() if each != key])

    def update(self, entries: dict[Any, Any]) -> None:
        """Puts in these results, which are under the cache's own keys."""
        with lock:
            table, self._index = caches.table_of(self.function), None
            if self.function.cache_info().maxsize is None:
                return table.update(entries)
            common = entries.keys() & table.keys()
            if others := [e for e in common if not _is_same_constant(table[e], entries[e])]:
                self.discard(others)
            self._add(caches.with_arguments(self.function, list(entries.items())))

    def discard(self, keys: list[Any]) -> None:
        """The same for removing them."""
        with lock:
            gone = set(keys)
            kept = [each for each in caches.pairs_in(self.function) if each[0] not in gone]
            self._refill(caches.with_arguments(self.function, kept))

    def put_last(self, keys: list[Key]) -> None:
        """Makes these the most recently used, in this order."""
        with lock:
            ranks = {key: at for at, key in enumerate(keys)}
            ranked = sorted(self._entries(), key=lambda each: ranks.get(each[0], -1))
            self._refill([entry for _, entry in ranked])

    def offer(self, key: Key, result: Any) -> None:
        """Takes a worker's result, unless this process has one."""
        if key not in self.results():
            lacking = self.lacking.get(key)
            self.put(key, result)
            # So that it goes only to the workers that ask for it.
            if self.births is not None:
                self.births.add(result, Again.ANOTHER, lacking.edits.values() if lacking else ())

    def note_lacking(self, key: Key, module: str, path: tuple[Any, ...], again: Again) -> Lacking:
        found = self.lacking.setdefault(key, Lacking(module, path))
        found.again = max(found.again, again)
        if self.ledger is not None and not is_in_worker():
            self.ledger.note_changed(key)
        self.stand_between()
        return found

    def note_theirs(self, module: str, path: tuple[Any, ...], news: Any) -> None:
        """Takes what another process's `Ledger` tells."""
        self.home = module, path
        on_news(self, news)

    def _entries(self) -> list[tuple[Key, Any]]:
        return keyed(self.function, caches.pairs_in(self.function))

    def _refill(self, entries: Iterable[Any]) -> None:
        caches.CachedFunction.cache_clear(self.function)
        self._index, self.refills = None, self.refills + 1
        self._add(entries)

    def _add(self, entries: Iterable[Any]) -> None:
        """A cache takes a result only from what it calls."""
        was_between, thread = self._is_between, threading.get_ident()
        self.stand_between()
        try:
            for given, named, self._answers[thread] in entries:
                self.function(*given, **named)
        finally:
            self._answers.pop(thread, None)
            self.stand_between(was_between)


class _Clear:
    """Takes the place of `cache_clear`, whose use shows in no other way if the cache is empty."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    def __call__(self) -> None:
        self.cache.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.cache.function, "cache_clear")


def _is_same_constant(one: object, other: object) -> bool:
    return type(one) is type(other) and (one == other) is True


def is_followed(obj: Any) -> bool:
    is_users = caches.is_cached_function(obj) and caches.is_users_cached_function(obj)
    return is_users and type(obj.__wrapped__) in (types.FunctionType, types.MethodType)


def within(obj: Any) -> dict[str, Any]:
    """The cached functions inside a property or a decorator's wrapper, each by the way to it."""
    found, seen, pending = {}, {id(obj)}, list(_wrapped(obj))
    for way, each in pending:
        if id(each) not in seen:
            seen.add(id(each))
            if is_followed(each):
                found[way] = each
            else:
                pending += ((f"{way}.{step}", inner) for step, inner in _wrapped(each))
    return found


def _wrapped(obj: Any) -> Iterator[tuple[str, Any]]:
    cls = type(obj)
    if cls is types.FunctionType:
        yield from [("__wrapped__", obj.__wrapped__)] if "__wrapped__" in vars(obj) else ()
        for at, cell in enumerate(obj.__closure__ or ()):
            with contextlib.suppress(ValueError):
                yield f"__closure__[{at}].cell_contents", cell.cell_contents
    elif cls in _WRAPPERS:
        yield _WRAPPERS[cls], getattr(obj, _WRAPPERS[cls])


def of(function: Any) -> Cache:
    with lock:
        clear = vars(function).get("cache_clear")
        # `functools.wraps` copies it from another function.
        if type(clear) is not _Clear or clear.cache.function is not function:
            clear = function.cache_clear = _Clear(Cache(function))
            _all.add(clear.cache)
        return clear.cache


def is_in_worker() -> bool:
    return "gpud._worker.entry" in sys.modules


def all_caches() -> list[Cache]:
    return list(_all) if _all else []


def all_lacking() -> Iterator[tuple[Key, Lacking]]:
    return (each for cache in all_caches() for each in list(cache.lacking.items()))


def keyed(function: Any, pairs: list[Any]) -> list[tuple[Key, Any]]:
    """For some of `caches.pairs_in`: each key, with the arguments, the keywords and the result."""
    found = list(caches.with_arguments(function, pairs))
    places = _places([each for given, named, _ in found for each in (*given, *named.values())])
    return [(_key(entry[0], entry[1], places), entry) for entry in found]


def key_of(given: tuple[Any, ...], named: dict[str, Any]) -> Key:
    return _key(given, named, _places([*given, *named.values()]))


def has_stranger(key: Key) -> bool:
    return _STRANGER in key[2]


def _has_equal_elsewhere(argument: Any) -> bool:
    """Whether its copy in another process is the same key."""
    cls = type(argument)
    if cls in anatomy.ATOMS:
        return True
    if cls is types.FunctionType or issubclass(cls, type):
        return classes.is_importable(argument)
    if (way := kinds.of(cls).way) is Way.CONSTANT:
        is_value = anatomy.hashes_by_value(cls) or cls.__name__ == "dtype"
        return is_value and classes.is_importable(cls)
    if way is Way.OPEN or issubclass(cls, tuple | frozenset):
        parts = [*anatomy.attributes(argument).values(), *anatomy.members(argument)]
        is_value = anatomy.hashes_by_value(cls) and classes.is_importable(cls)
        with contextlib.suppress(RecursionError):
            return is_value and all(map(_has_equal_elsewhere, parts))
    return False


def _places(arguments: list[Any]) -> dict[int, tuple[str, Any]]:
    """By id, the kind and the stand-in of each argument that cannot be given as it is."""
    odd = {id(each): each for each in arguments if type(each) not in anatomy.ATOMS}
    found: dict[int, tuple[str, Any]] = {
        at: (_STRANGER, type(each).__qualname__)
        for at, each in odd.items()
        if not _has_equal_elsewhere(each)
    }
    for module in sorted(sources.imported.keys() & sys.modules.keys()) if found else ():
        held = list(vars(sys.modules[module]).items())
        found |= {id(v): (_VARIABLE, (module, name)) for name, v in held if id(v) in found}
    return found


def _key(given: Any, named: dict[str, Any], places: dict[int, tuple[str, Any]]) -> Key:
    every = [places.get(id(e)) or (type(e).__qualname__, e) for e in (*given, *named.values())]
    values, count = tuple(value for _, value in every), len(given)
    return (
        values[:count],
        tuple(zip(named, values[count:], strict=True)),
        tuple(k for k, _ in every),
    )


def arguments_of(key: Key) -> tuple[list[Any], dict[str, Any]]:
    given, named, sorts = key
    pairs = zip((*given, *dict(named).values()), sorts, strict=True)
    values = [vars(sys.modules[e[0]])[e[1]] if kind == _VARIABLE else e for e, kind in pairs]
    return values[: len(given)], dict(zip(dict(named), values[len(given) :], strict=True))


def text_of(key: Key) -> str:
    """The arguments as in a call, with their brackets."""
    given, named, sorts = key
    texts = [
        ".".join(each) if kind == _VARIABLE else f"<a {each}>" if kind == _STRANGER else repr(each)
        for each, kind in zip((*given, *dict(named).values()), sorts, strict=True)
    ]
    prefixes = [""] * len(given) + [f"{name}=" for name, _ in named]
    return f"({', '.join(map(str.__add__, prefixes, texts))})"
