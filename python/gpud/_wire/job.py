"""Runs one job that the daemon has given a worker, and answers on that job's own channel."""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from gpud._system import memory
from gpud._system.datagrams import Fd
from gpud._wire import channel
from gpud._wire.faults import Fault

#: Fast steps are reported together. Waking the daemon and its client for each one would take
#: processors from training.
_REPORT_SECONDS = 0.05


class Cancelled(BaseException):
    """The caller has gone."""


@dataclass
class File:
    """A handle that the daemon has passed to a job, opened as a file."""

    #: The file's name in error messages.
    name: str
    fd: Fd

    def open(self) -> BinaryIO:
        # Opened anew, since other processes share the descriptor's position.
        return open(f"/proc/self/fd/{self.fd.fileno()}", "rb")

    def map(self) -> memoryview:
        size = os.fstat(self.fd.fileno()).st_size
        return memory.map_file(self.fd.fileno(), size) if size else memoryview(b"")


class Job:
    #: Hears a typed job's messages, and says when one that is detached has been cancelled.
    #: The default is for a job that a worker of the first release has made.
    _follower: Any = None

    def __init__(self, order: dict[str, Any], fds: list[Fd]) -> None:
        # The daemon marks a job that a worker of the first release must refuse.
        self.kind: str = order["kind"].removesuffix(" with recipes")
        self.request: dict[str, Any] = order["request"]
        self.files = {
            id: File(label or id, fd)
            for (id, label), fd in zip(order["handles"], fds[1:], strict=True)
        }
        self._sock = fds[0].into_socket()
        self._hangup = select.poll()
        self._hangup.register(self._sock, select.POLLIN)
        self._follower = order.get("follower")
        self._unreported: list[dict[str, Any]] = []
        self._report_due = 0.0

    def run(
        self,
        work: Callable[[], tuple[object, Fd | None]],
        fault_of: Callable[[BaseException], Fault],
    ) -> bool:
        """Sends the result and the file that `work` gives, or its fault. True if it succeeded."""
        pid = os.getpid()
        try:
            self.check()
            result, file = work()
        except Cancelled:
            return False
        except BaseException as error:
            if os.getpid() != pid:
                # A child that the user's code forked must not come back to answer calls.
                os._exit(1)
            failures = [error]
        else:
            self._flush()
            self._send({"op": "done", "result": result}, [file] if file else [])
            return True
        self._flush()
        # Outside the handler, so that `fault_of` can let go of the failed work's frames.
        self._send({"op": "failed", "fault": fault_of(failures.pop())})
        return False

    def check(self) -> None:
        """Raises if the caller has gone. The daemon writes no more, so any event means that."""
        if self._follower is not None and self._follower.is_detached:
            self._follower.check()
        elif self._hangup.poll(0):
            raise Cancelled

    def wait(self) -> None:
        """Returns once the daemon has closed the channel."""
        self._hangup.poll()

    def report(self, progress: dict[str, Any]) -> None:
        self._unreported.append(progress)
        if time.monotonic() >= self._report_due:
            self._flush()

    def send_files(self, files: Sequence[Fd]) -> None:
        """Gives the daemon files to hold along with the job's result."""
        for batch in channel.batches(files):
            self._send({"op": "files"}, batch)

    def receive_files(self) -> list[Fd]:
        """The files that the daemon has held. Call this before `run`."""
        batches = range(self.request.get("batches", 0))
        return [fd for _ in batches for fd in channel.receive(self._sock)[1]]

    def close(self) -> None:
        self._sock.close()

    def _flush(self) -> None:
        if self._unreported:
            self._send({"op": "progress", "steps": self._unreported})
        self._unreported, self._report_due = [], time.monotonic() + _REPORT_SECONDS

    def _send(self, message: object, fds: Iterable[Fd] = ()) -> None:
        if self._follower is not None:
            self._follower.hear(message, is_heard=not self._hangup.poll(0))
        # A caller that has gone is noticed at the next step boundary.
        with contextlib.suppress(BrokenPipeError, ConnectionError):
            channel.send(self._sock, message, list(fds))
