"""Connects to one worker: its call socket for gpud's messages, and ipykernel's for Jupyter's."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from gpud._system.datagrams import Fd
from gpud._wire import channel, kernel

from gpud_kernel.jupyter import Message, waiting
from gpud_kernel.loop import Loop


class Link:
    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        on_news: Callable[[dict[str, Any] | None, list[Fd]], None],
        on_message: Callable[[Message], None],
    ) -> None:
        """`on_news` gets the worker's own messages, and None once it has hung up."""
        self._loop, self._sock = loop, sock
        self._on_news, self._on_message = on_news, on_message
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        #: Whether requests can be sent, and none of their output would be missed.
        self.is_ready = False
        loop.watch(sock.fileno(), self.hear_news)

    def connect(self, folder: int, pid: int) -> None:
        # ipykernel sends its requests for input to whoever sent the cell.
        identity = os.urandom(8).hex().encode()
        for name, port in kernel.PORTS.items():
            sock = self._loop.context.socket(zmq.SUB if name == "iopub" else zmq.DEALER)
            sock.linger, sock.identity, sock.rcvhwm, sock.sndhwm = 0, identity, 0, 0
            if name == "iopub":
                sock.subscribe(b"")
            sock.connect(f"ipc:///proc/self/fd/{folder}/{pid}-{port}")
            self._sockets[name] = sock
            self._loop.watch(sock, functools.partial(self._hear, name))

    def tell(self, op: str, fds: Sequence[Fd] = (), **fields: object) -> None:
        # If the worker has gone, reading shows that next.
        with contextlib.suppress(BrokenPipeError, ConnectionError):
            channel.send(self._sock, {"op": op, **fields}, fds)

    def send(self, channel: str, frames: list[bytes]) -> None:
        self._sockets[channel].send_multipart(frames)

    def hear_news(self) -> None:
        """Takes all that the worker has said so far."""
        while self._sock.fileno() >= 0 and select.select([self._sock], [], [], 0)[0]:
            self._on_news(*channel.receive(self._sock))

    def _hear(self, name: str, most: int = 100) -> None:
        for frames in waiting(self._sockets[name], most):
            self.is_ready |= name == "iopub"
            self._on_message(Message(name, frames))

    def hear_output(self) -> None:
        """Takes all of ipykernel's messages that have arrived."""
        for name in self._sockets:
            self._hear(name, sys.maxsize)

    def close(self) -> None:
        self.hear_output()
        for sock in self._sockets.values():
            self._loop.forget(sock)
            sock.close()
        self._loop.forget(self._sock.fileno())
        self._sock.close()
