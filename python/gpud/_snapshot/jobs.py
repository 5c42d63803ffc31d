"""Runs the jobs "park" and "restore", which the daemon gives a worker."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from functools import partial

from gpud._runtime import outcomes, streams
from gpud._runtime.caller import Caller
from gpud._snapshot import refusals, restoring, snapshot
from gpud._snapshot.archive import Form, Reader
from gpud._snapshot.trial import Trial
from gpud._system.datagrams import Fd
from gpud._system.errors import (
    FILE_SIZE_LIMIT,
    DaemonError,
    HostMemoryError,
    InvalidRequest,
    TransferError,
    without_hint,
)
from gpud._system.out_of_memory import is_out_of_memory
from gpud._wire import faults
from gpud._wire.job import Job


def park(
    job: Job,
    callers: Sequence[Caller],
    idle_for: float,
    is_wanted: Callable[[], bool],
) -> bool:
    """Sends the daemon a snapshot, and waits for its decision. False if none was sent."""
    idle_seconds = job.request.get("idle_seconds")

    def check() -> None:
        job.check()
        if idle_seconds is not None and (idle_for < idle_seconds or is_wanted()):
            raise DaemonError("the learner is in use", reason="in use")

    def work() -> tuple[None, Fd]:
        check()
        present = [caller for caller in callers if caller.may_return()]
        if "trial" not in job.files:
            raise DaemonError(
                "the daemon is of an older release, which cannot try a snapshot first",
                "the learner is as it was; restart the daemon, which keeps every learner",
            )
        refusals.before_saving(job.request)
        with job.files.pop("trial").fd.into_socket() as link:
            lossless = bool(job.request.get("lossless"))
            form = Form(bool(job.request.get("standalone")))
            memfd, files = snapshot.take(present, lossless, form, Trial(link, check), check)
        refusals.after_saving(job.request)
        streams.settle()
        check()
        job.send_files(files)
        return None, memfd

    if is_taken := job.run(work, fault_of_saving):
        job.wait()
    return is_taken


def restore(job: Job) -> list[Caller]:
    """Restores the learner and returns its clients. After a failure the daemon ends this worker."""
    callers: list[Caller] = []
    files = job.receive_files()

    def work() -> tuple[None, None]:
        callers.extend(restoring.restore(Reader(job.files.pop("snapshot").fd, files, job.check)))
        outcomes.resume(went_back := bool(job.request.get("went_back")))
        for caller in callers:
            caller.has_lost_work |= went_back
        gc.collect()
        return None, None

    job.run(work, partial(_fault, "restore the learner", "it is still parked, and nothing is lost"))
    return [caller for caller in callers if caller.may_return()]


def fault_of_saving(error: BaseException) -> faults.Fault:
    return _fault("make the snapshot", "the learner is as it was", error)


def fault_of_loading(error: BaseException) -> faults.Fault:
    return _fault("restore the checkpoint", "the file is as it was", error)


def _fault(task: str, outcome: str, error: BaseException) -> faults.Fault:
    if isinstance(error, HostMemoryError) and error.reason == FILE_SIZE_LIMIT:
        error = DaemonError(f"cannot {task}: {without_hint(error)}", f"{outcome}; {error.hint}")
    elif isinstance(error, HostMemoryError):
        message = f"cannot {task}: {without_hint(error)}"
        error = DaemonError(message, f"{outcome}; free some host memory", "host memory")
    elif not isinstance(error, DaemonError | InvalidRequest | TransferError):
        is_short = is_out_of_memory(error)
        error = DaemonError(
            f"cannot {task}: {faults.explain(error)}",
            f"{outcome}; {'free some memory' if is_short else 'put that right'}, and try again",
            "out of memory" if is_short else None,
        )
    return faults.describe(error)
