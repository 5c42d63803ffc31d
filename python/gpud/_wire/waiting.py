"""Waits for the daemon's answer to a request, and shows the request's progress in the queue."""

from __future__ import annotations

import select
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from gpud._system.datagrams import Fd
from gpud._wire import channel

#: The least time between reports on the queue, whose figures change all the time.
_QUIET_SECONDS = 10
_TICK_MS = 100


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


#: A kernel that is being recovered replaces it, since it has no cell to print in.
show: Callable[[str], None] = to_stderr


def receive_answer(sock: socket.socket) -> tuple[Any, list[Fd]]:
    """Waits for the answer. Shows the first report on the queue at once, and later ones seldom."""
    shown = latest = None
    due = 0.0
    while True:
        while latest != shown:
            if time.monotonic() >= due:
                shown, due = latest, time.monotonic() + _QUIET_SECONDS
                show(f"gpud: {str(latest).removeprefix('gpud: ')}")
            elif _is_readable(sock):
                break
        answer, fds = channel.receive(sock)
        if answer is None or "Waiting" not in answer:
            return answer, fds
        latest = answer["Waiting"]


def _is_readable(sock: socket.socket) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(_TICK_MS))
