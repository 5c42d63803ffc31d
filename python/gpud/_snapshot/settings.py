"""Saves the standard library's settings. Its modules' other state describes the interpreter."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from gpud._adapters.standard import options_of
from gpud._system import origins


def _csv(csv: Any) -> Any:
    dialects = {name: options_of(csv.get_dialect(name)) for name in csv.list_dialects()}
    return csv.field_size_limit(), dialects


def _set_csv(csv: Any, saved: Any) -> None:
    csv.field_size_limit(saved[0])
    for name, options in saved[1].items():
        csv.register_dialect(name, **options)


def _set_zone(time: Any, names: tuple[str, str]) -> None:
    """The variable `TZ` is back already, but only this makes it count."""
    if names != time.tzname:
        time.tzset()


def _sys(sys: Any) -> Any:
    homes = [getattr(sys.modules.get(type(f).__module__), "__dict__", {}) for f in sys.meta_path]
    pairs = zip(enumerate(sys.meta_path), homes, strict=True)
    finders = [each for each, home in pairs if origins.is_users(home) or home is origins.main()]
    # The limit came with Python 3.10.7.
    return getattr(sys, "get_int_max_str_digits", lambda: None)(), finders


def _set_sys(sys: Any, saved: Any) -> None:
    if saved[0] is not None:
        sys.set_int_max_str_digits(saved[0])
    for at, finder in saved[1]:
        # An import may have added it again.
        if type(finder) not in map(type, sys.meta_path):
            sys.meta_path.insert(at, finder)


def _set_sqlite(sqlite: Any, saved: Any) -> None:
    for (cls, _), adapt in saved[0].items():
        sqlite.register_adapter(cls, adapt)
    sqlite.converters.update(saved[1])


#: By module: a function that reads its settings, and one that applies them.
_SETTINGS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "csv": (_csv, _set_csv),
    "decimal": (lambda m: m.getcontext(), lambda m, saved: m.setcontext(saved)),
    "locale": (lambda m: m.setlocale(m.LC_ALL), lambda m, saved: m.setlocale(m.LC_ALL, saved)),
    "multiprocessing": (
        lambda m: m.get_start_method(allow_none=True),
        lambda m, saved: m.set_start_method(saved, force=True),
    ),
    "socket": (lambda m: m.getdefaulttimeout(), lambda m, saved: m.setdefaulttimeout(saved)),
    "sqlite3": (lambda m: (dict(m.adapters), dict(m.converters)), _set_sqlite),
    "sys": (_sys, _set_sys),
    "tempfile": (lambda m: m.tempdir, lambda m, saved: setattr(m, "tempdir", saved)),
    "time": (lambda m: m.tzname, _set_zone),
}


def read() -> dict[str, Any]:
    return {
        name: get(sys.modules[name]) for name, (get, _) in _SETTINGS.items() if name in sys.modules
    }


def apply(saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        _SETTINGS[name][1](importlib.import_module(name), value)
