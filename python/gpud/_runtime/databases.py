"""Asks a database which of its names stand for code that may have an effect.

A `SELECT` that shows no call can still make one: through a view, a table's policy, a foreign
table, a cast or an operator. So when a repeated run connects, a second connection reads their
definitions, and `statements` judges those as it does the run's own SQL. The run's connection is
left as it is.
Without this check, as with a driver that is not listed here, a statement may read no table.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from gpud._runtime import hand_offs
from gpud._runtime.second_run import Run, as_part_of
from gpud._system import peers, statements

#: By dialect: each name, with the query that it stands for. That is missing if it is not known.
_DEFINITIONS = {
    # A function in C can be trusted to say whether it is volatile. Any other may call one that is.
    "PostgreSQL": rf"""
        WITH RECURSIVE own AS (
            SELECT p.* FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
            WHERE p.pronamespace NOT IN (
                'pg_catalog'::regnamespace, 'information_schema'::regnamespace
            ) AND p.prorettype <> 'trigger'::regtype
            AND (p.provolatile = 'v' OR l.lanname NOT IN ('c', 'internal'))
        ), bodies AS (
            -- One that is not volatile can have an effect only through what its text names.
            SELECT own.oid, CASE
                WHEN provolatile <> 'v' AND lanname IN ('sql', 'plpgsql') AND prosrc <> ''
                AND regexp_split_to_array(lower(prosrc), '\W+')
                    && ARRAY(SELECT lower(proname) FROM pg_proc WHERE provolatile = 'v') IS FALSE
                THEN 'SELECT ' || regexp_replace(prosrc, '[''"`();$]|--|/\*', ' ', 'g')
            END AS body FROM own JOIN pg_language l ON l.oid = prolang
        ), unnamed(type, function) AS (
            -- What a value of the type can call, although the statement does not name it.
            SELECT castsource, castfunc FROM pg_cast WHERE castcontext <> 'e'
            UNION SELECT amproclefttype, amproc FROM pg_amproc
            UNION SELECT greatest(oprleft, oprright), oprcode FROM pg_operator
                WHERE oprname ~ '^([-+=<>]|[<>]=|<>|!?~~?\*?)$'
        ), parts(whole, part) AS (
            SELECT oid, greatest(typbasetype, typelem) FROM pg_type
            UNION ALL SELECT rngtypid, rngsubtype FROM pg_range
            UNION ALL SELECT reltype, atttypid FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        ), holders(type, body) AS (
            SELECT type, body FROM unnamed JOIN bodies ON bodies.oid = function
            UNION SELECT whole, body FROM holders JOIN parts ON part = type AND type >= 16384
        )
        SELECT viewname::text, definition FROM pg_views
            WHERE schemaname NOT IN ('pg_catalog', 'information_schema')
        UNION ALL SELECT tablename, 'SELECT ' || qual FROM pg_policies WHERE qual IS NOT NULL
        UNION ALL SELECT relname, NULL FROM pg_class WHERE relkind = 'f'
        UNION ALL SELECT parent.relname, 'TABLE ' || quote_ident(child.relname) FROM pg_inherits
            JOIN pg_class parent ON parent.oid = inhparent
            JOIN pg_class child ON child.oid = inhrelid
        UNION ALL SELECT proname, NULL FROM own
        UNION ALL SELECT proname, NULL FROM pg_proc p JOIN pg_aggregate ON aggfnoid = p.oid
            WHERE aggtransfn IN (SELECT oid FROM own) OR aggfinalfn IN (SELECT oid FROM own)
        UNION ALL SELECT oprname, body FROM pg_operator JOIN bodies ON bodies.oid = oprcode
        UNION ALL SELECT typname, body FROM pg_cast JOIN bodies ON bodies.oid = castfunc
            JOIN pg_type t ON t.oid = casttarget
        -- A table has a type of its name. Any read may have a value of a built-in type.
        UNION ALL SELECT CASE WHEN type < 16384 THEN '{statements.ANY_READ}' ELSE typname END, body
            FROM holders JOIN pg_type t ON t.oid = type
        UNION ALL SELECT typname, 'SELECT ' || pg_get_expr(conbin, 0)
            FROM pg_constraint JOIN pg_type t ON t.oid = contypid WHERE conbin IS NOT NULL
    """,
    # A view's definition is empty for a user who lacks `SHOW VIEW`.
    "MySQL": """
        SELECT table_name, view_definition FROM information_schema.views
            WHERE table_schema NOT IN ('sys', 'mysql')
        UNION ALL SELECT table_name, NULL FROM information_schema.tables WHERE engine = 'FEDERATED'
    """,
}
#: Reading a view's definition waits for its tables, which the waiting client may have locked.
_IMPATIENCE = {
    "PostgreSQL": ["BEGIN", "SET LOCAL lock_timeout = '2s'"],
    "MySQL": ["SET SESSION lock_wait_timeout = 2"],
}
#: By socket, as /proc names it: the names that a statement there may not use.
doubtful: dict[str | None, frozenset[str]] = {}
#: By socket: its dialect, and what makes another connection like it.
_twins: dict[str, tuple[str, Callable[[], Any]]] = {}
_up_to_date: weakref.WeakSet[Run] = weakref.WeakSet()


def _connect(dialect: str, run: Run, call: Any, /, *given: Any, **named: Any) -> Any:
    before = peers.sockets(os.getpid())
    connection = as_part_of(run, call, *given, **named)
    # Another thread may have connected meanwhile, to another database.
    if run.module and len(new := peers.sockets(os.getpid()) - before) == 1:
        _twins[socket := new.pop()] = dialect, functools.partial(call, *given, **named)
        _look(run, socket)
    return connection


def look_again(run: Run) -> None:
    """For the connections of earlier imports, whose databases may have new views by now."""
    if run in _up_to_date:
        return
    _up_to_date.add(run)
    held = peers.sockets(os.getpid()) if _twins else set()
    for socket in list(_twins):
        doubtful.pop(socket, None)
        if socket in held:
            _look(run, socket)
        else:
            del _twins[socket]


def _look(run: Run, socket: str) -> None:
    dialect, connect = _twins[socket]
    tracing = run.traced()
    # Each driver has its own errors. After any of them, reads there are refused.
    with tracing.following(False), hand_offs.unwatched(), contextlib.suppress(Exception):
        with contextlib.closing(connect()) as twin:
            cursor = twin.cursor()
            for statement in (*_IMPATIENCE[dialect], _DEFINITIONS[dialect]):
                cursor.execute(statement)
            rows = [
                each.values() if hasattr(each, "values") else each for each in cursor.fetchall()
            ]
        definitions = [(_text(name), query and _text(query)) for name, query in rows]
        doubtful[socket] = statements.doubtful_names(definitions, dialect)
        tracing.tell_of_database(socket, doubtful[socket])


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")


_POSTGRES, _MYSQL = (functools.partial(_connect, each) for each in ("PostgreSQL", "MySQL"))
GATES: dict[str, dict[str, Any]] = {
    "psycopg2": {"_connect": _POSTGRES},
    **{each: {"connect": _POSTGRES} for each in ("psycopg", "pg8000", "pg8000.dbapi")},
    **{each: {"connect": _MYSQL} for each in ("pymysql", "MySQLdb", "mysql.connector")},
}
