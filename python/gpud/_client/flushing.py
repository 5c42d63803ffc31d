"""Has a worker flush its files before a destroy that comes too soon for it to have done so."""

from __future__ import annotations

import contextlib
import time

from gpud._client.connection import Connection, HungUp
from gpud._wire import frames

#: An idle worker flushes by itself, long before this many seconds have passed since a call.
_RECENT = 5.0
#: A worker that is stopped, or busy for another client, must not hold up its destroy for longer.
_PATIENCE = 1.0


def flush(connection: Connection) -> None:
    is_recent = time.monotonic() < connection.answered_at + _RECENT
    if not is_recent or connection.in_call or connection.chain is not None:
        return
    # The thread that prints idle output may have the lock for a moment.
    if connection.lock.acquire(timeout=_PATIENCE / 10):
        try:
            with contextlib.suppress(HungUp, OSError):
                _sync(connection)
        finally:
            connection.lock.release()


def _sync(connection: Connection) -> None:
    connection.answered_at, due = float("-inf"), time.monotonic() + _PATIENCE
    number = connection.next_number()
    if connection.is_ready and connection.try_send(frames.SYNC, number, b""):
        while (left := due - time.monotonic()) > 0 and connection.has_frames(int(left * 1000)):
            frame = frames.receive(connection.sock, wait=False)
            if frame is None or (frame.kind, frame.number) == (frames.SYNC, number):
                return
            connection.deal_with(frame)
