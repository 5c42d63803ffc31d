"""Serves a worker that is being parked: imports its modules, and tries its snapshots.

It must change nothing that the learner has, such as files or shared memory.
"""

from __future__ import annotations

import gc
import mmap
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from multiprocessing import resource_tracker
from typing import Any, NoReturn

from gpud import _adapters
from gpud._mirror.environment import HIDDEN
from gpud._runtime import sparing
from gpud._snapshot import (
    baseline,
    environment,
    fidelity,
    modules,
    outline,
    pickler,
    restoring,
    trial,
)
from gpud._snapshot.archive import Reader
from gpud._system import import_hooks, memory
from gpud._system.datagrams import Fd
from gpud._wire import faults
from gpud._wire.job import Job

#: How long one object may take to load.
_STEP_SECONDS = 120
_LOADING, _LOADED = 0, 1


def serve(job: Job) -> NoReturn:
    link = job.files.pop("link").fd.into_socket()
    # The kernel would choose the largest process, which is the learner.
    memory.offer_to_oom_killer()
    threading.Thread(target=_end_with, args=(job,), daemon=True).start()
    # The tracker would remove the learner's shared memory when this process ends.
    vars(resource_tracker).update(register=_ignore, unregister=_ignore)
    try:
        # A collection would run finalisers, and only take time.
        gc.disable()
        while True:
            request, fds = trial.receive(link)
            trial.send(link, _try_in_child(link, fds, request) if fds else _enter(link, *request))
            fds.clear()
    finally:
        os._exit(0)


def _end_with(job: Job) -> None:
    job.wait()
    os._exit(0)


def _ignore(*_: object) -> None:
    pass


def _enter(link: socket.socket, surroundings: dict[str, Any], gpus: list[str]) -> Any:
    if gpus:
        # Code that moves a tensor to the learner's GPU must work here, and take none of it.
        os.environ[HIDDEN] = gpus[0]
        import_hooks.when_imported("torch", lambda: _adapters.for_module("torch").hide_gpus())
    with sparing.existing_files(surroundings["modules"], is_trial=True) as hindered:
        environment.enter(surroundings)
    registered, view = _adapters.registered(), modules.Modules()
    own, (learners, _) = baseline.drift(view), trial.receive(link)
    for name in surroundings["modules"] if hindered else ():
        if name in surroundings["files"] and name not in sys.modules:
            return f"importing {name} again fails, since {hindered[-1]} may not change files"
    described = outline.describe(view, view.root(), baseline.common(own, learners))
    return trial.Fresh(described, set(sys.modules), registered, own)


class _Counted(list[Any]):
    """Shows the parent how far the loading has come, since it may crash or hang."""

    def __init__(self, progress: memoryview) -> None:
        self._progress = progress

    def append(self, obj: Any) -> None:
        super().append(obj)
        self._progress[_LOADING] += 1


def _try_in_child(link: socket.socket, fds: list[Fd], expected: Any) -> Any:
    """Each attempt has a process of its own, so that it starts from fresh modules."""
    progress = memoryview(mmap.mmap(-1, 16)).cast("Q")
    answer, writer = map(Fd, os.pipe())
    if (child := os.fork()) == 0:
        try:
            link.close()
            reader = Reader(fds[0], fds[1:], _ignore, is_trial=True)
            reader.objects = _Counted(progress)
            with open(writer.detach(), "wb") as out:
                pickle.dump(_try(reader, expected, progress), out)
        finally:
            os._exit(0)
    writer.close()
    why = _watch(child, answer, progress)
    with open(answer.detach(), "rb") as source:
        try:
            return pickle.load(source) if why is None else _failure(progress, why)
        except EOFError:
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if code == -signal.SIGKILL:
                return trial.KILLED
            how = signal.Signals(-code).name if code < 0 else f"code {code}"
            return _failure(progress, f"loading it ends the process with {how}")


def _watch(child: int, answer: Fd, progress: memoryview) -> str | None:
    waiting = select.poll()
    waiting.register(answer, select.POLLIN)
    seen, since = progress.tolist(), time.monotonic()
    while not waiting.poll(1000):
        if progress.tolist() != seen:
            seen, since = progress.tolist(), time.monotonic()
        elif time.monotonic() - since > _STEP_SECONDS:
            os.kill(child, signal.SIGKILL)
            return f"loading it takes over {_STEP_SECONDS} s"
    return None


def _failure(progress: memoryview, why: str) -> Any:
    """The step that failed, or only the reason if that was not in a step."""
    return why if progress[_LOADED] else [(progress[_LOADING], why)]


def _try(reader: Reader, expected: fidelity.Expected, progress: memoryview) -> Any:
    if (torch := sys.modules.get("torch")) is not None:
        # OpenMP's threads are gone after a fork.
        torch.set_num_threads(1)
    try:
        with sparing.existing_files(is_trial=True):
            loaded = pickler.load(reader)
        progress[_LOADED] = 1
        if not (wrong := list(fidelity.differences(expected, reader.objects))):
            restoring.adopt(reader, loaded)
        return wrong
    except BaseException as error:
        pickler.kept.append(error)
        return _failure(progress, f"loading it raises {faults.explain(error)}")
