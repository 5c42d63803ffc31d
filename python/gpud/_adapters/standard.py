"""Carries the settings that the standard library keeps in native code or in the kernel."""

from __future__ import annotations

import _csv
import _locale
import _socket
import contextlib
import os
import sys
import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from gpud._adapters import Adapter

_OF_A_DIALECT = "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace"


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    #: Whether a new interpreter has this value too.
    is_usual: Callable[[Any], bool] = lambda _: True


def options_of(dialect: Any) -> dict[str, Any]:
    return {name: getattr(dialect, name) for name in (*_OF_A_DIALECT.split(), "strict")}


def _dialects() -> dict[str, dict[str, Any]]:
    names = set(_csv.list_dialects()) - {"excel", "excel-tab", "unix"}
    return {name: options_of(_csv.get_dialect(name)) for name in names}


def _register(dialects: dict[str, dict[str, Any]]) -> None:
    for name, options in dialects.items():
        _csv.register_dialect(name, **options)


def _umask() -> int:
    """It is read by setting it. A file that another thread makes meanwhile is only more private."""
    os.umask(mask := os.umask(0o077))
    return mask


#: By the name of the function that changes it.
_SETTINGS = {
    "field_size_limit": _Setting(_csv.field_size_limit, _csv.field_size_limit, (1 << 17).__eq__),
    "register_dialect": _Setting(_dialects, _register, lambda dialects: not dialects),
    "setdefaulttimeout": _Setting(
        _socket.getdefaulttimeout, _socket.setdefaulttimeout, lambda seconds: seconds is None
    ),
    "setlocale": _Setting(
        lambda: _locale.setlocale(_locale.LC_ALL),
        lambda name: _locale.setlocale(_locale.LC_ALL, name),
        lambda name: name == "C" or "LC_NUMERIC=C;LC_TIME=C;LC_COLLATE=C;" in name,
    ),
    "setrecursionlimit": _Setting(sys.getrecursionlimit, sys.setrecursionlimit, (1000).__eq__),
    # The variable `TZ` has come already, but only this makes it count.
    "tzset": _Setting(lambda: (time.tzname, time.timezone), lambda _: time.tzset()),
    "umask": _Setting(_umask, os.umask),
}
# It came with Python 3.10.7.
with contextlib.suppress(AttributeError):
    _SETTINGS["set_int_max_str_digits"] = _Setting(
        sys.get_int_max_str_digits, sys.set_int_max_str_digits, (4300).__eq__
    )


class Standard(Adapter):
    """Reads only the settings that are in use, so that most programs pay nothing for a call."""

    module = "sys"

    def __init__(self) -> None:
        self.in_use: set[str] = set()
        self._settings: dict[str, Any] = {}

    def notice(self, names: Container[str]) -> None:
        """Follows from now on those whose functions are named, or that a library has changed."""
        self.in_use = self.in_use | {
            name
            for name, each in _SETTINGS.items()
            if name in names or (name != "umask" and not each.is_usual(each.read()))
        }

    def settings(self) -> dict[str, Any]:
        if self.in_use and (now := {n: _SETTINGS[n].read() for n in self.in_use}) != self._settings:
            self._settings = now
        return self._settings

    def apply_settings(self, changed: dict[str, Any]) -> None:
        self.in_use = self.in_use | changed.keys()
        for name, value in changed.items():
            _SETTINGS[name].write(value)


STANDARD = Standard()
