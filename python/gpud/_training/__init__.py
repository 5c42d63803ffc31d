"""Trains and runs models in a worker, for the gRPC API's typed calls and for `gpud.predict`.

Requests are the JSON form of the messages in `gpud.proto`. Files are parsed only here, and no code
in one runs. This module imports neither torch nor numpy, so that it can report a missing one.

- `calls`, `loop`, `stepping` and `schedules` perform each job, and train. Start there.
- `data`, `feed` and `order` read arrays, check them against the model, and go through epochs.
- `loading`, `loaded`, `resuming` and `generators` do the same for data from a function.
- `batches`, `results`, `scoring`, `losses` and `evaluation` lead from a batch to a loss.
- `checkpoint`, `saving`, `writing` and `formats` read and write files.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

from gpud import _adapters
from gpud._memory import watch
from gpud._runtime import recovery
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError, HostMemoryError, without_hint
from gpud._wire import faults
from gpud._wire.job import Job


def run_job(root: list[object], order: dict[str, Any], fds: list[Fd]) -> str | None:
    """Runs a job and answers on its channel. Returns the error that ruined the device, if any."""
    ruin = None

    def work() -> tuple[object, Fd | None]:
        _require("torch", "numpy")
        from gpud._training import calls

        result = calls.perform(root, job)
        if recovery.schedule is not None:
            recovery.schedule.catch_up(is_first=job.kind == "build")
        return result

    def recover(error: BaseException) -> faults.Fault:
        # A worker of the first release imports this module late, and cannot import that one.
        from gpud._pickling import failures

        nonlocal ruin
        fault = faults.describe(error, watch.current.holders(error) if watch.current else None)
        messages = faults.messages(error)
        failures.drop_frames(error)
        if (ruin := _adapters.ruin(messages)) is not None:
            hint = "the CUDA context is ruined, so the learner has ended; create a new one"
            return {"code": faults.ABORTED, "message": fault["message"], "hint": hint}
        if fault["code"] == faults.RESOURCE_EXHAUSTED:
            _adapters.free_memory()
        if job.kind == "predict" and isinstance(error, HostMemoryError) and not error.reason:
            fault["message"] = f"out of memory: {without_hint(error)}"
            fault["hint"] = "predictions are held in host memory, so predict the data in parts"
        return fault

    with contextlib.closing(Job(order, fds)) as job:
        job.run(work, recover)
    return ruin


def _require(*modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise DaemonError(
                f"{sys.executable} cannot import {module}: {error}",
                f"install {module} for it, or name another interpreter",
            ) from None
