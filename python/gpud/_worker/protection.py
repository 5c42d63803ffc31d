"""Takes the snapshots of a worker that goes on: checkpoints, and those for recovery.

Only a worker that takes one imports their code.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from gpud import _adapters
from gpud._memory.watch import Watch
from gpud._remote import lasting_keys
from gpud._runtime import notices, recovery
from gpud._runtime.caller import Caller
from gpud._system import overhead
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError, Error, TransferError, without_hint
from gpud._wire.job import Job

#: Tells whoever is calling whether there is a new snapshot, and any new complaint.
Tell = Callable[[bool, str | None], None]

JOBS = ("checkpoint", "load")
#: The daemon sets it to the seconds of `recover`.
_RECOVER = "GPUD_RECOVER"


class Protection:
    def __init__(
        self, callers: Callable[[], list[Caller]], watch: Watch, give_up: Callable[[str], NoReturn]
    ) -> None:
        self._callers, self._watch, self._give_up = callers, watch, give_up
        self._tell: Tell = _to_stderr
        self._complaint: str | None = None
        if every := os.environ.get(_RECOVER):
            recovery.schedule = recovery.Schedule(float(every), self._take)
            lasting_keys.are_wanted = True

    def after_call(self, may_have_changed: bool, is_first: bool) -> Error | None:
        """For a Python client's call. Returns why a new learner cannot be protected."""
        if (schedule := recovery.schedule) is None:
            return None
        schedule.is_behind |= may_have_changed
        if is_first or schedule.is_due:
            try:
                with self.telling(lambda *news: notices.send("snapshot", news)):
                    schedule.catch_up(is_first)
            except Error as error:
                return error
        return None

    def after_submitted_call(self) -> None:
        """A complaint goes to the call's output, since its client need not be there."""
        if recovery.schedule is not None:
            recovery.schedule.is_behind = True
        self.after_job()

    def after_job(self) -> None:
        if recovery.schedule is not None:
            recovery.schedule.catch_up()

    @contextlib.contextmanager
    def telling(self, tell: Tell) -> Iterator[None]:
        self._tell = tell
        try:
            yield
        finally:
            self._tell = _to_stderr

    def check_device(self) -> None:
        """With a snapshot to go back to, a ruined context is a crash, even if it was caught."""
        if recovery.schedule is not None and _adapters.ruin(["CUDA"]) is not None:
            self._give_up("an earlier operation on the GPU failed")

    def _take(self, is_first: bool) -> bool:
        from gpud._snapshot import live

        try:
            with self._own_work(), live.Attempt(is_for_recovery=True) as attempt:
                lacks = attempt.hand_over(self._callers())
        except Error as error:
            self.check_device()
            if is_first:
                kind = TransferError if error.reason == "not picklable" else DaemonError
                message = f"the learner could not be recovered after a crash: {without_hint(error)}"
                hint = error.hint.removeprefix("the learner is as it was").lstrip("; ")
                hint = "; or ".join(filter(None, (hint, "leave out `recover`")))
                raise kind(message, hint, error.reason) from None
            why = without_hint(error)
            self._report(False, f"keeps its older snapshot for recovery: {why}")
            return False
        for caller in self._callers():
            caller.saved_call = caller.last_call
        self._report(True, lacks and f"would come back from a crash without {lacks}")
        return True

    def _report(self, is_saved: bool, complaint: str | None) -> None:
        is_new, self._complaint = complaint != self._complaint, complaint
        self._tell(is_saved, complaint if is_new else None)

    def checkpoint(self, request: dict[str, Any], check: Callable[[], None]) -> dict[str, Any]:
        from gpud._snapshot import checkpoints

        with self._own_work():
            return checkpoints.write(request, self._callers(), check)

    def run_job(self, job: Job) -> None:
        from gpud._snapshot import checkpoints, jobs

        def load() -> tuple[None, Fd | None]:
            with overhead.restoring():
                checkpoints.load(job.request, job.check)
            if recovery.schedule is not None:
                recovery.schedule.catch_up(is_first=True)
            return None, None

        with contextlib.closing(job):
            if job.kind == "load":
                job.run(load, jobs.fault_of_loading)
            else:
                work = lambda: (self.checkpoint(job.request, job.check), None)  # noqa: E731
                job.run(work, jobs.fault_of_saving)
        self._watch.start_afresh()

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """What it takes of memory counts against no limit, and toward no call."""
        self._watch.catch_up()
        try:
            with overhead.uncharged():
                try:
                    yield
                finally:
                    # The snapshot's graph is in cycles, and holds all of the learner's objects.
                    gc.collect()
        finally:
            self._watch.start_afresh()


def _to_stderr(is_saved: bool, complaint: str | None) -> None:
    if complaint is not None:
        print(f"gpud: this learner {complaint}", file=sys.stderr)
