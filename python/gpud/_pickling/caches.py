"""Saves a function that `functools` caches, with its results."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpud._pickling.way import Way
from gpud._system import memory, origins

CachedFunction: Any = type(functools.cache(len))
_OF_THE_CACHE = "cache_parameters", "cache_clear"
#: In a worker, the attribute by which a client knows a cached function that it has sent whole.
TOKEN = "_gpud_token"
by_token: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
#: In a key, it comes between the arguments and the keywords.
_SEPARATOR = next(each for each in gc.get_referents(functools.cache(len)) if type(each) is object)


def separator() -> object:
    return _SEPARATOR


class Between:
    """Stands between a cache and its function."""


def is_cached_function(obj: object) -> bool:
    return type(obj) is CachedFunction


def is_users_cached_function(function: Any) -> bool:
    home = getattr(function.__dict__.get("__wrapped__"), "__globals__", {})
    return home is origins.main() or origins.is_users(home)


def _cached_function(function: Any) -> Way | None:
    is_local = "<locals>" in getattr(function, "__qualname__", "<locals>")
    if not (is_local or is_users_cached_function(function)):
        return None
    make, attributes, results = parts_of(function)
    return Way(make, (fill, attributes, results))


def parts_of(function: Any) -> tuple[Any, dict[str, Any], list[Any]]:
    """The user's keeps its results, which may be objects that have been trained since."""
    pairs = pairs_in(function) if is_users_cached_function(function) else []
    return *outside_of(function), list(with_arguments(function, pairs))


def outside_of(function: Any) -> tuple[Any, dict[str, Any]]:
    """What makes an empty cache like it, and its attributes."""
    parameters = function.cache_parameters()
    attributes = {k: v for k, v in vars(function).items() if k not in _OF_THE_CACHE}
    return (_new_cached_function, (parameters["maxsize"], parameters["typed"])), attributes


def pairs_in(function: Any) -> list[tuple[Any, Any]]:
    """The cache's own keys, with their results."""
    return list(zip(*keys_and_results(function), strict=True))


def keys_and_results(function: Any) -> tuple[list[Any], list[Any]]:
    """Only the collector can see into the cache."""
    inside, end = _inside(function)
    if function.cache_info().maxsize is None:
        cache = inside[end - 1].copy()
        return list(cache), list(cache.values())
    # Each link lists its key and its result, from the least recently used on.
    width = (end - 1) // max(len(inside[end - 1]), 1) or 1
    return (inside[1 : end - 1 : width], inside[2:end:width]) if end > 2 else ([], [])


def table_of(function: Any) -> dict[Any, Any]:
    """The results by their keys. If the cache has no limit, this is its own dict."""
    if function.cache_info().maxsize is not None:
        return dict(zip(*keys_and_results(function), strict=True))
    inside, end = _inside(function)
    table: dict[Any, Any] = inside[end - 1]
    return table


def key_for(function: Any, given: Any, named: dict[str, Any]) -> Any:
    """The key that the cache makes of a call's arguments."""
    key = (*given, _SEPARATOR, *itertools.chain(*named.items())) if named else tuple(given)
    if function.cache_parameters()["typed"]:
        return *key, *map(type, (*given, *named.values()))
    return key[0] if len(key) == 1 and type(key[0]) in (int, str) else key


def _inside(function: Any) -> tuple[list[Any], int]:
    """What it refers to, and the place there of what it calls."""
    inside, wrapped = gc.get_referents(function), function.__wrapped__
    places = range(len(inside) - 1, -1, -1)
    return inside, next(
        at for at in places if inside[at] is wrapped or issubclass(type(inside[at]), Between)
    )


def callee(function: Any) -> Any:
    """What the cache calls for a result that it lacks."""
    inside, end = _inside(function)
    return inside[end]


def set_callee(function: Any, new: Any) -> None:
    """The caller must keep the old one alive, since it may be running."""
    old, fields = callee(function), memory.fields_of(function, CachedFunction).cast("P")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
    fields[fields.tolist().index(id(old))] = id(new)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


def with_arguments(function: Any, pairs: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """The result of each of these pairs, after its arguments and keywords."""
    is_typed = function.cache_parameters()["typed"]
    for key, result in pairs:
        parts = list(key) if type(key) is tuple else [key]
        at = next((at for at, each in enumerate(parts) if each is _SEPARATOR), None)
        if at is None:
            yield parts[: len(parts) // (1 + is_typed)], {}, result
        else:
            count = (len(parts) - at - 1 - at * is_typed) // (2 + is_typed)
            named = parts[at + 1 : at + 1 + 2 * count]
            yield parts[:at], dict(zip(named[::2], named[1::2], strict=True)), result


class _Primed(Between):
    """Puts saved results in without computing them."""

    def __init__(self) -> None:
        self.function: Any = None
        self.results: list[Any] = []

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.results.pop() if self.results else self.function(*arguments, **keywords)


def _new_cached_function(most: int | None, is_typed: bool) -> Any:
    return functools.lru_cache(most, is_typed)(_Primed())


def fill(function: Any, attributes: dict[str, Any], results: list[Any]) -> None:
    primed = function.__wrapped__
    parameters = function.cache_parameters
    vars(function).clear()
    vars(function).update(attributes, cache_parameters=parameters)
    if TOKEN in attributes:
        by_token.setdefault(attributes[TOKEN], function)
    primed.function = attributes["__wrapped__"]
    for arguments, keywords, result in results:
        primed.results[:] = [result]
        function(*arguments, **keywords)
    primed.results.clear()
    # Its frames would count towards the limit on recursion.
    if callee(function) is primed:
        set_callee(function, primed.function)


WAYS: dict[type, Callable[[Any], Way | None]] = {
    CachedFunction: _cached_function,
}
