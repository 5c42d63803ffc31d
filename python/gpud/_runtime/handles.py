"""Fetches a handle's memfd straight from the daemon, in a third of the time of asking the client.

It is only a shortcut. After any failure the worker asks the client, which can wait and explain.
Each use asks anew, so that a released handle never works.
"""

from __future__ import annotations

import os
import socket
import struct

from gpud._system.datagrams import Fd
from gpud._wire import channel

_GREETING = b"F"
_PATIENCE_SECONDS = 1
_CREDENTIALS = struct.Struct("iII")

#: The daemon's socket.
address = ""
#: Idle channels. One in use is taken out, so threads and interrupts never meet a stray answer.
_spare: list[socket.socket] = []
os.register_at_fork(after_in_child=_spare.clear)


def fetch(handle_id: str) -> Fd | None:
    sock = None
    try:
        sock = _spare.pop() if _spare else connect(address)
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


def connect(address: str) -> socket.socket:
    """A channel for the daemon's requests that are not gRPC."""
    with socket.socket(socket.AF_UNIX) as stream:
        stream.settimeout(_PATIENCE_SECONDS)
        stream.connect("\0" + address[1:] if address.startswith("@") else address)
        peer = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        # The handle will be unpickled, so trust only a daemon of root's or of this user's.
        if _CREDENTIALS.unpack(peer)[1] not in (0, os.geteuid()):
            raise PermissionError
        stream.send(_GREETING, socket.MSG_NOSIGNAL)
        sock = channel.receive(stream)[1][0].into_socket()
    sock.settimeout(_PATIENCE_SECONDS)
    return sock
