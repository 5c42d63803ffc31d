"""Exchanges JSON messages with gpud's Rust processes. `wire/src/channel.rs` is the other end."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

from gpud._system import datagrams, memfds
from gpud._system.datagrams import Fd

_SPILLED = b"*"
#: A message takes 16 descriptors, and a long one needs one of them for itself.
_MOST_FDS = 15


def send(sock: socket.socket, message: object, fds: Sequence[Fd] = (), flags: int = 0) -> None:
    data = json.dumps(message, ensure_ascii=False).encode(errors="replace")
    if len(data) > datagrams.INLINE_BYTES:
        data, fds = _SPILLED, [*fds, memfds.write([data])]
    datagrams.send(sock, data, fds, flags)


def batches(fds: Sequence[Fd]) -> list[Sequence[Fd]]:
    """Splits descriptors so that each part fits a message."""
    return [fds[at : at + _MOST_FDS] for at in range(0, len(fds), _MOST_FDS)]


def receive(sock: socket.socket) -> tuple[Any, list[Fd]]:
    """One message, or None once the other end has closed."""
    data, fds = datagrams.receive(sock)
    if data == _SPILLED:
        if not fds:
            raise ValueError("a long message came without its memfd")
        spill = fds.pop()
        data = os.pread(spill.fileno(), os.fstat(spill.fileno()).st_size, 0)
    return (json.loads(data) if data else None), fds
