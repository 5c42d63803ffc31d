"""Sends Python's own objects that are tied to a process: lends them, remakes them, or refuses."""

from __future__ import annotations

import array
import contextvars
import fcntl
import functools
import io
import itertools
import mmap
import os
import stat
import sys
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

from gpud._adapters import Recipe, mapped_files, same
from gpud._pickling import (
    anatomy,
    caches,
    classes,
    instances,
    layers,
    lending,
    sentinels,
    standard,
    weak,
)
from gpud._pickling.way import Optional
from gpud._system.errors import TransferError

if TYPE_CHECKING:
    from gpud._pickling.objects import Reducer
    from gpud._pickling.pickling import Pickler

LOCKS = (type(threading.Lock()), type(threading.RLock()))
_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")
#: By name, since importing multiprocessing's modules takes time.
_STAND_INS: dict[str, type[lending.Lent]] = {
    "queue.Queue": lending.Queue,
    "_queue.SimpleQueue": lending.Queue,
    "multiprocessing.queues.Queue": lending.Queue,
    "threading.Event": lending.Event,
    "multiprocessing.synchronize.Event": lending.Event,
    "threading.Semaphore": lending.Semaphore,
    "multiprocessing.synchronize.Semaphore": lending.Semaphore,
}
#: A copy of one of these would wait for ever, and a stand-in cannot do its job.
_WAITED_ON = ("threading.Condition", "asyncio.queues.Queue", "asyncio.locks.Event")


def reducer_of(cls: type) -> Reducer | None:
    if cls is object:
        return sentinels.reduce_object
    for base in cls.__mro__:
        name = f"{base.__module__}.{base.__qualname__}"
        if name in _STAND_INS:
            return functools.partial(_lend_or_copy, _STAND_INS[name], base)
        if name in _WAITED_ON:
            return _refuse_in_calls
        if name == "multiprocessing.managers.BaseProxy":
            return _of_manager
        if type(base) is type and base in _REDUCERS:
            return _REDUCERS[base]
    is_file = issubclass(cls, io.IOBase) and not issubclass(cls, io.BytesIO | io.StringIO)
    return _file if is_file and not instances.has_own_pickling(cls) else None


def _copy(obj: Any) -> Any:
    find = standard.finder(type(obj))
    return instances.as_reduced(find and find(obj))


def _lend_or_copy(stand_in: type, base: type, obj: Any, pickler: Pickler) -> Any:
    if pickler.lend is None:
        return _copy(obj)
    return stand_in, (Recipe(*pickler.lend(obj)), base)


def _generator(obj: Any, pickler: Pickler) -> Any:
    if (proxy := lending.proxy_in(obj)) is not None and pickler.lend is None:
        return same, (proxy,)
    return (
        _copy(obj) if pickler.lend is None else (lending.generator, (Recipe(*pickler.lend(obj)),))
    )


def _refuse_in_calls(obj: Any, pickler: Pickler) -> Any:
    if pickler.lend is not None:
        kind = type(obj).__name__
        raise TypeError(f"a copy of this {kind} would never hear from you, as a queue.Queue does")
    return NotImplemented


def _of_manager(proxy: Any, pickler: Pickler) -> Any:
    """Its own pickling leaves out the key, which only the manager's relatives inherit."""
    rebuild, (*arguments, options) = proxy.__reduce__()
    return rebuild, (*arguments, options | {"authkey": bytes(proxy._authkey)})


def _lock(lock: Any, pickler: Pickler) -> Any:
    """An object's own lock guards its state, so its copy gets a lock of its own."""
    if not pickler.is_attribute(lock):
        raise TypeError("a copy of this lock would not keep out those that use the original")
    return _new_lock, (type(lock) is not LOCKS[0],)


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _file(file: Any, pickler: Pickler) -> Any:
    if name := next((name for name in _STREAMS if getattr(sys, name) is file), None):
        return getattr, (sys, name)
    if standard.is_file(file) and file.closed:
        return instances.as_reduced(layers.way(file, same))  # type: ignore[arg-type]
    if pickler.is_optional:
        raise TypeError("its owner's class opens it again")
    if pickler.lend is not None:
        base = next(each for each in type(file).__mro__ if classes.is_importable(each))
        return lending.File, (Recipe(*pickler.lend(file)), base)
    if not standard.is_file(file):
        return NotImplemented
    raw = functools.partial(_raw, is_moved=pickler.after_move is not None)
    return instances.as_reduced(layers.way(file, raw))


def _raw(file: Any, is_moved: bool) -> tuple[Any, ...]:
    fd = file.fileno()
    facts, path = os.fstat(fd), os.readlink(f"/proc/self/fd/{fd}")
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    if not (stat.S_ISREG(facts.st_mode) and facts.st_nlink):
        raise TypeError("it is open on a pipe, a device or a file without a name")
    if file.writable() and not (is_moved or flags & os.O_APPEND):
        raise TypeError(f'two writers would overwrite each other in {path}, unless its mode is "a"')
    return _reopen, (type(file), path, facts.st_ino, flags, file.mode, layers.place_in(file))


def _reopen(cls: type, path: str, inode: int, flags: int, mode: str, place: int | None) -> Any:
    file = layers.layer(cls, os.open(path, flags), (mode,), place)
    if os.fstat(file.fileno()).st_ino != inode:
        file.close()
        raise TransferError(f"{path} has been replaced since it was opened", "open it again")
    return file


def _weak_reference(reference: Any, pickler: Pickler) -> Any:
    target, callback = weak.parts_of(reference)
    if target is not None and not pickler.has_seen(target):
        # What keeps it alive here may not be sent.
        callback = _Keeper(target)
    make = _new_reference, (type(reference), target, callback)
    return *make, anatomy.attributes(reference) or None, None, None, instances.set_attributes


class _Keeper:
    """A weak reference's callback that keeps its target alive."""

    def __init__(self, target: object = None) -> None:
        self.target = target

    def __call__(self, reference: object) -> None:
        """Never runs, since the target outlives the reference."""


def _new_reference(cls: Any, target: object, callback: Any) -> Any:
    if target is None:
        return weakref.ref.__new__(cls, _Keeper())
    return weakref.ref.__new__(cls, target, callback)


def _weak_proxy(proxy: Any, pickler: Pickler) -> Any:
    if (target := weak.target_of(proxy)) is None:
        return weakref.proxy, (Recipe(_Keeper, ()),)
    return _new_proxy, (target, None if pickler.has_seen(target) else _Keeper(target))


def _new_proxy(target: object, callback: Any) -> Any:
    return weakref.proxy(target, callback)


def _context_variable(variable: Any, pickler: Pickler) -> Any:
    places = sentinels.places_of(variable)
    return (_variable_at, (places,)) if places else _copy(variable)


def _variable_at(places: Any) -> Any:
    if (found := sentinels.find(contextvars.ContextVar, places)) is None:
        raise TransferError(f"{'.'.join(places[0])} is not made by an import", "make it there")
    return found


def _cached_function(function: Any, pickler: Pickler) -> Any:
    if classes.home_of(function, getattr(function, "__qualname__", "<locals>")):
        return NotImplemented
    if pickler.share_cache and (shared := pickler.share_cache(function, pickler)):
        return shared
    make, attributes, results = caches.parts_of(function)
    attributes.pop(caches.TOKEN, None)
    # A result that cannot be sent is computed again.
    return *make, (attributes, Optional(results) if results else ()), None, None, _fill_cache


def _fill_cache(function: Any, saved: Any) -> None:
    attributes, results = saved
    caches.fill(function, attributes, results[0] if results else [])


def _memory_view(view: memoryview, pickler: Pickler) -> Any:
    """A view of an array goes with the array, so that writes to either reach the other side."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", bytearray)
    if isinstance(view.obj, (bytearray, array.array, ndarray)):
        return _copy(view)
    data = view.tobytes()
    return _new_view, (data if view.readonly else bytearray(data), view.format, view.shape)


def _new_view(data: Any, item: Any, shape: Any) -> memoryview:
    return memoryview(data).cast(item, shape) if data else memoryview(data)


_REDUCERS: dict[type, Reducer] = {
    **dict.fromkeys(LOCKS, _lock),
    types.GeneratorType: _generator,
    weakref.ref: _weak_reference,
    weakref.ProxyType: _weak_proxy,
    weakref.CallableProxyType: _weak_proxy,
    # Only the original may run. `finalisers` moves one with the result of an isolated call.
    weakref.finalize: lambda *_: NotImplemented,
    contextvars.ContextVar: _context_variable,
    caches.CachedFunction: _cached_function,
    itertools.count: lambda counter, _: _copy(counter),
    memoryview: _memory_view,
    mmap.mmap: mapped_files.reduce_mmap,
}
