"""Shows, from one thread, what workers' threads and children print between calls."""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import threading
from typing import TYPE_CHECKING

from gpud._mirror.context import OUTPUT_THREAD

if TYPE_CHECKING:
    from gpud._client.connection import Connection

#: How long a connection in a call is left alone, so that calls do not keep waking the thread.
_RETRY_MS = 100
_TASK_MS = 250


class _Watcher:
    def __init__(self) -> None:
        self.connections: set[Connection] = set()
        #: Held while it shows output, which it no longer does once this process is exiting.
        self.showing, self.is_muted = threading.Lock(), False
        self.wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        threading.Thread(target=self._run, name=OUTPUT_THREAD, daemon=True).start()

    def _run(self) -> None:
        busy: set[Connection] = set()
        while True:
            busy = self._round(busy)

    def _round(self, busy: set[Connection]) -> set[Connection]:
        closed = [connection for connection in list(self.connections) if not connection.is_open]
        self.connections.difference_update(closed)
        # Put back any that another thread has reopened meanwhile, by waking a parked learner.
        self.connections.update([connection for connection in closed if connection.is_open])
        by_fd = {connection.sock.fileno(): connection for connection in self.connections - busy}
        poll = select.poll()
        for fd in (self.wake, *by_fd):
            if fd >= 0:
                poll.register(fd, select.POLLIN)
        has_tasks = any(connection.idle_task for connection in list(self.connections))
        ready = poll.poll(_RETRY_MS if busy else _TASK_MS if has_tasks else None)
        for connection in [] if ready else list(self.connections):
            _do_idle_task(connection)
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.wake)
        with self.showing:
            found = (by_fd[fd] for fd, _ in ready if fd in by_fd)
            return {each for each in found if not show(each, is_muted=self.is_muted)}


_watcher: _Watcher | None = None
_starting = threading.Lock()


def show(connection: Connection, most: int = 64, is_muted: bool = False) -> bool:
    """Shows waiting output. Returns False if another thread is reading the socket."""
    if not connection.lock.acquire(blocking=False):
        return False
    try:
        if not connection.in_call:
            # If stdout is closed or broken, the user's next call will report it.
            with contextlib.suppress(Exception):
                connection.drain(most, is_muted)
    finally:
        connection.lock.release()
    return True


def show_all() -> None:
    """Shows the last output of ended workers, before this process exits and stops the thread."""
    for connection in list(_watcher.connections) if _watcher else []:
        if connection.lock.acquire(timeout=_RETRY_MS / 1000):
            try:
                show(connection, most=4096)
            finally:
                connection.lock.release()


def _do_idle_task(connection: Connection) -> None:
    if connection.idle_task is not None and connection.lock.acquire(blocking=False):
        try:
            idle_task, connection.idle_task = connection.idle_task, None
            # The user may be changing the values that it reads. The next call handles those.
            with contextlib.suppress(Exception):
                connection.idle_task = idle_task if idle_task() else None
        finally:
            connection.lock.release()


def watch(connection: Connection) -> None:
    global _watcher
    with _starting:
        _watcher = _watcher or _Watcher()
    _watcher.connections.add(connection)
    os.eventfd_write(_watcher.wake, 1)


@atexit.register
def _mute() -> None:
    """A kept learner may print on, and Python aborts if it ends while a thread is writing."""
    if _watcher is not None:
        _watcher.is_muted = True
        if _watcher.showing.acquire(timeout=1):
            _watcher.showing.release()


def _after_fork() -> None:
    global _watcher, _starting
    if _watcher is not None:
        os.close(_watcher.wake)
        for connection in _watcher.connections:
            connection.close()
    _watcher, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
