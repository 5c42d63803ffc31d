"""Takes a snapshot of a learner that goes on, with a trial worker that it asks the daemon for.

`daemon/src/api/snapshots.rs` is the other end.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence

from gpud._runtime import handles
from gpud._runtime.caller import Caller
from gpud._snapshot import jobs, notebook, refusals, snapshot
from gpud._snapshot.archive import Form
from gpud._snapshot.trial import Trial
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError
from gpud._wire import channel, faults
from gpud._wire.job import Cancelled, Job

#: How long a daemon that is there may take to answer.
_PATIENCE_SECONDS = 30
_NO_DAEMON = "the daemon cannot be reached"


class Attempt(contextlib.AbstractContextManager["Attempt"]):
    def __init__(self, is_for_recovery: bool, check: Callable[[], None] = lambda: None) -> None:
        try:
            self._sock = _connect()
            channel.send(self._sock, {"op": "snapshot", "is_for_recovery": is_for_recovery})
        except (OSError, IndexError):
            raise DaemonError(_NO_DAEMON, "start it, as with `gpud status`") from None
        request, links = self._answer()
        order = {"kind": "snapshot", "request": request, "handles": []}
        self.job = Job(order, [Fd(os.dup(self._sock.fileno()))])
        self._link, self._check = links[0].into_socket(), check
        self._is_for_recovery = is_for_recovery

    def __exit__(self, *_: object) -> None:
        if not self._is_for_recovery:
            # The daemon then ends the trial worker at once.
            self.job.run(lambda: (None, None), faults.describe)
        for each in (self.job, self._link, self._sock):
            each.close()

    def take(self, callers: Sequence[Caller], form: Form) -> tuple[Fd, list[Fd], list[str]]:
        """The snapshot, the files that it holds, and what it lacks."""

        def check() -> None:
            self._check()
            self.job.check()

        if (book := notebook.current) is not None:
            book.may_drop, book.dropped = form.may_lose, []
            book.write_history()
        try:
            present = [each for each in callers if each.may_return()]
            fd, files = snapshot.take(present, False, form, Trial(self._link, check), check)
            lacks = refusals.losses() if book is None else [*book.dropped, *book.losses()]
            return fd, files, list(dict.fromkeys(lacks))
        except Cancelled:
            if not self._is_for_recovery:
                # Whoever wants the checkpoint may still be there, and must hear why there is none.
                self._check()
                self._answer()
            raise
        finally:
            if book is not None:
                book.dropped = []

    def hand_over(self, callers: Sequence[Caller]) -> str | None:
        """Takes a snapshot for recovery. Returns what it lacks, once the daemon holds it."""
        form = Form(self.job.request["standalone"], may_lose=True, is_for_recovery=True)
        lacking: list[str] = []

        def work() -> tuple[object, Fd]:
            memfd, files, lacking[:] = self.take(callers, form)
            self.job.send_files(files)
            return refusals.listed(lacking) or None, memfd

        self.job.run(work, jobs.fault_of_saving)
        self._answer()
        return refusals.listed(lacking) or None

    def _answer(self) -> tuple[dict[str, object], list[Fd]]:
        answer, fds = None, list[Fd]()
        self._sock.settimeout(_PATIENCE_SECONDS)
        with contextlib.suppress(OSError):
            answer, fds = channel.receive(self._sock)
        self._sock.settimeout(None)
        if answer is None:
            raise DaemonError(_NO_DAEMON, "start it, as with `gpud status`")
        if fault := answer.get("Err"):
            raise DaemonError(fault["message"], fault["hint"], fault.get("reason"))
        return answer["Ok"], fds


def _connect() -> socket.socket:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return handles.connect(handles.address)
        except TimeoutError:
            if time.monotonic() > deadline:
                raise
