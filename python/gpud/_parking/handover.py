"""Takes the snapshot of an old worker, with the new gpud loaded beside the old one."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn

#: Importing this module changes the interpreter, so the old copy is kept and no new one is loaded.
_NOTEBOOK = "gpud._worker.notebook"


def park(old_job: Any, root: list[object], *arguments: Any) -> Any:
    with _second_copy() as old:
        from gpud._snapshot import jobs
        from gpud._wire.job import Job

        _copy_state(old, root)
        _pickle_old_objects(old)
        job = object.__new__(Job)
        vars(job).update(vars(old_job))
        vars(jobs)["streams"] = old["gpud._worker.streams"]
        return jobs.park(job, *arguments)


@contextlib.contextmanager
def _second_copy() -> Iterator[dict[str, Any]]:
    """Yields the old modules, while imports of gpud give new ones."""

    def take() -> dict[str, Any]:
        names = [n for n in sys.modules if n.partition(".")[0] == "gpud" and n != _NOTEBOOK]
        return {name: sys.modules.pop(name) for name in names}

    old = take()
    try:
        yield old
    finally:
        take()
        sys.modules.update(old)


def _copy_state(old: dict[str, Any], root: list[object]) -> None:
    from gpud._pickling.state import state
    from gpud._system import grant

    context, definitions = old["gpud._worker.context"], old["gpud._wire.definitions"]
    state.root[:] = root
    state.functions.update(definitions.functions)
    state.homes.update(definitions.homes)
    state.patches, state.loggers = old["gpud._wire.patches"].applied, context.loggers
    state.deferred = dict(enumerate(context.deferred()))
    if cells := old.get("gpud._worker.cells"):
        state.cells, state.assigned, state.given = cells.describe()
    first = old["gpud._worker.limit"].first_environment
    grant.first_environment.update({b"GPUD_GPUS": first.get(b"CUDA_VISIBLE_DEVICES", b"")} | first)


def _pickle_old_objects(old: dict[str, Any]) -> None:
    """Makes the snapshot name the old classes and functions as their own release would."""
    from gpud._snapshot import ways

    ways.Ways.old_definitions = {
        id(value): (module, name)
        for module, members in old.items()
        for name, value in vars(members).items()
        if isinstance(value, type | types.FunctionType) and value.__module__ == module
    }
    vars(ways)["Caller"] = old["gpud._worker.caller"].Caller
    vars(ways)["Proxy"] = old["gpud._client.proxy"].Proxy


def take_over() -> NoReturn:
    """For a worker that has some of its own code for parking, and needs a part that has gone."""
    vars(sys.modules["gpud._parking.jobs"])["park"] = park
    raise ImportError("gpud has been upgraded under this worker; the next attempt will work")
