"""Saves locks, queues, pools, and the threads and processes that have ended."""

from __future__ import annotations

import concurrent.futures
import multiprocessing.synchronize
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from gpud._snapshot import archive, instances
from gpud._snapshot.graph import Way

_SemLock: Any = multiprocessing.synchronize.SemLock
#: A semaphore's name is removed with the object that made it.
_owners_of_names: list[object] = []


def _lock(lock: Any) -> Way:
    return Way((_new_lock, (lock.locked(),)))


def _new_lock(is_locked: bool) -> Any:
    lock = threading.Lock()
    if is_locked:
        lock.acquire()
    return lock


def _reentrant_lock(lock: Any) -> Way:
    if lock._is_owned():
        count, _ = state = lock._release_save()
        lock._acquire_restore(state)
        return Way((_new_reentrant_lock, (count,)))
    if not lock.acquire(timeout=1):
        raise TypeError("another thread holds this lock")
    lock.release()
    return Way((_new_reentrant_lock, (0,)))


def _new_reentrant_lock(count: int) -> Any:
    lock = threading.RLock()
    for _ in range(count):
        lock.acquire()
    return lock


def _semaphore(lock: Any) -> Way:
    """The processes that could share it are the worker's children, and those end with it."""
    held = lock._count() if lock._is_mine() and lock.maxvalue == 1 else 0
    value = 1 if held else lock._get_value()
    return Way((_new_semaphore, (lock.kind, value, lock.maxvalue, held, lock.name is not None)))


def _new_semaphore(kind: int, value: int, most: int, held: int, has_name: bool) -> Any:
    # Nothing would remove a name that a trial had made.
    method = "spawn" if has_name and not archive.current().is_trial else "fork"
    owner = _SemLock(kind, value, most, ctx=multiprocessing.get_context(method))
    _owners_of_names.append(owner)
    for _ in range(held):
        owner.acquire()
    return owner._semlock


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
    type(threading.Lock()): _lock,
    type(threading.RLock()): _reentrant_lock,
    sys.modules["_multiprocessing"].SemLock: _semaphore,
    threading.Thread: _thread,
    subprocess.Popen: _process,
    concurrent.futures.ThreadPoolExecutor: _thread_pool,
    queue.SimpleQueue: _simple_queue,
}
