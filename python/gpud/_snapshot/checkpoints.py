"""Writes a worker's learner to a checkpoint, and fills a new worker from one.

The worker writes straight to a file with no name, so there is no copy in memory and the daemon
opens no path. The trial loads that file, and only then is it synced and named. A restore verifies
the pickles first, and the tensors' bytes while it reads them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from gpud._mirror.environment import current_directory
from gpud._pickling.state import state
from gpud._runtime.caller import Caller
from gpud._snapshot import (
    checkpoint_files,
    libraries,
    notebook,
    refusals,
    restoring,
)
from gpud._snapshot.archive import Form, Reader
from gpud._snapshot.live import Attempt
from gpud._system import whole_files
from gpud._system.errors import DaemonError, Error
from gpud._wire import faults


def _kind() -> str:
    return "learner" if notebook.current is None else "notebook"


def write(
    request: dict[str, Any], callers: Sequence[Caller], check: Callable[[], None]
) -> dict[str, Any]:
    """Takes a `CheckpointRequest`, and returns the `Checkpoint` with what it "lacks"."""
    facts, with_loss = {"kind": _kind(), "label": request["label"]}, request["with_loss"]
    with whole_files.Draft(request["path"]) as draft, Attempt(False, check) as attempt:
        form = Form(stands_alone=True, file=draft.fd, facts=facts, may_lose=with_loss)
        with draft.explaining():
            _, _, lacks = attempt.take(callers, form)
        if not with_loss:
            refusals.if_any(lacks, is_checkpoint=True)
        check()
        return {"path": draft.path, "nbytes": draft.commit(), "lacks": lacks}


def load(request: dict[str, Any], check: Callable[[], None]) -> None:
    """Takes a `Restore`. After a failure the daemon ends this worker."""
    path = request["path"]
    reader = Reader(checkpoint_files.open_for_reading(path), [], check, name=path)
    facts = checkpoint_files.check_kind(reader.facts, _kind(), path)
    libraries.check_python(facts, path)
    _move_here(reader.index["surroundings"])
    other: list[str] = []

    def compare() -> None:
        other.extend(libraries.differences(facts))
        if other and not request["any_libraries"]:
            options = {"learner": "any_libraries=True or --any-libraries"}
            raise DaemonError(
                f"{path} was written with other libraries: {', '.join(other)}",
                f"install those; or try these with {options.get(_kind(), '--any-libraries')}",
            )

    try:
        callers = restoring.restore(reader, after_imports=compare)
    except Exception as error:
        if isinstance(error, Error) or not other:
            raise
        message = f"{path} does not load with these libraries: {faults.explain(error)}"
        raise DaemonError(message, f"install {', '.join(other)}") from None
    if notebook.current is not None:
        notebook.current.begin_history()
    # The new learner has been given no work.
    state.outcomes = {}
    # As when they disconnect: what the learner has trained becomes its own.
    for caller in callers:
        caller.side.drop(list(caller.side.links.by_number))


def _move_here(saved: dict[str, Any]) -> None:
    """The new learner has its own creator's directory, processors and installed libraries."""
    changes = saved["changes"]
    changes["path"] = list(dict.fromkeys([*sys.path, *saved["own_path"]]))
    del changes["process"]
    saved["cwd"] = current_directory()
    saved["callers"] |= {"current": None, "left": {}}
