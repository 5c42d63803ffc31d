"""One job: its request, its handles, and its channel to the daemon."""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO

from gpud._wire import channel, memfds, memory
from gpud._wire.datagrams import Fd

#: Fast steps are reported together. Waking the daemon and its client for each one would take
#: processors from training.
_REPORT_SECONDS = 0.05


class Cancelled(BaseException):
    """The caller has gone."""


@dataclass
class File:
    """A handle."""

    #: What errors call it.
    name: str
    fd: Fd

    def open(self) -> BinaryIO:
        # Opened anew, since other processes share the descriptor's position.
        return open(f"/proc/self/fd/{self.fd.fileno()}", "rb")

    def map(self) -> memoryview:
        size = os.fstat(self.fd.fileno()).st_size
        return memory.map_copy_on_write(self.fd.fileno(), size) if size else memoryview(b"")


def seal(parts: Iterable[bytes | memoryview]) -> Fd:
    """A memfd of these bytes, fit to become a handle."""
    memfd = memfds.create()
    with open(memfd.fileno(), "wb", closefd=False) as file:
        for part in parts:
            memory.require(len(part))
            file.write(part)
    memfds.seal(memfd)
    return memfd


class Job:
    def __init__(self, order: dict[str, Any], fds: list[Fd]) -> None:
        self.kind: str = order["kind"]
        self.request: dict[str, Any] = order["request"]
        self.files = {
            id: File(label or id, fd)
            for (id, label), fd in zip(order["handles"], fds[1:], strict=True)
        }
        self._sock = fds[0].into_socket()
        self._hangup = select.poll()
        self._hangup.register(self._sock, select.POLLIN)
        self._unreported: list[dict[str, Any]] = []
        self._report_due = 0.0

    def check(self) -> None:
        """Raises if the caller has gone. The daemon never writes, so any event means that."""
        if self._hangup.poll(0):
            raise Cancelled

    def wait(self) -> None:
        """Returns once the daemon has closed the channel."""
        self._hangup.poll()

    def report(self, progress: dict[str, Any]) -> None:
        self._unreported.append(progress)
        if time.monotonic() >= self._report_due:
            self._flush()

    def finish(self, result: object, file: Fd | None) -> None:
        self._flush()
        self._send({"op": "done", "result": result}, [file] if file else [])

    def fail(self, fault: dict[str, Any]) -> None:
        self._flush()
        self._send({"op": "failed", "fault": fault})

    def close(self) -> None:
        self._sock.close()

    def _flush(self) -> None:
        if self._unreported:
            self._send({"op": "progress", "steps": self._unreported})
        self._unreported, self._report_due = [], time.monotonic() + _REPORT_SECONDS

    def _send(self, message: object, fds: Iterable[Fd] = ()) -> None:
        # A caller that has gone is noticed at the next step boundary.
        with contextlib.suppress(BrokenPipeError, ConnectionError):
            channel.send(self._sock, message, list(fds))
