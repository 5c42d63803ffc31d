"""The gates at which a repeated run sends. The tracer cannot read what Python has encrypted."""

from __future__ import annotations

import contextlib
import os
import weakref
from socket import AF_INET, AF_INET6, AF_UNIX
from typing import Any

from gpud._runtime import hand_offs
from gpud._runtime.second_run import Run, Stopped, frames
from gpud._system import origins, peers, server_changes

_INTERNET = AF_INET, AF_INET6
#: The connections that lead to no server.
_own: weakref.WeakSet[Any] = weakref.WeakSet()


def send(run: Run, call: Any, connection: Any, data: Any, *rest: Any, **named: Any) -> Any:
    _judge(run, connection, data, None)
    return call(connection, data, *rest, **named)


def send_to(run: Run, call: Any, connection: Any, data: Any, *rest: Any) -> Any:
    _judge(run, connection, data, rest[-1] if rest else None)
    return call(connection, data, *rest)


def _judge(run: Run, connection: Any, data: Any, to: Any) -> None:
    hand_offs.check_write(run, connection)
    with memoryview(data) as view, view.cast("B") as flat:
        start, size = flat[: server_changes.BYTES_READ].tobytes(), len(flat)
    is_from_memory = run.encrypts and server_changes.is_encrypted(start)
    if (
        run.module
        and not is_from_memory
        and (request := _request(run, connection, start, size, to))
    ):
        top = next((each for each in frames() if each.f_code.co_name == "<module>"), None)
        if top is None or origins.is_users(top.f_globals):
            run.hindered.append(request)
            # A thread, such as one that reports a library's usage, need not end the import.
            raise Stopped(request) if top else ConnectionRefusedError(f"{request} is not repeated")
    if is_from_memory or hasattr(connection, "cipher"):
        _vouch_for(run, connection)


def shake_hands(run: Run, call: Any, connection: Any, *rest: Any, **named: Any) -> Any:
    run.encrypts |= _socket_of(connection) is None
    _vouch_for(run, connection)
    return call(connection, *rest, **named)


def _request(run: Run, connection: Any, start: bytes, size: int, to: Any) -> str | None:
    """How to name what is being sent, unless it is harmless."""
    said = run.conversations.setdefault(connection, server_changes.Conversation())
    request: str | None = said.doubt(start, size)
    if request not in (server_changes.UNKNOWN, server_changes.ENCRYPTED):
        return request
    if connection in _own:
        return None
    if (socket := _socket_of(connection)) is None:
        return None if connection.server_side else request
    if _is_to_a_server(connection, socket, to):
        return request
    if to is None:
        _own.add(connection)
    return None


def _is_to_a_server(connection: Any, socket: str, to: Any) -> bool:
    # With a bad address, or none, the call fails by itself.
    with contextlib.suppress(OSError, TypeError, IndexError):
        if connection.family in _INTERNET and to is None:
            return peers.leads_to_a_server(os.getpid(), socket, connection.getpeername()[1])
        if connection.family in _INTERNET:
            return type(to[1]) is int and peers.is_server(os.getpid(), to[1])
        if connection.family == AF_UNIX:
            return peers.is_server(os.getpid(), peers.path_of(to or connection.getpeername()))
    return False


def _vouch_for(run: Run, connection: Any) -> None:
    """Tells the tracer that what it cannot read there has been judged."""
    if (socket := _socket_of(connection)) is not None and socket not in run.made:
        run.made.add(socket)
        if run.tracing:
            run.tracing.tell()


def _socket_of(connection: Any) -> str | None:
    """As /proc names it. An `SSLObject` has none."""
    number = connection.fileno() if hasattr(connection, "fileno") else -1
    return f"socket:[{os.fstat(number).st_ino}]" if number >= 0 else None
