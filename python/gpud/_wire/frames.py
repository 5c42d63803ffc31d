"""Sends and receives the frames that a client and a worker exchange on their call socket.

The keeper writes the worker's output to the same socket, so the client sees one ordered stream.
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Callable, Sequence

from gpud._system import datagrams
from gpud._system.datagrams import Fd
from gpud._wire.payload import Payload

# From the keeper: this one byte, then the output.
STDOUT, STDERR = 1, 2
# From the client.
HELLO = 3  # with the pipe on which it writes the number of a call to interrupt
CONTEXT = 4  # changes to its directory, path, environment and the like
CALL = 5  # with the memfd of a new tray, if it uses one
RELEASE = 6  # proxies that it has dropped
# In both directions: the worker answers a SYNC with a SYNC, once all earlier frames are handled.
SYNC = 7
# From the worker.
RESULT = 8
RAISED = 9
NEED_HANDLE = 10  # a handle's id, with a socket on which to send its memfd
NOTICE = 11  # a topic and a value: a log record, something to display, and so on
CALLBACK = 12  # a call to an object of the client's, with a socket for the reply
WRITE_BACK = 13  # what a call has changed in the client's objects
REPORT = 14  # what has become of the client's links
# For submitted calls: see `submitting`. The first three are from the client.
PART, SUBMIT, SEEN, PROGRESS, OUTCOME = range(20, 25)

#: The call was interrupted, and the user's code dealt with that.
HANDLED_INTERRUPT = 1
#: The error has ruined the CUDA context, and the learner is being ended.
FATAL = 2
_SPILLED = 128

_HEADER = struct.Struct("<BBQ")
CALL_NUMBER = struct.Struct("<Q")
#: In place of a call's number: asks which names the running call's loops use.
WHICH_LOOPS = 0


class Frame:
    __slots__ = ("body", "fds", "flags", "kind", "number")

    def __init__(self, kind: int, flags: int, number: int, body: Payload, fds: list[Fd]) -> None:
        self.kind, self.flags, self.number = kind, flags, number
        self.body, self.fds = body, fds

    @property
    def data(self) -> bytes:
        """The body of a frame that is always short."""
        assert isinstance(self.body, bytes)
        return self.body


def send(
    sock: socket.socket,
    kind: int,
    number: int = 0,
    body: Payload = b"",
    flags: int = 0,
    fds: Sequence[Fd] = (),
    wait: bool = True,
) -> None:
    if not isinstance(body, bytes):
        fds = [*fds, body]
        body, flags = b"", flags | _SPILLED
    header = _HEADER.pack(kind, flags, number)
    datagrams.send(sock, header + body, fds, 0 if wait else datagrams.DONTWAIT)


def receive(
    sock: socket.socket, wait: bool = True, waiting: Callable[[], object] = tuple
) -> Frame | None:
    """One frame, or None once the other end has closed."""
    data, fds = datagrams.receive(sock, 0 if wait else datagrams.DONTWAIT, waiting)
    if not data:
        return None
    if data[0] <= STDERR or len(data) < _HEADER.size:
        return Frame(data[0], 0, 0, data[1:], fds)
    kind, flags, number = _HEADER.unpack_from(data)
    if not flags & _SPILLED:
        return Frame(kind, flags, number, data[_HEADER.size :], fds)
    if not fds:
        raise datagrams.garbled("its memfd is missing")
    return Frame(kind, flags ^ _SPILLED, number, fds.pop(), fds)
