"""Asks the trial worker, a disposable process with no GPU, to import and to load.

The daemon starts it for each parking. `trial_worker` is the other end.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gpud._snapshot import baseline
from gpud._snapshot.fidelity import Expected
from gpud._snapshot.modules import Modules
from gpud._snapshot.outline import Common, Outline
from gpud._system import grant, memfds, memory
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError, HostMemoryError
from gpud._wire import channel

_IMPORT_SECONDS = 300
_POLL_MILLISECONDS = 20
_TOP_LEVEL = "the learner is as it was; move that module's top-level work into a function"
#: The answer when the OOM killer has ended a load, for which no part is to blame.
KILLED = "not enough host memory: the process that loads it on trial was killed"


class Fresh(NamedTuple):
    """What a process has after its imports."""

    outline: Outline
    modules: set[str]
    #: What its libraries have registered in native code.
    registered: set[str]
    drift: baseline.Drift


def send(link: socket.socket, value: object, fds: Sequence[Fd] = ()) -> None:
    for batch in channel.batches(fds):
        channel.send(link, {"is_last": False}, batch)
    channel.send(link, {"is_last": True}, [memfds.write([pickle.dumps(value, 5)])])


def receive(link: socket.socket) -> tuple[Any, list[Fd]]:
    fds: list[Fd] = []
    while True:
        message, more = channel.receive(link)
        if message is None:
            raise EOFError
        fds += more
        if message["is_last"]:
            body = fds.pop()
            return pickle.loads(
                memory.map_file(body.fileno(), os.fstat(body.fileno()).st_size)
            ), fds


class Trial:
    def __init__(self, link: socket.socket, check: Callable[[], None]) -> None:
        self._link, self._check = link, check

    def begin(self, surroundings: dict[str, Any], view: Modules) -> tuple[Fresh, Common]:
        """Has it import modules. It may be asked again, for more."""
        with self._while(task := "importing the learner's modules"):
            send(self._link, (surroundings, [os.fsdecode(each) for each in grant.gpus()]))
        # Both processes look at their modules at the same time.
        answer = self._ask(task, drift := baseline.drift(view), (), _IMPORT_SECONDS)
        if isinstance(answer, str):
            raise DaemonError(answer, _TOP_LEVEL, "not picklable")
        return (fresh := Fresh(*answer)), baseline.common(drift, fresh.drift)

    def load(self, memfd: Fd, files: list[Fd], expected: Expected) -> list[tuple[int, str]]:
        """The number of each step that fails or comes back wrong, and why."""
        answer = self._ask("loading the snapshot", expected, [memfd, *files], None)
        if answer == KILLED:
            raise HostMemoryError(KILLED, "free some host memory")
        if isinstance(answer, str):
            raise DaemonError(
                f"the snapshot does not load: {answer}", "the learner is as it was", "not picklable"
            )
        return list(answer)

    def _ask(self, task: str, request: object, fds: Sequence[Fd], seconds: float | None) -> Any:
        start, waiting = time.monotonic(), select.poll()
        waiting.register(self._link, select.POLLIN)
        with self._while(task):
            send(self._link, request, fds)
            while not waiting.poll(_POLL_MILLISECONDS):
                self._check()
                if seconds is not None and time.monotonic() - start > seconds:
                    raise DaemonError(f"{task} in a new process takes over {seconds} s", _TOP_LEVEL)
            return receive(self._link)[0]

    @contextlib.contextmanager
    def _while(self, task: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, BrokenPipeError, ConnectionError):
            self._check()
            raise DaemonError(f"a new process ended while {task}", _TOP_LEVEL) from None
