"""Saves Python's own objects that pickle refuses, or that cloudpickle swaps for lookalikes."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import csv
import functools
import gc
import inspect
import io
import itertools
import multiprocessing.synchronize
import queue
import re
import struct
import subprocess
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpud._snapshot import anatomy, archive, instances
from gpud._snapshot.graph import Way
from gpud._snapshot.instances import Optional
from gpud._system import memory, origins

_CachedFunction: Any = type(functools.cache(len))
_SemLock: Any = multiprocessing.synchronize.SemLock
_finalize: Any = weakref.finalize
_OF_DIALECTS = (
    "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace strict"
)
#: Targets for the weak references whose own are gone. Restoring clears this when it has finished.
doomed: list[object] = []
#: A semaphore's name is removed with the object that made it.
_owners_of_names: list[object] = []


def way(obj: Any) -> Way | None:
    cls = type(obj)
    for base in cls.__mro__:
        if type(base) is type and base in _WAYS:
            return _WAYS[base](obj)
    if cls.__module__ in ("multiprocessing.connection", "multiprocessing.heap"):
        raise TypeError("it is a connection to other processes, or memory that they share")
    return None


def is_file(obj: object) -> bool:
    return anatomy.layout(type(obj)).base in FILES


FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def standard_stream(obj: object) -> str | None:
    """The name in `sys` of the worker's own stream, if this is one."""
    names = ("__stdin__", "__stdout__", "__stderr__")
    return next((name for name in names if getattr(sys, name) is obj), None)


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


def _match(match: Any) -> Way:
    arguments = match.re, match.string, match.pos, match.endpos, match.regs
    return Way((_match_again, arguments))


def _match_again(pattern: Any, text: Any, start: int, end: int, spans: Any) -> Any:
    whole = filter(None, (pattern.match(text, start, end), pattern.fullmatch(text, start, end)))
    matches = itertools.chain(whole, pattern.finditer(text, start, end))
    return next(each for each in matches if each.regs == spans)


def _csv(obj: Any) -> Way:
    options = {name: getattr(obj.dialect, name) for name in _OF_DIALECTS.split()}
    inside = gc.get_referents(obj)
    if hasattr(obj, "writerow"):
        write = next(each for each in inside if hasattr(each, "__self__"))
        return Way((_new_csv_writer, (write.__self__, options)))
    lines = next(each for each in inside if hasattr(type(each), "__next__"))
    lines = lines.lines if type(lines) is _Resumed else lines
    return Way((_new_csv_reader, (lines, options, obj.line_num)))


def _new_csv_writer(file: Any, options: dict[str, Any]) -> Any:
    return csv.writer(file, **options)


class _Resumed:
    """Gives empty lines first, since a reader's `line_num` cannot be set."""

    def __init__(self, lines: Any, count: int) -> None:
        self.lines, self._all = lines, itertools.chain(itertools.repeat("", count), lines)

    def __iter__(self) -> _Resumed:
        return self

    def __next__(self) -> Any:
        return next(self._all)


def _new_csv_reader(lines: Any, options: dict[str, Any], count: int) -> Any:
    reader = csv.reader(_Resumed(lines, count), **options)
    for _ in range(count):
        next(reader)
    return reader


def _weak_reference(reference: Any) -> Way:
    target = weakref.ref.__call__(reference)
    callback = vars(weakref.ref)["__callback__"].__get__(reference)
    arguments = type(reference), Optional(target), callback
    attributes = anatomy.attributes(reference)
    return instances.of_reduced((_new_reference, arguments, attributes or None))


class _Gone:
    pass


def _target(saved: tuple[Any, ...]) -> object:
    if saved and saved[0] is not None:
        return saved[0]
    doomed.append(_Gone())
    return doomed[-1]


def _new_reference(cls: Any, target: tuple[Any, ...], callback: Any) -> Any:
    return weakref.ref.__new__(cls, _target(target), callback)


def _weak_proxy(proxy: Any) -> Way:
    try:
        target = proxy.__getattribute__.__self__
    except ReferenceError:
        target = None
    return Way((_new_proxy, ((target,),)))


def _new_proxy(target: tuple[Any, ...]) -> Any:
    return weakref.proxy(_target(target))


def _finalizer(finalizer: Any) -> Way:
    return Way((object.__new__, (type(finalizer),)), (_arm, finalizer.peek(), finalizer.atexit))


def _arm(finalizer: Any, task: Any, at_exit: bool) -> None:
    if task is not None:
        target, function, arguments, keywords = task
        _finalize.__init__(finalizer, target, function, *arguments, **keywords)
        finalizer.atexit = at_exit


def finalizers() -> dict[int, list[Any]]:
    """The live `weakref.finalize` objects, by the id of the object that each waits for."""
    found: dict[int, list[Any]] = {}
    for finalizer, task in list(_finalize._registry.items()):
        found.setdefault(id(task.weakref()), []).append(finalizer)
    return found


def is_cached_function(obj: object) -> bool:
    return type(obj) is _CachedFunction


def is_users_cached_function(function: Any) -> bool:
    home = getattr(function.__dict__.get("__wrapped__"), "__globals__", {})
    return home is origins.main() or origins.is_users(home)


def _cached_function(function: Any) -> Way | None:
    """The user's keeps its results, which may be objects that have been trained since."""
    is_users = is_users_cached_function(function)
    if not is_users and "<locals>" not in getattr(function, "__qualname__", "<locals>"):
        return None
    parameters = function.cache_parameters()
    attributes = {k: v for k, v in vars(function).items() if k != "cache_parameters"}
    results = list(_cached_results(function, parameters["typed"])) if is_users else []
    make = _new_cached_function, (parameters["maxsize"], parameters["typed"])
    return Way(make, (_fill_cache, attributes, results))


def _cached_results(function: Any, is_typed: bool) -> Iterator[tuple[Any, Any, Any]]:
    """Each result with its arguments and keywords. Only the collector can see into the cache."""
    inside = gc.get_referents(function)
    wrapped = function.__wrapped__
    end = max(at for at, each in enumerate(inside) if each is wrapped or type(each) is _Primed)
    cache = next(each for each in inside if type(each) is dict and _is_cache(each, function))
    separator = next(each for each in inside[end:] if type(each) is object)
    pairs: Any = cache.items()
    if function.cache_parameters()["maxsize"] is not None:
        # Each link lists its key and its result, from the least recently used on.
        width = (end - 1) // max(len(cache), 1)
        pairs = [inside[1 + at * width : 3 + at * width] for at in range(len(cache))]
    for key, result in pairs:
        parts = list(key) if type(key) is tuple else [key]
        at = next((at for at, each in enumerate(parts) if each is separator), None)
        if at is None:
            yield parts[: len(parts) // (1 + is_typed)], {}, result
        else:
            count = (len(parts) - at - 1 - at * is_typed) // (2 + is_typed)
            named = parts[at + 1 : at + 1 + 2 * count]
            yield parts[:at], dict(zip(named[::2], named[1::2], strict=True)), result


def _is_cache(found: dict[Any, Any], function: Any) -> bool:
    is_attributes = found is function.__dict__
    return not is_attributes and len(found) == function.cache_info().currsize


class _Primed:
    """Stands between a cache and its function, to put saved results in without computing them."""

    def __init__(self) -> None:
        self.function: Any = None
        self.results: list[Any] = []

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.results.pop() if self.results else self.function(*arguments, **keywords)


def _new_cached_function(most: int | None, is_typed: bool) -> Any:
    return functools.lru_cache(most, is_typed)(_Primed())


def _fill_cache(function: Any, attributes: dict[str, Any], results: list[Any]) -> None:
    primed = function.__wrapped__
    parameters = function.cache_parameters
    vars(function).clear()
    vars(function).update(attributes, cache_parameters=parameters)
    primed.function = attributes["__wrapped__"]
    for arguments, keywords, result in results:
        primed.results[:] = [result]
        function(*arguments, **keywords)
    primed.results.clear()


def _generator(generator: Any) -> Way:
    state, code = inspect.getgeneratorstate(generator), generator.gi_code
    if state == inspect.GEN_CLOSED:
        return Way((_finished_generator, ()))
    functions = [
        each
        for each in gc.get_referents(generator)
        if type(each) is types.FunctionType and each.__code__ is code
    ]
    if state != inspect.GEN_CREATED or not functions:
        raise TypeError("Python cannot save a generator that has started")
    values, names = generator.gi_frame.f_locals, iter(code.co_varnames)
    arguments = [values[name] for name in itertools.islice(names, code.co_argcount)]
    keywords = {name: values[name] for name in itertools.islice(names, code.co_kwonlyargcount)}
    if code.co_flags & inspect.CO_VARARGS:
        arguments += values[next(names)]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        keywords |= values[next(names)]
    return Way((_call, (functions[0], arguments, keywords)))


def _call(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    return function(*arguments, **keywords)


def _finished_generator() -> Any:
    generator = (each for each in "")
    generator.close()
    return generator


def _cell(cell: Any) -> Way:
    with contextlib.suppress(ValueError):
        return Way((_new_cell, ()), (setattr, "cell_contents", cell.cell_contents), is_first=True)
    return Way((_new_cell, ()))


def _new_cell() -> Any:
    return types.CellType()


def _context_variable(variable: Any) -> Way:
    default, value = [], variable.get(_Gone)
    with contextlib.suppress(LookupError):
        default.append(contextvars.Context().run(variable.get))
    fill = None if value is _Gone else (_set_variable, value)
    return Way((_new_variable, (variable.name, *default)), fill)


def _new_variable(name: str, *default: Any) -> Any:
    return contextvars.ContextVar(name, **dict(zip(["default"], default, strict=False)))


def _set_variable(variable: Any, value: Any) -> None:
    variable.set(value)


def _view_of_dict(view: Any) -> Way:
    return Way((_new_view, (gc.get_referents(view)[0], type(view).__name__.partition("_")[2])))


def _new_view(mapping: Any, kind: str) -> Any:
    return getattr(anatomy.layout(type(mapping)).base, kind)(mapping)


def _read_only(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


def _memory_view(view: memoryview) -> Way:
    whole = memoryview(view.obj)
    if not (view.c_contiguous and whole.c_contiguous):
        raise TypeError("it is a strided view of memory")
    start = memory.address(view) - memory.address(whole)
    layout = start, view.nbytes, view.format, view.shape, view.readonly
    return Way((_new_memory_view, (view.obj, *layout)))


def _new_memory_view(
    owner: Any, start: int, nbytes: int, item: Any, shape: Any, is_read_only: bool
) -> memoryview:
    view = memoryview(owner).cast("B")[start : start + nbytes]
    view = view.cast(item, shape) if nbytes else view
    return view.toreadonly() if is_read_only else view


def _buffer_in_memory(buffer: Any) -> Way | None:
    return Way((_closed, (type(buffer),))) if buffer.closed else None


def _closed(cls: Any) -> Any:
    with cls() as buffer:
        return buffer


_WAYS: dict[type, Callable[[Any], Way | None]] = {
    type(threading.Lock()): _lock,
    type(threading.RLock()): _reentrant_lock,
    sys.modules["_multiprocessing"].SemLock: _semaphore,
    threading.Thread: _thread,
    subprocess.Popen: _process,
    concurrent.futures.ThreadPoolExecutor: _thread_pool,
    queue.SimpleQueue: _simple_queue,
    re.Match: _match,
    type(csv.reader(())): _csv,
    type(csv.writer(io.StringIO())): _csv,
    struct.Struct: lambda each: Way((type(each), (each.format,))),
    weakref.ref: _weak_reference,
    weakref.ProxyType: _weak_proxy,
    weakref.CallableProxyType: _weak_proxy,
    weakref.finalize: _finalizer,
    _CachedFunction: _cached_function,
    types.GeneratorType: _generator,
    types.CellType: _cell,
    contextvars.ContextVar: _context_variable,
    types.MappingProxyType: lambda each: Way((_read_only, tuple(gc.get_referents(each)))),
    memoryview: _memory_view,
    io.BytesIO: _buffer_in_memory,
    io.StringIO: _buffer_in_memory,
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), _view_of_dict),
}
