"""Has the first learner's fork server make its imports while this process makes its own.

It only guesses at that learner's request. A wrong guess costs an unused server, which soon exits.

It prints nothing, raises nothing and opens no session. Importing a large framework later starts a
server that has it too, in the first one's place. Nothing is started:

- in a learner, under `gpud run`, or in a child that `multiprocessing` or `os.fork` has made;
- in an application that is frozen or embeds Python, whose `sys.executable` is no interpreter;
- in a job of Slurm, Ray, PBS, LSF or Grid Engine;
- in a process that would notice the helper: process 1 of a container, a subreaper, or one with a
  `SIGCHLD` handler;
- during a drain, or with under 2 GiB of host memory free;
- if no daemon is running and the last one has left learners or handles.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpud._client.binary import find_binary
from gpud._mirror import imports
from gpud._mirror.environment import Environment
from gpud._system import import_hooks, memfds
from gpud._system.memory import libc
from gpud._version import PROTOCOL

#: Importing any part of these changes which server a learner needs.
_WATCHED = frozenset(("torch", *imports.HEAVY))
_PR_GET_CHILD_SUBREAPER = 37
#: The helper takes milliseconds, unless its file system hangs.
_PATIENCE_SECONDS = 1


class _WatchedSpec(ModuleSpec):
    """Hears from importlib when its module's code begins and ends.

    Wrapping the loader would add a frame, which the module's warnings would name in place of the
    line that imports it.
    """

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and value:
            _finder.begin(self.name)
        elif name == "_initializing":
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            _finder.end(self.name)


class _Finder(import_hooks.Watcher):
    """Warms around each thread's outermost import of a watched module."""

    def __init__(self) -> None:
        super().__init__()
        #: The process that warms, until it asks for a learner. Its forks do not.
        self.pid: int | None = None
        #: By thread: its outermost import.
        self._importing: dict[int, str] = {}
        self._asked: tuple[object, ...] = ()

    def wants(self, name: str) -> bool:
        is_watched = self.pid is not None and name.partition(".")[0] in _WATCHED
        return is_watched and threading.get_ident() not in self._importing

    def watch(self, spec: ModuleSpec) -> None:
        # Libraries look for torch without importing it, so only its execution counts.
        if type(spec) is ModuleSpec:
            spec.__class__ = _WatchedSpec

    def begin(self, name: str) -> None:
        self._importing.setdefault(threading.get_ident(), name)
        if name == "torch":
            self.warm()

    def end(self, name: str) -> None:
        if self._importing.get(threading.get_ident()) == name:
            del self._importing[threading.get_ident()]
            if _has_torch():
                self.warm()

    def warm(self) -> None:
        # What fails here fails again for the first learner, which reports it.
        with contextlib.suppress(Exception):
            if self.pid == os.getpid() and _is_wanted() and _is_unseen():
                request = Environment().request
                imports.forget_preload()
                if (asked := (request["python"], request["env"])) != self._asked:
                    self._asked = asked
                    _ask(request)


_finder = _Finder()


def install() -> None:
    """Warms now if torch has been imported, and otherwise when it is."""
    with contextlib.suppress(Exception):
        if _is_wanted() and _finder not in sys.meta_path:
            _finder.pid = os.getpid()
            sys.meta_path.insert(0, _finder)
            if _has_torch():
                _finder.warm()


def stop() -> None:
    """For a process that has asked for a learner, and so has a server."""
    _finder.pid = None


def _has_torch() -> bool:
    """A mock, a module that is yet to be loaded lazily, and None do not count."""
    return type(sys.modules.get("torch")) is ModuleType


def _is_wanted() -> bool:
    # The daemon sets GPUD_GRANT for every fork server, worker and command.
    if os.environ.get("GPUD_WARM") in ("off", "0") or "GPUD_GRANT" in os.environ:
        return False
    # The daemon runs `sys.executable`, which in a frozen application would start that again.
    if not os.path.basename(sys.executable).startswith("python"):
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
