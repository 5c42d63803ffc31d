"""Reads and writes the results of the user's cached functions, as if each were a dict."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from gpud._pickling import caches
from gpud._system import sources

#: A call's arguments, its keywords with their values, and the types, since `1 == 1.0 == True`.
Key = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...], tuple[str, ...]]
#: A cache of more results is a table of what would be computed alike anyway.
MOST_RESULTS = 32
#: In place of its type, for an argument that is given as its module and name, as `self` may be.
_VARIABLE = "a variable"
_lock = threading.Lock()


def is_followed(obj: Any) -> bool:
    is_users = caches.is_cached_function(obj) and caches.is_users_cached_function(obj)
    return is_users and type(obj.__wrapped__) is types.FunctionType


def results(function: Any) -> dict[Key, Any]:
    """From the least recently used on."""
    return {key: entry[2] for key, entry in _entries(function).items()}


def _entries(function: Any) -> dict[Key, Any]:
    found = caches.parts_of(function)[2]
    arguments = [each for given, named, _ in found for each in (*given, *named.values())]
    places = _places({id(each) for each in arguments if _is_known_by_identity(each)})
    return {_key(entry[0], entry[1], places): entry for entry in found}


def _is_known_by_identity(argument: Any) -> bool:
    cls: Any = type(argument)
    return argument is not None and cls.__hash__ is object.__hash__


def _places(wanted: set[int]) -> dict[int, tuple[str, str]]:
    """By id, a module and a name for each of these objects that is a variable of the user's."""
    modules = sorted(sources.imported.keys() & sys.modules.keys()) if wanted else ()
    held = ((m, *pair) for m in modules for pair in list(vars(sys.modules[m]).items()))
    return {id(v): (m, name) for m, name, v in held if id(v) in wanted}


def _key(given: list[Any], named: dict[str, Any], places: dict[int, tuple[str, str]]) -> Key:
    every = *given, *named.values()
    kinds = (_VARIABLE if id(each) in places else type(each).__qualname__ for each in every)
    values = tuple(places.get(id(each), each) for each in every)
    return values[: len(given)], tuple(zip(named, values[len(given) :], strict=True)), tuple(kinds)


def _arguments(key: Key) -> tuple[list[Any], dict[str, Any]]:
    given, named, kinds = key
    pairs = zip((*given, *dict(named).values()), kinds, strict=True)
    values = [vars(sys.modules[e[0]])[e[1]] if kind == _VARIABLE else e for e, kind in pairs]
    return values[: len(given)], dict(zip(dict(named), values[len(given) :], strict=True))


def put(function: Any, key: Key, *result: Any) -> None:
    """Without a result, it removes that one."""
    # This process may lack the variable that is its argument.
    with _lock, contextlib.suppress(KeyError):
        entries, (given, named) = _entries(function), _arguments(key)
        entries.pop(key, None)
        _refill(function, [*entries.values(), *((given, named, each) for each in result)])


def put_last(function: Any, keys: list[Key]) -> None:
    """Makes these the most recently used, in this order."""
    with _lock:
        entries = _entries(function)
        last = [entries.pop(key) for key in keys if key in entries]
        _refill(function, [*entries.values(), *last])


def _refill(function: Any, entries: list[Any]) -> None:
    """A cache takes a result only from its function."""
    caches.CachedFunction.cache_clear(function)
    with _answering(function.__wrapped__) as answers:
        for given, named, result in entries:
            answers[:] = [result]
            function(*given, **named)


@contextlib.contextmanager
def _answering(function: Any) -> Iterator[list[Any]]:
    """For this thread, the function returns what is in the list."""
    code, defaults, thread = function.__code__, function.__kwdefaults__, threading.get_ident()
    real = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    real.__kwdefaults__, answers = defaults, list[Any]()

    def answer(*given: Any, **named: Any) -> Any:
        return answers[0] if threading.get_ident() == thread else real(*given, **named)

    function.__kwdefaults__ = {**(defaults or {}), "_gpud_answer": answer}
    function.__code__ = _pass_on.__code__.replace(co_freevars=code.co_freevars)
    try:
        yield answers
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


def _pass_on(*given: Any, _gpud_answer: Any, **named: Any) -> Any:
    return _gpud_answer(*given, **named)


class _Clear:
    """Takes the place of `cache_clear`, whose use shows in no other way if the cache is empty."""

    def __init__(self, function: Any) -> None:
        self._function, self.count = function, 0

    def __call__(self) -> None:
        self.count += 1
        caches.CachedFunction.cache_clear(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._function, "cache_clear")


class History:
    """What has been done to a cache by one time. It tells whether more has been done since."""

    def __init__(self, function: Any) -> None:
        self._function = function
        if type(vars(function).get("cache_clear")) is not _Clear:
            function.cache_clear = _Clear(function)
        self._clear: _Clear = function.cache_clear
        self.clears, self._results = self._clear.count, self._read()
        most = function.cache_info().maxsize
        #: Its keys, if their order decides which result goes next.
        self.order = list(results(function)) if most is not None and most <= MOST_RESULTS else []

    def _read(self) -> Any:
        # Its counts would not do: they start again when it is cleared.
        if not 0 < (size := self._function.cache_info().currsize) <= MOST_RESULTS:
            return bool(size)
        return [entry[2] for entry in caches.parts_of(self._function)[2]]

    def has_changed(self) -> bool:
        now, before = self._read(), self._results
        if type(now) is type(before) is list:
            arrange = list if self.order else sorted
            now, before = arrange(map(id, now)), arrange(map(id, before))
        return bool(now != before or self._clear.count != self.clears)
