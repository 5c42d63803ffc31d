"""Has the first learner's fork server make its imports while this process makes its own.

It only guesses at that learner's request. A wrong guess costs an unused server, which soon exits.

It prints nothing, raises nothing and opens no session. Importing a large framework later starts a
server that has it too, in the first one's place. Nothing is started:

- in a learner, under `gpud run`, or in a child that `multiprocessing` or `os.fork` has made;
- in a job of Slurm, Ray, PBS, LSF or Grid Engine;
- in a process that would notice the helper: process 1 of a container, a subreaper, or one with a
  `SIGCHLD` handler;
- during a drain, or with under 2 GiB of host memory free;
- if no daemon is running and the last one has left learners or handles.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import os
import signal
import subprocess
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from gpud._client.binary import find_binary
from gpud._mirror import imports
from gpud._mirror.environment import Environment
from gpud._system import memfds
from gpud._system.memory import libc
from gpud._version import PROTOCOL

#: Importing any part of these changes which server a learner needs.
_WATCHED = frozenset(("torch", *imports.HEAVY))
_PR_GET_CHILD_SUBREAPER = 37
#: The helper takes milliseconds, unless its file system hangs.
_PATIENCE_SECONDS = 1


class _Finder:
    """Finds no module itself, but warms around each outermost import of a watched one."""

    def __init__(self) -> None:
        #: The process that warms, until it asks for a learner. Its forks do not.
        self.pid: int | None = None
        self._is_nested = False
        self._asked: tuple[object, ...] = ()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self._is_nested or self.pid is None or name.partition(".")[0] not in _WATCHED:
            return None
        if name in sys.modules:
            return None
        self._is_nested = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_nested = False
        # Libraries look for torch without importing it, so only its execution counts.
        if spec is not None and type(spec.loader) is SourceFileLoader:
            self._wrap(spec.loader)
        return spec

    def _wrap(self, loader: Any) -> None:
        earlier, execute = dict(vars(loader)), loader.exec_module

        def execute_and_warm(module: ModuleType) -> None:
            # Another hook may have wrapped this one since, and then removes both.
            if loader.exec_module is execute_and_warm:
                del loader.exec_module
                vars(loader).update(earlier)
            if self._is_nested:
                return execute(module)  # type: ignore[no-any-return]
            if module.__name__ == "torch":
                self.warm()
            self._is_nested = True
            try:
                execute(module)
            finally:
                self._is_nested = False
            self.warm()

        loader.exec_module = execute_and_warm

    def warm(self) -> None:
        # What fails here fails again for the first learner, which reports it.
        with contextlib.suppress(Exception):
            if self.pid == os.getpid() and "torch" in sys.modules and _is_wanted() and _is_unseen():
                request = Environment().request
                imports.forget_preload()
                if (asked := (request["python"], request["env"])) != self._asked:
                    self._asked = asked
                    _ask(request)


_finder = _Finder()


def install() -> None:
    """Warms now if torch has been imported, and otherwise when it is."""
    if _is_wanted():
        _finder.pid = os.getpid()
        sys.meta_path.insert(0, _finder)
        _finder.warm()


def stop() -> None:
    """For a process that has asked for a learner, and so has a server."""
    _finder.pid = None


def _is_wanted() -> bool:
    # The daemon sets GPUD_GRANT for every fork server, worker and command.
    if os.environ.get("GPUD_WARM") in ("off", "0") or "GPUD_GRANT" in os.environ:
        return False
    # A DataLoader's or a pool's child imports the program again, and seldom makes a learner.
    process = sys.modules.get("multiprocessing.process")
    return process is None or not (
        process.parent_process() or hasattr(process.current_process(), "_inheriting")
    )


def _is_unseen() -> bool:
    """Whether the program would notice neither the helper's exit nor the orphans that it leaves."""
    adopts = ctypes.c_int()
    libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts), 0, 0, 0)
    return not (adopts.value or os.getpid() == 1 or callable(signal.getsignal(signal.SIGCHLD)))


def _ask(request: dict[str, Any]) -> None:
    # In a file, since a pipe would make this wait for the helper to read.
    file = memfds.write([json.dumps(request).encode()])
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    subprocess.run(
        [find_binary(), "warm", "--protocol", str(PROTOCOL)],
        stdin=file.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        timeout=_PATIENCE_SECONDS,
    )
