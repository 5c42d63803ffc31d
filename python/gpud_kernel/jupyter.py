"""Owns the five sockets that Jupyter connects to, and reads and writes its messages."""

from __future__ import annotations

import contextlib
import functools
import hmac
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import zmq

from gpud_kernel.loop import Loop

PROTOCOL = "5.3"
_DELIMITER = b"<IDS|MSG>"
_KINDS = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "hb": zmq.ROUTER}
#: How many signatures are remembered, so that a request cannot be replayed to the next worker.
_REMEMBERED = 1 << 13
_LINGER_MS = 1000


class Message:
    """A message as it travels. Its parts are parsed only when they are needed."""

    def __init__(self, channel: str, frames: list[bytes]) -> None:
        self.channel, self.frames = channel, frames
        at = frames.index(_DELIMITER)
        self.route, self.signature, self.parts = (
            frames[:at],
            frames[at + 1],
            frames[at + 2 : at + 6],
        )
        self.header: dict[str, Any] = json.loads(self.parts[0])
        self.kind: str = self.header["msg_type"]

    @functools.cached_property
    def parent_id(self) -> object:
        return json.loads(self.parts[1]).get("msg_id")

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        return dict(json.loads(self.parts[2]))

    @functools.cached_property
    def content(self) -> dict[str, Any]:
        return dict(json.loads(self.parts[3].decode(errors="replace")))


def waiting(sock: zmq.Socket[bytes], most: int = 100) -> Iterator[list[bytes]]:
    """The messages that have arrived. There is a limit, so that a flood starves no other socket."""
    with contextlib.suppress(zmq.Again):
        for _ in range(most):
            if sock.closed:
                return
            yield sock.recv_multipart(zmq.NOBLOCK)


class Jupyter:
    def __init__(self, loop: Loop, connection: dict[str, Any]) -> None:
        #: Every worker takes this id too, since front ends take a new one for a restart.
        self.session = os.urandom(16).hex()
        self.signature_scheme: str = connection.get("signature_scheme", "hmac-sha256")
        self.on_request: Callable[[Message], None] = lambda message: None
        self._key: bytes = connection["key"].encode()
        self._seen: dict[bytes, None] = {}
        self._count = 0
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        for channel, kind in (_KINDS | {"iopub": zmq.XPUB}).items():
            sock = self._sockets[channel] = loop.context.socket(kind)
            sock.linger = _LINGER_MS
            sock.setsockopt(zmq.XPUB_VERBOSE if kind == zmq.XPUB else zmq.ROUTER_HANDOVER, 1)
            if secret := connection.get("curve_secretkey"):
                sock.curve_secretkey, sock.curve_server = secret.encode(), True
            transport, port = connection["transport"], connection[f"{channel}_port"]
            sock.bind(f"{transport}://{connection['ip']}{':' if transport == 'tcp' else '-'}{port}")
            loop.watch(sock, functools.partial(self._hear, channel))

    def _hear(self, channel: str) -> None:
        for frames in waiting(self._sockets[channel]):
            if channel == "hb":
                self.forward(channel, frames)
            elif channel == "iopub":
                self._welcome(frames[0])
            elif (message := self._verified(channel, frames)) is not None:
                self.on_request(message)

    def _welcome(self, event: bytes) -> None:
        if event[:1] == b"\x01":
            content = {"subscription": event[1:].decode(errors="replace")}
            topic = [event[1:]] if event[1:] else []
            self.forward("iopub", [*topic, *self.make("iopub_welcome", content)])

    def _verified(self, channel: str, frames: list[bytes]) -> Message | None:
        """None for what is garbled, forged or repeated, which ipykernel ignores too."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = Message(channel, frames)
            is_signed = hmac.compare_digest(message.signature, self._sign(message.parts))
            if self._key and (not is_signed or message.signature in self._seen):
                return None
            self._seen[message.signature] = None
            if len(self._seen) > _REMEMBERED:
                del self._seen[next(iter(self._seen))]
            if type(message.header["msg_id"]) is str and message.content is not None:
                return message
        return None

    def _sign(self, parts: list[bytes]) -> bytes:
        digest = self.signature_scheme.removeprefix("hmac-")
        return (
            hmac.new(self._key, b"".join(parts), digest).hexdigest().encode() if self._key else b""
        )

    def forward(self, channel: str, frames: list[bytes]) -> None:
        self._sockets[channel].send_multipart(frames)

    def publish(self, request: Message, kind: str, content: dict[str, Any]) -> None:
        self.forward("iopub", [kind.encode(), *self.make(kind, content, request)])

    def reply(self, request: Message, content: dict[str, Any]) -> None:
        kind = request.kind.removesuffix("_request") + "_reply"
        self.forward(request.channel, [*request.route, *self.make(kind, content, request)])

    def make(self, kind: str, content: object, parent: Message | None = None) -> list[bytes]:
        self._count += 1
        now = time.time()
        header = {
            "msg_id": f"{self.session}_front_{self._count}",
            "msg_type": kind,
            "session": self.session,
            "username": os.environ.get("USER", "username"),
            "date": time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f"{now % 1:.6f}Z"[1:],
            "version": PROTOCOL,
        }
        parts = [json.dumps(header).encode(), parent.parts[0] if parent else b"{}", b"{}"]
        parts.append(json.dumps(content).encode())
        return [_DELIMITER, self._sign(parts), *parts]

    def close(self) -> None:
        """Waits a moment for the last replies to leave."""
        self._sockets["shell"].context.destroy()
