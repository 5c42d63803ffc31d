"""Lists the named shared memory and semaphores that a learner makes, for removal when it ends.

This replaces multiprocessing's tracker, which would die with the worker, or take a parking for the
end. `wire/src/shared_memory.rs` reads the list.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from multiprocessing import resource_tracker
from typing import Any

_SHARED = "/dev/shm"
#: How the name of each kind's file begins.
_PREFIXES = {"shared_memory": "", "semaphore": "sem."}
_register, _unregister = resource_tracker.register, resource_tracker.unregister


class _List:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (self._folder,)

    def register(self, name: Any, kind: str) -> None:
        if kind not in _PREFIXES:
            return _register(name, kind)
        # `SharedMemory` also registers what it only opens, which is its maker's to remove.
        if sys._getframe(1).f_locals.get("create", True):
            self.unregister(name, kind)
            file = _file(name, kind)
            # Whoever made it must still get it, even if it has no room or has gone.
            with contextlib.suppress(OSError):
                os.makedirs(self._folder, 0o700, exist_ok=True)
                os.symlink(str(os.stat(f"{_SHARED}/{file}").st_ino), f"{self._folder}/{file}")

    def unregister(self, name: Any, kind: str) -> None:
        if kind not in _PREFIXES:
            return _unregister(name, kind)
        with contextlib.suppress(OSError):
            os.unlink(f"{self._folder}/{_file(name, kind)}")


def _file(name: str, kind: str) -> str:
    return _PREFIXES[kind] + name.lstrip("/")


def install(folder: str) -> object:
    listed = _List(folder)
    resource_tracker.register = listed.register  # type: ignore[assignment]
    resource_tracker.unregister = listed.unregister  # type: ignore[assignment]
    # A spawned child unpickles this table, and so lists its own too.
    multiprocessing.current_process()._config["gpud"] = listed  # type: ignore[attr-defined]
    return listed
