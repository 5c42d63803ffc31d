"""Stands in, in a worker, for a generator, a queue, an event or a file that stays with the caller.

No call to the caller ever blocks, since the thread that answers it may be the one that would end
the wait. A stand-in waits here instead, and asks again.
"""

from __future__ import annotations

import collections
import io
import queue
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any

from gpud._adapters import same
from gpud._system.errors import TransferError

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0005, 0.02


class Lent:
    __slots__ = ("__weakref__", "_gpud_class", "_gpud_proxy")
    _gpud_proxy: Any
    _gpud_class: type

    def __init__(self, proxy: object, cls: type) -> None:
        object.__setattr__(self, "_gpud_proxy", proxy)
        object.__setattr__(self, "_gpud_class", cls)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._gpud_class

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_gpud_"):
            raise AttributeError(name)
        value = getattr(self._gpud_proxy, name)
        if type(value) in (list, dict, set, collections.deque):
            raise TransferError(
                f"this {self._gpud_class.__name__} is in the caller, so its {name} would be a copy",
                "use its methods instead",
            )
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._gpud_proxy, name, value)

    def __repr__(self) -> str:
        return f"<the caller's {self._gpud_class.__name__}>"

    def _gpud_reduce_(self, pickler: Any) -> Any:
        if pickler.snapshot:
            return type(self), (self._gpud_proxy, self._gpud_class)
        return same, (self._gpud_proxy,)


class Queue(Lent):
    __slots__ = ()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if found := _wait(lambda: _run(self._gpud_proxy, _take), timeout if block else 0):
            return found[0]
        raise queue.Empty

    def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        if not _wait(lambda: _run(self._gpud_proxy, _offer, item), timeout if block else 0):
            raise queue.Full

    def get_nowait(self) -> Any:
        return self.get(False)

    def join(self) -> None:
        _wait(lambda: _run(self._gpud_proxy, _is_done), None)


class Event(Lent):
    __slots__ = ()

    def wait(self, timeout: float | None = None) -> bool:
        return bool(_wait(self._gpud_proxy.is_set, timeout))


class Semaphore(Lent):
    __slots__ = ()

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        return bool(_wait(lambda: self._gpud_proxy.acquire(False), timeout if blocking else 0))

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception: object) -> None:
        self._gpud_proxy.release()


class File(Lent):
    __slots__ = ()

    def write(self, data: Any) -> Any:
        plain = data if isinstance(data, str | bytes) else memoryview(data).tobytes()
        return _run(self._gpud_proxy, _write, plain)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._gpud_proxy.read(len(view))
        view[: len(data)] = data
        return len(data)

    readinto1 = readinto

    def fileno(self) -> int:
        raise io.UnsupportedOperation("this file is open in the caller; pass its path instead")

    def __iter__(self) -> File:
        return self

    def __next__(self) -> Any:
        if line := self._gpud_proxy.readline():
            return line
        raise StopIteration

    def __enter__(self) -> File:
        return self

    def __exit__(self, *exception: object) -> None:
        self._gpud_proxy.close()


def generator(proxy: object) -> Generator[Any, Any, Any]:
    """A real generator, since libraries test for that type."""
    itself: list[weakref.ref[Any]] = []
    made = _relay(proxy, itself)
    itself.append(weakref.ref(made))
    # The caller's may have started, and then it takes a value at once.
    next(made)
    return made


def proxy_in(made: Any) -> object | None:
    """The caller's generator, if this one stands in for it and has not finished."""
    is_relay = made.gi_code is _relay.__code__ and made.gi_frame is not None
    return made.gi_frame.f_locals["proxy"] if is_relay else None


def _relay(proxy: Any, itself: list[weakref.ref[Any]]) -> Generator[Any, Any, Any]:
    value = None
    while True:
        try:
            step = "send", (yield value)
        except GeneratorExit:
            # Without its weak reference it is only being freed, and the caller may go on with it.
            if itself[0]() is not None:
                proxy.close()
            raise
        except BaseException as error:
            step = "throw", error
        is_last, value = _run(proxy, _advance, *step)
        if is_last:
            return value


def _wait(attempt: Callable[[], Any], timeout: float | None) -> Any:
    end = float("inf") if timeout is None else time.monotonic() + timeout
    pause = _FIRST_PAUSE_SECONDS
    while not (result := attempt()) and (left := end - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return result


def _run(proxy: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs one of the functions below in the caller, on the real object."""
    state = proxy._gpud_state
    return state.peer.call("apply", state.key, function, arguments, {})


class _Copy:
    """Has all of a result copied, as an argument is, with no part left behind a proxy."""

    def __init__(self, value: object) -> None:
        self._value = value

    def _gpud_reduce_(self, pickler: object) -> Any:
        return same, (self._value,)


def _advance(source: Any, method: str, argument: object) -> _Copy:
    try:
        return _Copy((False, getattr(source, method)(argument)))
    except StopIteration as stop:
        return _Copy((True, stop.value))


def _take(source: Any) -> _Copy | None:
    try:
        return _Copy([source.get(False)])
    except queue.Empty:
        return None


def _offer(target: Any, item: object) -> bool:
    try:
        target.put(item, False)
    except queue.Full:
        return False
    return True


def _is_done(tasks: Any) -> bool:
    if isinstance(tasks, queue.Queue):
        return not tasks.unfinished_tasks
    return bool(tasks._unfinished_tasks._semlock._is_zero())


def _write(file: Any, data: str | bytes) -> Any:
    count = file.write(data)
    # The learner keeps the file open, although the caller may count on its being dropped.
    if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
        file.flush()
    return count
