"""Keeps the commands and threads that a repeated run starts from doing their work after its end."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpud._runtime import late_threads, remains, settling
from gpud._runtime.tracing import Tracing
from gpud._system import peers, proc, thread_states

_PATIENCE_SECONDS, _POLL_SECONDS = 2, 0.002
#: A native client gathers messages for a few milliseconds before it sends them.
_LINGER_SECONDS = 0.02


class Leftovers:
    def __init__(self) -> None:
        self.started = settling.Started()
        #: The threads of all processes as the tracing began, and the first module that it followed.
        self.older: set[int] = set()
        self.module: str | None = None
        self._native = thread_states.native()
        self._twins: dict[Any, Any] = {}
        self._commands: set[int] = set()
        #: What the user's code has started with `multiprocessing`. These may stay to wait for work.
        self.processes: list[int] = []
        #: The keeper's children before the first command. It adopts what a shell leaves running.
        self._siblings: set[int] | None = None

    @property
    def has_commands(self) -> bool:
        return self._siblings is not None

    def twin_of(self, pool: Any) -> Any:
        """A `ThreadPoolExecutor` that takes the run's tasks, with threads of its own."""
        if pool not in self._twins:
            self._twins[pool] = twin_of(pool)
        return self._twins[pool]

    def wait_for_native_threads(self) -> None:
        """Gives the new ones time to send, under the guards, what the run has queued."""
        for _ in range(2):
            new = thread_states.native() - self._native
            if not any(thread_states.polled_by(e) or thread_states.of(e).is_running for e in new):
                break
            time.sleep(_LINGER_SECONDS)

    @contextlib.contextmanager
    def commanding(self) -> Iterator[None]:
        """Notes the command that is started in the block."""
        if self._siblings is None:
            self._siblings = set(peers.children(os.getppid()))
        before = peers.children(os.getpid(), threading.get_native_id())
        try:
            yield
        finally:
            now = peers.children(os.getpid(), threading.get_native_id())
            self._commands |= {each for each in now if each not in before}

    def end(self) -> bool:
        """Ends the commands that do not soon end by themselves. Returns whether there were any."""
        while self._twins:
            self._twins.popitem()[1].shutdown(wait=False)
        if not (self.has_commands or self.processes):
            return False
        # Work may be on its way to a process that seems idle.
        time.sleep(_LINGER_SECONDS if self.processes else 0)
        _wait_while(self._running)
        left = self._running()
        for pid in [each for command in left for each in peers.family(command)]:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        return bool(left)

    def end_tracing(self, tracing: Tracing) -> None:
        """The tracer stays if anything that is left can wake by itself."""
        own, self.started = list(self.started.threads), settling.Started()
        try:
            left = remains.left_by(tracing, self.older, own) if tracing.is_on else {}
            if not all(left.values()):
                late_threads.keep(tracing, left, self.older, own, self.module)
        finally:
            for member in filter(None, map(late_threads.members.get, own)):
                member.is_settled = True
            if not tracing.is_late:
                tracing.end()

    def _running(self) -> list[int]:
        busy = list(filter(thread_states.is_busy, self.processes))
        if self._siblings is None:
            return busy
        own = self._commands.intersection(peers.children(os.getpid()))
        orphans = set(peers.children(os.getppid())).difference(self._siblings)
        alive = (pid for pid in own | orphans if (e := proc.process(pid)) and not e.is_zombie)
        return busy + [pid for pid in alive if not peers.is_bridge(pid)]


def twin_of(pool: Any) -> Any:
    """A `ThreadPoolExecutor` like it, which has no threads yet."""
    from concurrent.futures import ThreadPoolExecutor

    twin = ThreadPoolExecutor(pool._max_workers)
    # Where a pool keeps its initialiser depends on Python's version.
    for name in vars(pool).keys() & {"_initializer", "_initargs", "_create_worker_context"}:
        setattr(twin, name, getattr(pool, name))
    return twin


def _wait_while(is_busy: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while is_busy() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
