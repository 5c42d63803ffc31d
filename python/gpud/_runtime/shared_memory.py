"""Lists the named shared memory and semaphores that a learner makes, for removal when it ends.

This replaces multiprocessing's tracker, which would die with the worker, or take a parking for the
end. `wire/src/shared_memory.rs` reads the list.

The list covers a learner or a command, and their Python children. What they only open is left
alone, as is what is passed to `resource_tracker.unregister`. The files of torch's `file_system`
strategy and of joblib go with the worker whose processes made them.

Some files stay, as they do without gpud when a program's whole process tree is killed:

- those of a Python that starts with `-E`, `-I` or a replaced `PYTHONPATH`, if it is killed;
- other files in `/dev/shm`, and torch's from a loader's process that has exited, if the learner is
  destroyed or crashes while they are in use;
- those of a parked learner whose client exits while no daemon runs.
"""

from __future__ import annotations

import multiprocessing
from multiprocessing import resource_tracker
from typing import Any

from gpud._startup.sitecustomize import PREFIXES, note_shared

_register, _unregister = resource_tracker.register, resource_tracker.unregister


class _List:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (self._folder,)

    def register(self, name: Any, kind: str) -> None:
        if kind not in PREFIXES:
            _register(name, kind)
        note_shared(self._folder, name, kind, True)

    def unregister(self, name: Any, kind: str) -> None:
        if kind not in PREFIXES:
            _unregister(name, kind)
        note_shared(self._folder, name, kind, False)


def install(folder: str) -> object:
    listed = _List(folder)
    resource_tracker.register = listed.register  # type: ignore[assignment]
    resource_tracker.unregister = listed.unregister  # type: ignore[assignment]
    # A spawned child unpickles this table, and so lists its own too.
    multiprocessing.current_process()._config["gpud"] = listed  # type: ignore[attr-defined]
    return listed
