"""Withdraws a request that waits in the daemon's queue."""

from __future__ import annotations

import contextlib
import socket


class Ticket:
    """Lets another thread withdraw a request."""

    def __init__(self) -> None:
        self.is_withdrawn = False
        self._sock: socket.socket | None = None

    def issue(self, sock: socket.socket) -> None:
        self._sock = sock
        if self.is_withdrawn:
            self.withdraw()

    def withdraw(self) -> None:
        self.is_withdrawn = True
        if self._sock is not None:
            with contextlib.suppress(OSError):
                self._sock.shutdown(socket.SHUT_RD)
