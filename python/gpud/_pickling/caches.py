"""Saves a function that `functools` caches, with its results."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

from gpud._pickling.way import Way
from gpud._system import origins

CachedFunction: Any = type(functools.cache(len))
_OF_THE_CACHE = "cache_parameters", "cache_clear"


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
    parameters, is_users = function.cache_parameters(), is_users_cached_function(function)
    attributes = {k: v for k, v in vars(function).items() if k not in _OF_THE_CACHE}
    results = list(_cached_results(function, parameters["typed"])) if is_users else []
    return (_new_cached_function, (parameters["maxsize"], parameters["typed"])), attributes, results


def _cached_results(function: Any, is_typed: bool) -> Iterator[tuple[Any, Any, Any]]:
    """Each result with its arguments and keywords. Only the collector can see into the cache."""
    inside = gc.get_referents(function)
    wrapped = function.__wrapped__
    end = max(at for at, each in enumerate(inside) if each is wrapped or type(each) is _Primed)
    cache = next(each for each in inside if type(each) is dict and _is_cache(each, function))
    separator = next(each for each in inside[end:] if type(each) is object)
    pairs: Any = cache.items()
    if function.cache_parameters()["maxsize"] is not None:
        # Each link lists its key and its result, from the least recently used on.
        width = (end - 1) // max(len(cache), 1)
        pairs = [inside[1 + at * width : 3 + at * width] for at in range(len(cache))]
    for key, result in pairs:
        parts = list(key) if type(key) is tuple else [key]
        at = next((at for at, each in enumerate(parts) if each is separator), None)
        if at is None:
            yield parts[: len(parts) // (1 + is_typed)], {}, result
        else:
            count = (len(parts) - at - 1 - at * is_typed) // (2 + is_typed)
            named = parts[at + 1 : at + 1 + 2 * count]
            yield parts[:at], dict(zip(named[::2], named[1::2], strict=True)), result


def _is_cache(found: dict[Any, Any], function: Any) -> bool:
    is_attributes = found is function.__dict__
    return not is_attributes and len(found) == function.cache_info().currsize


class _Primed:
    """Stands between a cache and its function, to put saved results in without computing them."""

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
    primed.function = attributes["__wrapped__"]
    for arguments, keywords, result in results:
        primed.results[:] = [result]
        function(*arguments, **keywords)
    primed.results.clear()


WAYS: dict[type, Callable[[Any], Way | None]] = {
    CachedFunction: _cached_function,
}
