"""Saves Python's own objects that pickle refuses, or that cloudpickle swaps for lookalikes."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import csv
import gc
import inspect
import io
import itertools
import operator
import random
import re
import struct
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from gpud._adapters.standard import options_of
from gpud._pickling import anatomy, caches, counters, instances, lending, raised, threads, weak
from gpud._pickling.way import Way
from gpud._system import memory

Ways = dict[type, Callable[[Any], Way | None]]

_UNSET = object()
_OF_TYPE_VARIABLES = ("bound", "covariant", "contravariant")


def finder(cls: type, *more: Ways) -> Callable[[Any], Way | None] | None:
    """What gives the way for this class's instances, if any of these tables or `_WAYS` has it."""
    bases = (base for base in cls.__mro__ if type(base) is type)
    found = next((ways[base] for base in bases for ways in (*more, _WAYS) if base in ways), None)
    is_shared = cls.__module__ in ("multiprocessing.connection", "multiprocessing.heap")
    return found or (_refuse_shared if is_shared else None)


def _refuse_shared(obj: object) -> Way:
    raise TypeError("it is a connection to other processes, or memory that they share")


def is_file(obj: object) -> bool:
    return anatomy.layout(type(obj)).base in FILES


FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def standard_stream(obj: object) -> str | None:
    """The name in `sys` of the worker's own stream, if this is one."""
    names = ("__stdin__", "__stdout__", "__stderr__")
    return next((name for name in names if getattr(sys, name) is obj), None)


def type_variable(variable: Any) -> Way:
    """Its own pickling looks it up in its module, which may need it in order to load."""
    options = {name: getattr(variable, f"__{name}__") for name in _OF_TYPE_VARIABLES}
    arguments = variable.__name__, *variable.__constraints__
    return Way((_call, (TypeVar, arguments, options)), (setattr, "__module__", variable.__module__))


def _match(match: Any) -> Way:
    arguments = match.re, match.string, match.pos, match.endpos, match.regs
    return Way((_match_again, arguments))


def _match_again(pattern: Any, text: Any, start: int, end: int, spans: Any) -> Any:
    whole = filter(None, (pattern.match(text, start, end), pattern.fullmatch(text, start, end)))
    matches = itertools.chain(whole, pattern.finditer(text, start, end))
    return next(each for each in matches if each.regs == spans)


def _random(obj: Any) -> Way | None:
    """Its own pickling calls a subclass's constructor without arguments."""
    if issubclass(type(obj), random.SystemRandom):
        return None
    make = _new_random, (type(obj), random.Random.getstate(obj))
    return Way(make, (instances.set_attributes, anatomy.attributes(obj)))


def _new_random(cls: Any, state: Any) -> Any:
    obj = random.Random.__new__(cls)
    random.Random.setstate(obj, state)
    return obj


def _csv(obj: Any) -> Way:
    options = options_of(obj.dialect)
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


def _generator(generator: Any) -> Way:
    if (proxy := lending.proxy_in(generator)) is not None:
        return Way((lending.generator, (proxy,)))
    state, code = inspect.getgeneratorstate(generator), generator.gi_code
    if state == inspect.GEN_CLOSED:
        return Way((_finished_generator, ()))
    if state != inspect.GEN_CREATED:
        raise TypeError("Python cannot save a generator that has started")
    values, names = generator.gi_frame.f_locals, iter(code.co_varnames)
    arguments = [values[name] for name in itertools.islice(names, code.co_argcount)]
    keywords = {name: values[name] for name in itertools.islice(names, code.co_kwonlyargcount)}
    if code.co_flags & inspect.CO_VARARGS:
        arguments += values[next(names)]
    if code.co_flags & inspect.CO_VARKEYWORDS:
        keywords |= values[next(names)]
    return Way((_call, (_function_of(generator), arguments, keywords)))


def _function_of(generator: Any) -> Any:
    """The function that makes this generator, which has not started."""
    frame, code = generator.gi_frame, generator.gi_code
    for each in gc.get_referents(generator):
        if type(each) is types.FunctionType and each.__code__ is code:
            return each
    # Python 3.10's frames do not hold their function. The last of their cells are its closure.
    cells = [each for each in gc.get_referents(frame) if type(each) is types.CellType]
    closure = tuple(cells[len(cells) - len(code.co_freevars) :])
    # One that still exists may have a name to be saved by.
    for each in () if closure else gc.get_referrers(code):
        is_it = type(each) is types.FunctionType and each.__code__ is code
        if is_it and each.__globals__ is frame.f_globals:
            return each
    return types.FunctionType(code, frame.f_globals, closure=closure)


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
    default, value = [], variable.get(_UNSET)
    with contextlib.suppress(LookupError):
        default.append(contextvars.Context().run(variable.get))
    fill = None if value is _UNSET else (_set_variable, value)
    return Way((_new_variable, (variable.name, *default)), fill)


def _new_variable(name: str, *default: Any) -> Any:
    return contextvars.ContextVar(name, **dict(zip(["default"], default, strict=False)))


def _set_variable(variable: Any, value: Any) -> None:
    variable.set(value)


def _view_of_dict(view: Any) -> Way:
    return Way((_new_view, (gc.get_referents(view)[0], type(view).__name__.partition("_")[2])))


def _new_view(mapping: Any, kind: str) -> Any:
    return getattr(anatomy.layout(type(mapping)).base, kind)(mapping)


def _walk_over_dict(walk: Any) -> Way | None:
    """Its own pickling copies the rest, which would miss later changes to the dict."""
    mapping = next((each for each in gc.get_referents(walk) if isinstance(each, dict)), None)
    if mapping is None or not (rest := walk.__reduce__()[1][0]):
        return None
    size = dict.__len__(mapping)
    # An `OrderedDict` has one class of iterator for all of these, so only the rest can tell.
    for kind, start in _WALKS:
        other = _new_walk(mapping, size, kind, start, size - len(rest))
        pairs = zip(rest, other, strict=False)
        if type(other) is type(walk) and all(_is_same_entry(*pair) for pair in pairs):
            return Way((_new_walk, (mapping, size, kind, start, size - len(rest))))
    return None


def _is_same_entry(one: Any, other: Any) -> bool:
    are_pairs = type(one) is type(other) is tuple and len(one) == len(other) == 2
    return one is other or (are_pairs and all(map(operator.is_, one, other)))


def _new_walk(mapping: Any, size: int, kind: str, start: Any, done: int) -> Any:
    if dict.__len__(mapping) != size:
        raise TypeError("it is an iterator over a dict that leads back to it")
    walk = start(_new_view(mapping, kind))
    collections.deque(itertools.islice(walk, done), 0)
    return walk


_WALKS: list[tuple[str, Any]] = list(
    itertools.product(("keys", "values", "items"), (iter, reversed))
)


def _read_only(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


def _memory_view(view: memoryview) -> Way:
    whole = memoryview(view.obj)
    start = memory.address(view) - memory.address(whole)
    if (start, view.shape, view.strides, view.format) == (
        0,
        whole.shape,
        whole.strides,
        whole.format,
    ):
        return Way((_sliced_memory_view, (view.obj, None, (None,), view.readonly)))
    if view.ndim == 1 and whole.c_contiguous and not view.c_contiguous:
        first, step = start // view.itemsize, view.strides[0] // view.itemsize  # type: ignore[index]
        stop = first + step * len(view)
        part = first, stop if stop >= 0 else None, step
        return Way((_sliced_memory_view, (view.obj, view.format, part, view.readonly)))
    if not (view.c_contiguous and whole.c_contiguous):
        raise TypeError("it is a strided view of memory")
    layout = start, view.nbytes, view.format, view.shape, view.readonly
    return Way((_new_memory_view, (view.obj, *layout)))


def _new_memory_view(
    owner: Any, start: int, nbytes: int, item: Any, shape: Any, is_read_only: bool
) -> memoryview:
    view = memoryview(owner).cast("B")[start : start + nbytes]
    view = view.cast(item, shape) if nbytes else view
    return view.toreadonly() if is_read_only else view


def _sliced_memory_view(owner: Any, item: Any, part: Any, is_read_only: bool) -> memoryview:
    """With no `item`, all of the owner as it shows itself."""
    view = memoryview(owner)
    view = view if item is None else view.cast("B").cast(item)[slice(*part)]
    return view.toreadonly() if is_read_only else view


def _buffer_in_memory(buffer: Any) -> Way | None:
    return Way((_closed, (type(buffer),))) if buffer.closed else None


def _closed(cls: Any) -> Any:
    with cls() as buffer:
        return buffer


_WAYS: Ways = {
    **caches.WAYS,
    **counters.WAYS,
    **threads.WAYS,
    **weak.WAYS,
    random.Random: _random,
    re.Match: _match,
    type(csv.reader(())): _csv,
    type(csv.writer(io.StringIO())): _csv,
    struct.Struct: lambda each: Way((type(each), (each.format,))),
    types.GeneratorType: _generator,
    types.TracebackType: raised.of_traceback,
    types.CellType: _cell,
    contextvars.ContextVar: _context_variable,
    types.MappingProxyType: lambda each: Way((_read_only, tuple(gc.get_referents(each)))),
    memoryview: _memory_view,
    io.BytesIO: _buffer_in_memory,
    io.StringIO: _buffer_in_memory,
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), _view_of_dict),
    **{
        type(start(getattr(mapping, kind)())): _walk_over_dict
        for mapping in (dict[str, str](), collections.OrderedDict[str, str]())
        for kind, start in _WALKS
    },
}
