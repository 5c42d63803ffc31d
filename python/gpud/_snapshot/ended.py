"""Saves what has been closed, without the parts that only served it while it was open.

In a notebook, the variable of each `with` block lives on.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from gpud._pickling import anatomy
from gpud._pickling.way import Optional, Way


def way(obj: Any) -> Way | None:
    cls = type(obj)
    find = _WAYS.get(f"{cls.__module__}.{cls.__qualname__}")
    return find(obj) if find else None


def _what_is_left(obj: Any, **changes: Any) -> Way:
    attributes = {k: Optional(v) for k, v in (anatomy.attributes(obj) | changes).items()}
    return Way((type(obj).__new__, (type(obj),)), (_fill, attributes))


def _fill(obj: Any, attributes: dict[str, tuple[Any, ...]]) -> None:
    vars(obj).update({name: kept[0] for name, kept in attributes.items() if kept})


def _pool(pool: Any) -> Way | None:
    threads = pool._worker_handler, pool._task_handler, pool._result_handler
    is_running = any(each.is_alive() for each in (*threads, *pool._pool))
    # The next worker could not join its processes.
    return None if is_running else _what_is_left(pool, _pool=[])


def _compressed(file: Any) -> Way | None:
    return _what_is_left(file) if file.closed else None


def _connection(connection: Any) -> Way | None:
    return Way((_closed, (False,))) if _is_closed(connection) else None


def _cursor(cursor: Any) -> Way | None:
    return Way((_closed, (True,))) if _is_closed(cursor.connection) else None


def _is_closed(connection: Any) -> bool:
    try:
        _ = connection.total_changes
    except connection.ProgrammingError as error:
        return "closed" in str(error)
    return False


def _closed(is_cursor: bool) -> Any:
    connection = importlib.import_module("sqlite3").connect(":memory:")
    made = connection.cursor() if is_cursor else connection
    connection.close()
    return made


_WAYS: dict[str, Callable[[Any], Way | None]] = {
    "multiprocessing.pool.Pool": _pool,
    "multiprocessing.pool.ThreadPool": _pool,
    "gzip.GzipFile": _compressed,
    "bz2.BZ2File": _compressed,
    "lzma.LZMAFile": _compressed,
    "sqlite3.Connection": _connection,
    "sqlite3.Cursor": _cursor,
}
