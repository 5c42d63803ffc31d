"""Saves queues, pools, and the threads and processes that have ended."""

from __future__ import annotations

import concurrent.futures
import queue
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from gpud._pickling import instances
from gpud._pickling.way import Way


def _thread(thread: threading.Thread) -> Way:
    if thread is threading.main_thread():
        return Way((threading.main_thread, ()))
    if thread.is_alive():
        raise TypeError(f"the thread {thread.name!r} is running")
    return instances.real_state(thread)


def _process(process: subprocess.Popen[Any]) -> Way:
    if process.poll() is None:
        raise TypeError(f"the process {process.pid} is running")
    return instances.real_state(process)


def _thread_pool(pool: Any) -> Way:
    """Its threads are idle, since parking waits for their work. It starts others when needed."""
    fresh = {
        "_threads": set(),
        "_work_queue": queue.SimpleQueue(),
        "_idle_semaphore": threading.Semaphore(0),
    }
    return instances.of_reduced((object.__new__, (type(pool),), vars(pool) | fresh))


def _simple_queue(source: Any) -> Way:
    items = [source.get_nowait() for _ in range(source.qsize())]
    _put_all(source, items)
    return Way((type(source), ()), (_put_all, items))


def _put_all(target: Any, items: list[Any]) -> None:
    for item in items:
        target.put(item)


WAYS: dict[type, Callable[[Any], Way | None]] = {
    threading.Thread: _thread,
    subprocess.Popen: _process,
    concurrent.futures.ThreadPoolExecutor: _thread_pool,
    queue.SimpleQueue: _simple_queue,
}
