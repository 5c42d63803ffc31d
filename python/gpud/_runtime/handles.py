"""Fetches a handle's memfd straight from the daemon, in a third of the time that the caller would.

It is only a short cut: after any trouble the caller is asked, who knows how to wait and to explain.
"""

from __future__ import annotations

import os
import socket
import struct

from gpud._wire import channel
from gpud._wire.datagrams import Fd

_GREETING = b"F"
_PATIENCE_SECONDS = 1
_CREDENTIALS = struct.Struct("iII")

#: The daemon's socket.
address = ""
#: A channel is taken out while it is used, so an interrupt or a thread never finds a stray answer.
_spare: list[socket.socket] = []
os.register_at_fork(after_in_child=_spare.clear)


def fetch(handle_id: str) -> Fd | None:
    sock = None
    try:
        sock = _spare.pop() if _spare else _connect()
        channel.send(sock, {"op": "open_handle", "handle": handle_id})
        if fds := channel.receive(sock)[1]:
            _spare.append(sock)
            sock = None
            return fds[0]
    except (OSError, IndexError):
        pass
    finally:
        if sock is not None:
            sock.close()
    return None


def _connect() -> socket.socket:
    with socket.socket(socket.AF_UNIX) as stream:
        stream.settimeout(_PATIENCE_SECONDS)
        stream.connect("\0" + address[1:] if address.startswith("@") else address)
        peer = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        # What it sends is unpickled.
        if _CREDENTIALS.unpack(peer)[1] not in (0, os.geteuid()):
            raise PermissionError
        stream.send(_GREETING, socket.MSG_NOSIGNAL)
        sock = channel.receive(stream)[1][0].into_socket()
    sock.settimeout(_PATIENCE_SECONDS)
    return sock
