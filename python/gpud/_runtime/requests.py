"""The gates of a repeated run's sockets. The tracer cannot read what Python has encrypted."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from socket import AF_INET, AF_INET6, AF_UNIX, SHUT_RDWR, SOCK_STREAM, SocketType
from types import FrameType
from typing import Any

from gpud._runtime import databases, first_answers, hand_offs
from gpud._runtime.first_answers import Unanswered
from gpud._runtime.second_run import HINT, Run, Stopped, frames, refusal
from gpud._system import origins, peers, server_changes

_INTERNET = AF_INET, AF_INET6
#: The connections that lead to no server.
_own: weakref.WeakSet[Any] = weakref.WeakSet()
#: The sockets that a run has connected, by their names in /proc, until they carry a request.
_unused: set[str | None] = set()
#: The addresses that are tried only when an earlier one of the same host has failed.
_fallbacks: set[Any] = set()


def look_up(run: Run, call: Any, *given: Any, **named: Any) -> Any:
    try:
        found = call(*given, **named)
    except OSError:
        first_answers.count_in_vain(run, 1)
        raise
    addresses = [each[4][:2] for each in found]
    _fallbacks.update(addresses)
    _fallbacks.difference_update(addresses[:1])
    return found


def connect(run: Run, call: Any, connection: Any, address: Any) -> Any:
    is_fallback = type(address) is tuple and address[:2] in _fallbacks
    if connection.type == SOCK_STREAM:
        _unused.add(_socket_of(connection))
        first_answers.count_in_vain(run, 0 if is_fallback else 1)
    return call(connection, address)


def send(run: Run, call: Any, connection: Any, data: Any, *rest: Any, **named: Any) -> Any:
    with _refusing(run, connection):
        if not first_answers.is_asking(connection):
            _judge(run, connection, data, None)
        if first_answers.is_asking(connection):
            first_answers.add_to_request(run, connection, data)
            return None if call.__name__ == "sendall" else memoryview(data).nbytes
    return call(connection, data, *rest, **named)


def send_to(run: Run, call: Any, connection: Any, data: Any, *rest: Any) -> Any:
    with _refusing(run, connection):
        _judge(run, connection, data, rest[-1] if rest else None)
    return call(connection, data, *rest)


def receive(run: Run, call: Any, connection: Any, size: int, *rest: Any) -> Any:
    with _refusing(run, connection):
        data = first_answers.read(connection, size)
    return call(connection, size, *rest) if data is None else data


def receive_into(
    run: Run, call: Any, connection: Any, buffer: Any, nbytes: int = 0, flags: int = 0
) -> Any:
    count = _read_into(run, connection, buffer, nbytes)
    return call(connection, buffer, nbytes, flags) if count is None else count


def decrypt(run: Run, call: Any, connection: Any, len: int = 1024, buffer: Any = None) -> Any:
    if buffer is None:
        return receive(run, call, connection, len)
    count = _read_into(run, connection, buffer, len)
    return call(connection, len, buffer) if count is None else count


def _read_into(run: Run, connection: Any, buffer: Any, size: int) -> int | None:
    with _refusing(run, connection), memoryview(buffer) as view, view.cast("B") as flat:
        if (data := first_answers.read(connection, min(size or len(flat), len(flat)))) is None:
            return None
        flat[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _refusing(run: Run, connection: Any) -> Iterator[None]:
    try:
        yield
    except Unanswered as error:
        run.hindered.append(request := str(error))
        # A buffer may still have the request, and would send it when it is closed.
        if getattr(connection, "type", None) == SOCK_STREAM:
            with contextlib.suppress(OSError):
                SocketType.shutdown(connection, SHUT_RDWR)
        if transport := first_answers.transport_in_use():
            transport.abort()
        if any(origins.is_users(each.f_globals) for each in frames()):
            # The module may catch what is raised here, or not hear of it from its thread.
            run.refusal = refusal(f"would repeat {request}", run.module, _hint(run, request))
        # A library's thread, such as one that reports its usage, need not end the import.
        if _top_level() is None:
            raise ConnectionRefusedError(f"{request} is not repeated") from None
        raise Stopped(request) from None


def _hint(run: Run, request: str) -> str:
    is_missed = server_changes.is_http(request) and first_answers.were_missed(run)
    return f"write `import gpud` above the import of that module, or {HINT}" if is_missed else HINT


def _top_level() -> FrameType | None:
    return next((each for each in frames() if each.f_code.co_name == "<module>"), None)


def _is_a_librarys_import() -> bool:
    """The code of `exec` and `eval` looks like a top level too, and belongs to whoever runs it."""
    for each in frames():
        file = each.f_code.co_filename
        if each.f_code.co_name == "<module>" and origins.is_users(each.f_globals):
            return False
        if each.f_code.co_name == "<module>" and each.f_globals.get("__file__") == file:
            return origins.is_library(file)
    return False


def _note_use(run: Run, connection: Any) -> None:
    socket = _socket_of(connection)
    if socket in _unused or (socket is None and connection not in run.conversations):
        _unused.discard(socket)
        first_answers.count_in_vain(run, -1)


def _judge(run: Run, connection: Any, data: Any, to: Any) -> None:
    hand_offs.check_write(run, connection)
    first_answers.forget(connection)
    with memoryview(data) as view, view.cast("B") as flat:
        start, size = flat[: server_changes.BYTES_READ].tobytes(), len(flat)
    is_from_memory = run.encrypts and server_changes.is_encrypted(start)
    if not (server_changes.is_encrypted(start) or start.startswith(b"CONNECT ")):
        _note_use(run, connection)
    if (
        run.module
        and not is_from_memory
        and (request := _request(run, connection, start, size, to))
        and not _is_a_librarys_import()
    ):
        if to is not None or not server_changes.is_http(request):
            raise Unanswered(request)
        first_answers.begin(run, connection, request)
    if is_from_memory or hasattr(connection, "cipher"):
        _vouch_for(run, connection)


def shake_hands(run: Run, call: Any, connection: Any, *rest: Any, **named: Any) -> Any:
    run.encrypts |= _socket_of(connection) is None
    _vouch_for(run, connection)
    return call(connection, *rest, **named)


def _request(run: Run, connection: Any, start: bytes, size: int, to: Any) -> str | None:
    """How to name what is being sent, unless it is harmless."""
    said = run.conversations.setdefault(connection, server_changes.Conversation())
    request: str | None = said.doubt(start, size, databases.doubtful.get(_socket_of(connection)))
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


GATES: dict[str, dict[str, Any]] = {
    "socket": {
        **dict.fromkeys(("socket.send", "socket.sendall"), send),
        "getaddrinfo": look_up,
        "socket.connect": connect,
        "socket.sendto": send_to,
        "socket.recv": receive,
        "socket.recv_into": receive_into,
    },
    "ssl": {
        **dict.fromkeys(("SSLSocket.send", "SSLSocket.write", "SSLObject.write"), send),
        **dict.fromkeys(("SSLSocket.do_handshake", "SSLObject.do_handshake"), shake_hands),
        "SSLSocket.read": decrypt,
    },
}
