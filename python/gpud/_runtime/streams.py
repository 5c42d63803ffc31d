"""Keeps the worker's stdout and stderr unbuffered, and in order with each other and with replies.

Both are pipes that the keeper reads. Order across two pipes has to be made: the keeper reads
standard output first, and a write that could overtake another waits for the keeper to catch up.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import io
import os
import select
import socket
import sys
import termios
import threading
from collections.abc import Sequence
from typing import Any

from gpud._runtime import prompts
from gpud._system import memfds
from gpud._system.datagrams import Fd
from gpud._wire import channel

_EMPTY = bytes(4)
#: So many fit in a message, however JSON escapes them.
_NOTE_CHARACTERS = 4096


class _Keeper:
    def __init__(self, stdout: Fd, stderr: Fd, sock: socket.socket) -> None:
        # Our own copies, since the user may point descriptors 1 and 2 elsewhere.
        self.stdout, self.stderr, self.sock = stdout, stderr, sock
        self._notices = select.poll()
        self._notices.register(sock, select.POLLIN)
        self._lock = threading.RLock()
        self._asked = self._done = 0
        #: How much the learner had written at the last flush. An older keeper does not say.
        self.written: int | None = None

    def is_behind(self) -> bool:
        # Check the pipes first, since the keeper sends its notice before it empties a pipe.
        if _holds_data(self.stdout) or _holds_data(self.stderr):
            return True
        with self._lock:
            return self._done < self._asked or bool(self._notices.poll(0))

    def flush(self) -> None:
        with self._lock:
            self._asked = ticket = self._asked + 1
            try:
                channel.send(self.sock, {"op": "flush", "ticket": ticket})
            except OSError:
                return
            while self._done < ticket:
                # With a timeout, because a signal handler that prints may take our answer.
                waiting = select.poll()
                waiting.register(self.sock, select.POLLIN)
                if waiting.poll(100):
                    answer, _ = channel.receive(self.sock)
                    self._done = ticket if answer is None else answer.get("ticket", self._done)
                    self.written = (answer or {}).get("written", self.written)

    def tell(self, op: str, fds: Sequence[Fd] = (), **fields: object) -> None:
        """Sends what an older keeper would hang up on, unless this is one."""
        if self.written is None:
            self.flush()
        if self.written is not None:
            with contextlib.suppress(OSError):
                channel.send(self.sock, {"op": op, **fields}, fds)


_keeper: _Keeper | None = None


def _holds_data(pipe: Fd) -> bool:
    return fcntl.ioctl(pipe.fileno(), termios.FIONREAD, _EMPTY) != _EMPTY


class _Ordered(io.FileIO):
    def write(self, data: Any, /) -> int:
        keeper, is_stdout = _keeper, self.fileno() == 1
        if keeper and is_stdout and _holds_data(keeper.stderr):
            keeper.flush()
        left = whole = memoryview(data).cast("B")
        while left:
            left = left[super().write(left) or 0 :]
        if keeper and not is_stdout:
            keeper.flush()
        return len(whole)


def install() -> None:
    for number, name in ((1, "stdout"), (2, "stderr")):
        raw = _Ordered(number, "w", closefd=False)
        raw.name = f"<{name}>"
        text = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, text)
        setattr(sys, f"__{name}__", text)
    prompts.install()


def is_own(file: object) -> bool:
    """Whether this is standard output or error, as `install` made it."""
    return type(file) is _Ordered or file is sys.__stdout__ or file is sys.__stderr__


def attach(stdout: Fd, stderr: Fd, sock: socket.socket) -> None:
    global _keeper
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    _keeper = _Keeper(stdout, stderr, sock)
    os.register_at_fork(after_in_child=_detach)
    # A segfault's Python traceback then reaches the error that the caller gets.
    faulthandler.enable(2)


def _detach() -> None:
    """A forked child prints to the same pipes, but must not take the keeper's answers."""
    global _keeper
    if _keeper is not None:
        _keeper.sock.close()
    _keeper = None


def redirect(client: socket.socket) -> None:
    """Sends later output to this client."""
    if _keeper is not None:
        channel.send(_keeper.sock, {"op": "sink"}, [Fd(os.dup(client.fileno()))])
        _keeper.flush()


def settle() -> None:
    """Returns once all that has been written is on its way to the client."""
    if _keeper is not None and _keeper.is_behind():
        _keeper.flush()


def written() -> int | None:
    """How many bytes of output the learner has written."""
    if _keeper is not None:
        _keeper.flush()
    return None if _keeper is None else _keeper.written


def note(text: str) -> None:
    """Adds to the output that is kept for a wait and for `gpud logs`. No client is sent it."""
    for at in range(0, len(text), _NOTE_CHARACTERS):
        if _keeper is not None:
            _keeper.tell("note", text=text[at : at + _NOTE_CHARACTERS])


def discard_untaken() -> None:
    """Drops the output that the next client would get because the last one has gone."""
    if _keeper is not None:
        _keeper.tell("discard")


def save(start: int) -> bytes:
    """The output that is kept from this place on, for `recall` in a later worker."""
    if _keeper is None:
        return b""
    with open(memfds.create("gpud-output").detach(), "rb") as file:
        _keeper.tell("save", [Fd(os.dup(file.fileno()))], **{"from": start})
        _keeper.flush()
        file.seek(0)
        return file.read()


def recall(saved: bytes) -> None:
    if _keeper is not None:
        _keeper.tell("recall", [memfds.write([saved])])
        _keeper.flush()
