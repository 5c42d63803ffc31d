"""Reads and writes the results of the user's cached functions, as if each were a dict."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Iterator
from typing import Any

from gpud._pickling import caches

#: A call's arguments, its keywords with their values, and the types, since `1 == 1.0 == True`.
Key = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...], tuple[str, ...]]
#: A cache of more results is a table of what would be computed alike anyway.
MOST_RESULTS = 32
_lock = threading.Lock()


def is_followed(obj: Any) -> bool:
    is_users = caches.is_cached_function(obj) and caches.is_users_cached_function(obj)
    return is_users and type(obj.__wrapped__) is types.FunctionType


def results(function: Any) -> dict[Key, Any]:
    found = caches.parts_of(function)[2]
    return {_key(given, named): result for given, named, result in found}


def _key(given: list[Any], named: dict[str, Any]) -> Key:
    kinds = (type(each).__qualname__ for each in (*given, *named.values()))
    return tuple(given), tuple(named.items()), tuple(kinds)


def put(function: Any, key: Key, *result: Any) -> None:
    """Without a result, it removes that one. A cache takes a result only from its function."""
    with _lock:
        entries = results(function)
        entries.pop(key, None)
        entries.update((key, each) for each in result)
        function.cache_clear()
        with _answering(function.__wrapped__) as answers:
            for (given, named, _), each in entries.items():
                answers[:] = [each]
                function(*given, **dict(named))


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


class Count:
    """Tells whether a cache has gained or lost a result."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._count = self._read()

    def _read(self) -> Any:
        # Its counts would not do: they start again when it is cleared.
        if not 0 < (size := self._function.cache_info().currsize) <= MOST_RESULTS:
            return bool(size)
        return {id(each): each for each in results(self._function).values()}

    def has_changed(self) -> bool:
        now, before = self._read(), self._count
        return now.keys() != before.keys() if type(now) is type(before) is dict else now != before
