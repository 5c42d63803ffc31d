"""Keeps the commands and threads that a repeated run starts from doing their work after its end."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpud._system import peers, proc

_PATIENCE_SECONDS, _POLL_SECONDS = 2, 0.002
#: A thread that is in one of these modules, or in code with one of these names, waits for work.
_WAITING_MODULES = ("threading", "concurrent.futures.thread", "selectors")
_WAITING_NAMES = frozenset({"sleep", "get", "accept", "recv", "poll", "select", "acquire"})


class Leftovers:
    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []
        #: The futures of what has been submitted to pools.
        self.tasks: list[Any] = []
        self._twins: dict[Any, Any] = {}
        self._commands: set[int] = set()
        #: The keeper's children before the first command. It adopts what a shell leaves running.
        self._siblings: set[int] | None = None

    @property
    def has_commands(self) -> bool:
        return self._siblings is not None

    def twin_of(self, pool: Any) -> Any:
        """A `ThreadPoolExecutor` that takes the run's tasks, with threads of its own."""
        if pool not in self._twins:
            from concurrent.futures import ThreadPoolExecutor

            twin = ThreadPoolExecutor(pool._max_workers)
            # Where a pool keeps its initialiser depends on Python's version.
            for name in vars(pool).keys() & {"_initializer", "_initargs", "_create_worker_context"}:
                setattr(twin, name, getattr(pool, name))
            self._twins[pool] = twin
        return self._twins[pool]

    def wait_for_threads(self) -> None:
        """Gives them time to do, under the guards, what they were started for."""
        if self.threads:
            # One that has just been given work needs the GIL to show it.
            time.sleep(_POLL_SECONDS)
        _wait_while(lambda: not all(e.done() for e in self.tasks) or any(map(_works, self.threads)))
        for twin in self._twins.values():
            twin.shutdown(wait=False)
        self._twins.clear()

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
        self.threads, self.tasks, self._twins = [], [], {}
        if not self.has_commands:
            return False
        _wait_while(self._running)
        left = self._running()
        for pid in [each for command in left for each in peers.family(command)]:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        return bool(left)

    def _running(self) -> list[int]:
        own = self._commands.intersection(peers.children(os.getpid()))
        orphans = set(peers.children(os.getppid())).difference(self._siblings or ())
        alive = (pid for pid in own | orphans if (e := proc.process(pid)) and not e.is_zombie)
        return [pid for pid in alive if not peers.is_bridge(pid)]


def _works(thread: threading.Thread) -> bool:
    if not thread.is_alive() or thread is threading.current_thread():
        return False
    with contextlib.suppress(OSError):
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
        if status.rpartition(b")")[2].split()[0] != b"S":
            return True
    if (frame := sys._current_frames().get(thread.ident or 0)) is None:
        return False
    if frame.f_globals.get("__name__") in _WAITING_MODULES:
        # It may not have come to its target yet.
        return frame.f_code.co_name in ("_bootstrap_inner", "set", "notify", "notify_all", "run")
    return not (thread.daemon and _WAITING_NAMES.intersection(frame.f_code.co_names))


def _wait_while(is_busy: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while is_busy() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
