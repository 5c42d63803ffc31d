"""Does at a learner's normal end what Python does at its exit. Only a destroy cuts it short.

The order is:

1. It waits for threads that are not daemons, and for the tasks of pools. The client's own `atexit`
   hooks run after this step, unless the learner is busy. Those from before `import gpud` run after
   the learner has ended.
2. It runs `atexit` hooks and `weakref.finalize` callbacks, and waits for `multiprocessing`'s
   children. A hook that a user's module registers as it is imported runs in the client, or if
   that has not imported the module, in each worker that has.
3. It frees the learner and the user's globals, and runs each object's `__del__` before that of what
   it holds. What a daemon thread is using is not freed.
4. It closes Python's files, and flushes C's.
5. It closes the input of each `subprocess` that is still running, and waits for it within limits.

The waits go on through a restart of the daemon.

A parked learner comes back for this only if it has finalisers: the user's `atexit` hooks, `__del__`
methods, `weakref.finalize` callbacks, files that are open for writing, or buffering log handlers.
What libraries make as they are imported does not count. If it has no room within 5 s, it comes back
on `cpu` with no memory limit. If that fails too, the client that waits says that they were skipped.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import io
import os
import stat
import subprocess
import threading
import time
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from gpud._pickling import finalisers
from gpud._runtime import cleanup, late_threads, streams
from gpud._system import origins, proc
from gpud._system.memory import libc

#: How long the user waits before being told what for.
_QUIET_SECONDS = 3
#: Python leaves a subprocess running, and here it would be killed. So it is waited for, within two
#: limits in seconds: for being idle, and in all. One that is not an output filter may be a server.
_FILTER_LIMITS, _OTHER_LIMITS = (30, 300), (5, 30)
#: The least share of a processor that counts as work without any I/O.
_WORKING = 0.02
#: Globals that need no finalising, and that finalisers may need.
_STAYING = (types.ModuleType, type, types.FunctionType, str, bytes, int, float, PurePath)


def finish(release: Callable[[], None], is_dropped: bool) -> None:
    """`release` lets go of the learner's objects. If `is_dropped`, the client has done so."""
    steps: list[Callable[[], object]] = [
        join_threads,
        atexit._run_exitfuncs,
        lambda: _run_finalisers(release),
        _wait_for_subprocesses,
        late_threads.tell,
        streams.settle,
    ]
    if is_dropped:
        # A `__del__` may be what stops a thread.
        steps.insert(0, lambda: _drop(release))
    _take(steps)


def give_way() -> None:
    """Ends a learner that leaves a namesake, whose work its hooks and finalisers could undo."""
    children = functools.partial(cleanup.wait_for_work, lambda: None)
    files = cleanup.flush_files, _complete_files
    _take([join_threads, children, *files, _wait_for_subprocesses, streams.settle])


def _complete_files() -> None:
    """Closes files and archives, apart from those that the namesake has written to."""
    files = cleanup.open_files()
    taken = {id(each) for each in files if _has_another_writer(each)}

    def is_own(obj: Any) -> bool:
        return taken.isdisjoint(map(id, cleanup.held_by([obj])))

    libraries = [each for each in files if not finalisers.is_users(type(each))]
    _close(list(filter(is_own, libraries)), list(filter(is_own, cleanup.archives())))


def _has_another_writer(file: Any) -> bool:
    if not isinstance(file, io.FileIO):
        return False
    facts = os.fstat(file.fileno())
    return stat.S_ISREG(facts.st_mode) and facts.st_size != file.tell()


def _take(steps: list[Callable[[], object]]) -> None:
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


def join_threads(learner: object = None) -> None:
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
    list(map(finalisers.run, cleanup.outer_first(_unused(finalisers.is_users))))
    # A library's object, such as an archive or a database, completes its file when it is freed.
    for namespace in [origins.main(), *filter(origins.is_users, map(vars, cleanup.new_modules()))]:
        for name in reversed(list(namespace)):
            if not (name.startswith("__") or issubclass(type(namespace.get(name)), _STAYING)):
                namespace.pop(name, None)
    gc.collect()
    # Some are out of that reach, as in a class's attribute.
    _close(files, _unused(cleanup.has_del))
    libc.fflush(None)


def _unused(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Leaves out what a daemon thread is using, whose `__del__` may wait for that thread."""
    found = cleanup.instances(is_wanted)
    used = cleanup.held_by_threads() if found else set()
    return [each for each in found if id(each) not in used]


def _close(files: list[Any], others: list[Any]) -> None:
    """Closes files and finalises other objects, in one order, since either may hold the other."""
    file_ids = set(map(id, files))
    for each in cleanup.outer_first([*files, *others]):
        try:
            if id(each) not in file_ids:
                finalisers.run(each)
            elif not streams.is_own(each):
                each.close()
        except Exception as error:
            _say(f"cannot close {getattr(each, 'name', 'a file')!r}: {error!r}")


def _wait_for_subprocesses() -> None:
    # `subprocess` holds on to those that are still running, even if their owners have gone.
    children = cleanup.instances(lambda kind: subprocess.Popen in kind.__mro__)
    running = [each for each in children if getattr(each, "pid", None) and each.poll() is None]
    # Every filter gets the end of its input first, since one may feed another.
    waits = [(each, _end_input(each.pid)) for each in running]
    began = time.monotonic()
    for child, is_filter in waits:
        _wait_while_working(child, began, *(_FILTER_LIMITS if is_filter else _OTHER_LIMITS))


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


def _wait_while_working(child: Any, began: float, most_idle: float, most: float) -> None:
    found = proc.process(child.pid)
    title = f"the process {child.pid} ({found.name if found else 'ended'})"
    used, due, has_told = proc.usage(child.pid), time.monotonic() + most_idle, False
    while child.poll() is None:
        time.sleep(0.01)
        now, why = time.monotonic(), None
        if not has_told and now > began + _QUIET_SECONDS:
            _tell_of(title)
            has_told = True
        if now > began + most:
            why = f"still running after {most} s"
        elif now > due:
            before, used, due = used, proc.usage(child.pid), now + most_idle
            if used.io_bytes == before.io_bytes and (
                used.cpu_seconds - before.cpu_seconds < _WORKING * most_idle
            ):
                why = f"idle for {most_idle} s"
        if why:
            return _say(f"{title} is {why}, and is killed; to let it finish, call its wait()")
