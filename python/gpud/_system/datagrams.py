"""Sends and receives datagrams with file descriptors, on SOCK_SEQPACKET sockets.

A datagram is sent whole or not at all, so Ctrl-C or a crash never leaves half a message.
"""

from __future__ import annotations

import array
import errno
import os
import socket
import struct
from collections.abc import Callable, Sequence

from gpud._system.errors import TransferError

#: The longest body that travels in a datagram. Longer ones travel in a memfd.
INLINE_BYTES = 32 << 10

_CAPACITY = INLINE_BYTES + 64
_FD_SPACE = socket.CMSG_SPACE(16 * 4)
# Plain integers: operations on the socket module's enums cost more than the system calls.
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
_NOSIGNAL = int(socket.MSG_NOSIGNAL)
_CTRUNC, _TRUNC = int(socket.MSG_CTRUNC), int(socket.MSG_TRUNC)
DONTWAIT = int(socket.MSG_DONTWAIT)


class Fd:
    """A descriptor that is closed with its last reference, whatever exception is passing."""

    __slots__ = ("_number",)

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number

    def detach(self) -> int:
        number, self._number = self._number, -1
        return number

    def replace(self, number: int) -> None:
        self.close()
        self._number = number

    def close(self, _close: object = os.close) -> None:
        if self._number >= 0:
            _close(self.detach())  # type: ignore[operator]  # `os` may be gone at shutdown

    __del__ = close

    def into_socket(self) -> socket.socket:
        adopted = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, self.detach())
        # The user may have called socket.setdefaulttimeout.
        adopted.settimeout(None)
        return adopted


def garbled(how: str) -> TransferError:
    hint = "look for code that writes to descriptors that it did not open"
    return TransferError(f"a message between gpud's processes is damaged: {how}", hint)


def pair() -> tuple[socket.socket, Fd]:
    """A new connection: this process's end, and the one to give away."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.settimeout(None)
    theirs.settimeout(None)
    return ours, Fd(theirs.detach())


def wake_for_signals(sock: socket.socket) -> None:
    """Makes `receive` return to Python now and then.

    A Ctrl-C that lands just before the system call, or in another thread, would not interrupt it.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 100_000))


def send(sock: socket.socket, data: bytes, fds: Sequence[Fd] = (), flags: int = 0) -> None:
    if fds:
        numbers = array.array("i", [fd.fileno() for fd in fds])
        sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)], flags | _NOSIGNAL)
    else:
        sock.send(data, flags | _NOSIGNAL)


def peek(sock: socket.socket, waiting: Callable[[], object] = tuple) -> int | None:
    """Waits for a datagram, and gives its first byte. None once the other end has closed."""
    while True:
        try:
            return next(iter(sock.recv(1, socket.MSG_PEEK)), None)
        except (ConnectionResetError, BlockingIOError):
            pass
        waiting()


def receive(
    sock: socket.socket, flags: int = 0, waiting: Callable[[], object] = tuple
) -> tuple[bytes, list[Fd]]:
    """One datagram, which is empty once the other end has closed. Each wake calls `waiting`."""
    while True:
        try:
            data, control, truncated, _ = sock.recvmsg(_CAPACITY, _FD_SPACE, flags | _CLOEXEC)
        except ConnectionResetError:
            # A peer that exits with unread messages causes one reset, before its own last messages.
            continue
        except BlockingIOError:
            if flags & DONTWAIT:
                raise
            waiting()
            continue
        fds = [Fd(n) for *_, rights in control for n in array.array("i", rights)] if control else []
        if truncated & _CTRUNC:
            raise OSError(errno.EMFILE, "too many open files; raise the limit with `ulimit -n`")
        if truncated & _TRUNC:
            raise garbled("a datagram is too long")
        return data, fds
