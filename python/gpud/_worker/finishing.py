"""Does at a learner's normal end what Python does at its exit. Only a destroy cuts it short."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import stat
import subprocess
import threading
import time
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from gpud._runtime import cleanup, streams
from gpud._system import origins, proc
from gpud._system.memory import libc

#: How long the user waits before being told what for.
_QUIET_SECONDS = 3
#: Python leaves a subprocess running, and here it would be killed. So it is waited for until it has
#: been idle for this long: an output filter, and any other, which may be a server.
_FILTER_IDLE_SECONDS, _OTHER_IDLE_SECONDS = 30, 5
#: The least share of a processor that counts as work.
_WORKING = 0.02
#: Globals that need no finalising, and that finalisers may need.
_STAYING = (types.ModuleType, type, types.FunctionType, str, bytes, int, float, PurePath)


def finish(release: Callable[[], None], is_dropped: bool) -> None:
    """`release` lets go of the learner's objects. If `is_dropped`, the client has done so."""
    steps: list[Callable[[], object]] = [
        _wait_for_threads,
        atexit._run_exitfuncs,
        lambda: _run_finalisers(release),
        _wait_for_subprocesses,
        streams.settle,
    ]
    if is_dropped:
        # A `__del__` may be what stops a thread.
        steps.insert(0, lambda: _drop(release))
    # Whatever fails, the later steps still run, as they do in Python.
    for step in steps:
        try:
            step()
        except BaseException as error:
            _say(f"at the end of the learner: {error!r}")


def _drop(release: Callable[[], None]) -> None:
    # Files are held meanwhile, since the collector could close one before its wrapper.
    files = cleanup.open_files()
    release()
    gc.collect()
    while files:
        del files[0]


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"gpud: {text}\n".encode(errors="replace"))


def _tell_of_work() -> None:
    if work := ", ".join(cleanup.unfinished_work()):
        _tell_of(work)


def _tell_of(work: str) -> None:
    _say(f"waiting for {work} before the learner ends; Ctrl-C or `gpud destroy` cuts that short")


def _wait_for_threads() -> None:
    if any(cleanup.unfinished_work()):
        # The wait may be cut short.
        cleanup.flush_files()
        teller = threading.Timer(_QUIET_SECONDS, _tell_of_work)
        teller.daemon = True
        teller.start()
    threading._shutdown()  # type: ignore[attr-defined]


def _run_finalisers(release: Callable[[], None]) -> None:
    # Python freezes daemon threads here. Ours run on, and may trip over what is taken away.
    threading.excepthook = lambda failure: None
    files = cleanup.open_files()
    release()
    # The rest of the user's run while their globals are all there. Each runs only once.
    finalise = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
        ("PyObject_CallFinalizer", ctypes.pythonapi)
    )
    list(map(finalise, cleanup.instances(cleanup.has_users_finaliser)))
    # A library's object, such as an archive or a database, completes its file when it is freed.
    for namespace in [origins.main(), *filter(origins.is_users, map(vars, cleanup.new_modules()))]:
        for name in reversed(list(namespace)):
            if not (name.startswith("__") or issubclass(type(namespace.get(name)), _STAYING)):
                namespace.pop(name, None)
    gc.collect()
    _close(files)
    libc.fflush(None)


def _close(files: list[Any]) -> None:
    for file in files:
        if streams.is_own(file):
            continue
        try:
            file.close()
        except Exception as error:
            _say(f"cannot close {getattr(file, 'name', 'a file')!r}: {error!r}")


def _wait_for_subprocesses() -> None:
    # `subprocess` holds on to those that are still running, even if their owners have gone.
    children = cleanup.instances(lambda kind: subprocess.Popen in kind.__mro__)
    running = [each for each in children if getattr(each, "pid", None) and each.poll() is None]
    # Every filter gets the end of its input first, since one may feed another.
    waits = [(each, _end_input(each.pid)) for each in running]
    began = time.monotonic()
    for child, is_filter in waits:
        _wait_while_working(
            child, _FILTER_IDLE_SECONDS if is_filter else _OTHER_IDLE_SECONDS, began
        )


def _end_input(pid: int) -> bool:
    """Closes this process's ends of a child's standard input. False if that is not a pipe."""
    try:
        pipe = os.stat(f"/proc/{pid}/fd/0")
    except OSError:
        return False
    if not stat.S_ISFIFO(pipe.st_mode):
        return False
    with open(os.devnull, "wb") as nothing:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(fd), pipe):
                    os.dup2(nothing.fileno(), fd)
    return True


def _wait_while_working(child: Any, idle_seconds: float, began: float) -> None:
    found = proc.process(child.pid)
    title = f"the process {child.pid} ({found.name if found else 'ended'})"
    used, due, has_told = proc.cpu_seconds(child.pid), began + idle_seconds, False
    while child.poll() is None:
        time.sleep(0.01)
        if not has_told and time.monotonic() > began + _QUIET_SECONDS:
            _tell_of(title)
            has_told = True
        if time.monotonic() > due:
            before, used = used, proc.cpu_seconds(child.pid)
            if used - before < _WORKING * _OTHER_IDLE_SECONDS:
                return _say(f"{title} is idle, and ends with the learner")
            due = time.monotonic() + idle_seconds
