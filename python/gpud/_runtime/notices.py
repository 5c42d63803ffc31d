"""Sends replies and notices to the calling client, in order with the worker's output."""

from __future__ import annotations

import pickle
import socket

from gpud._pickling.pickling import Pickler
from gpud._runtime import asking, streams, transcript
from gpud._wire import frames, payload
from gpud._wire.payload import Payload

#: The client that called last, while it is connected.
listener: socket.socket | None = None


def reply(sock: socket.socket, kind: int, number: int, body: Payload = b"", flags: int = 0) -> None:
    streams.settle()
    try:
        frames.send(sock, kind, number, body, flags)
    except (BrokenPipeError, ConnectionResetError):
        # The client has gone, which the main loop sees next.
        return


def send(topic: str, value: object, is_built_in: bool = False) -> None:
    """A value of only built-in types needs no `Pickler`."""
    if asking.submitted is not None:
        transcript.note_notice(topic, value)
        # The client has gone on to other things, and must not find its directory changed.
        if topic == "settings":
            return
    if listener is not None and is_built_in:
        reply(listener, frames.NOTICE, 0, payload.pack([pickle.dumps((topic, value), 5)], []))
    elif listener is not None:
        reply(listener, frames.NOTICE, 0, Pickler().pickle((topic, value)).pack())
