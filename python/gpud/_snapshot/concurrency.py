"""Saves locks and semaphores, held or not."""

from __future__ import annotations

import multiprocessing.synchronize
import sys
import threading
from collections.abc import Callable
from typing import Any

from gpud._pickling.way import Way
from gpud._snapshot import archive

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


WAYS: dict[type, Callable[[Any], Way | None]] = {
    type(threading.Lock()): _lock,
    type(threading.RLock()): _reentrant_lock,
    sys.modules["_multiprocessing"].SemLock: _semaphore,
}
