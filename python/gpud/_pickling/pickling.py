"""Pickles and loads values, extending cloudpickle so that they arrive as they were."""

from __future__ import annotations

import copyreg
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Container
from typing import Any

import cloudpickle

from gpud import _adapters
from gpud._adapters import Recipe
from gpud._adapters.protocols import Receiver, Snapshot, loading
from gpud._pickling import (
    anatomy,
    classes,
    definitions,
    exceptions,
    finalisers,
    functions,
    instances,
    objects,
    old_names,
    raised,
    sentinels,
    stale_ids,
)
from gpud._pickling.seen import Index
from gpud._pickling.state import state
from gpud._pickling.way import Optional, kept
from gpud._system.datagrams import INLINE_BYTES, Fd
from gpud._system.memfds import Bytes
from gpud._wire import payload
from gpud._wire.payload import Payload

#: Smaller buffers stay inside the pickle.
_OUT_OF_BAND_BYTES = 4096
_MOST_PLAIN_PARTS = 32
#: How much of what classes drop from their pickles one value may still carry, besides trifles.
_DROPPED_BYTES, _TRIFLE_BYTES = 4 << 20, 1024
#: Global settings objects, which are pickled by name, since writes to a copy would have no effect.
_SINGLETONS = (("fastcore.basics", "defaults"), ("matplotlib", "rcParams"))


class Parts:
    """Takes a pickler's output without copying it."""

    def __init__(self) -> None:
        self.stream: list[Bytes] = []
        self.buffers: list[memoryview] = []

    def write(self, data: Bytes | pickle.PickleBuffer) -> None:
        self.stream.append(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= _OUT_OF_BAND_BYTES:
            self.buffers.append(raw)
        return len(raw) < _OUT_OF_BAND_BYTES

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.stream)) + sum(map(len, self.buffers))

    def pack(self) -> Payload:
        return payload.pack(self.stream, self.buffers)

    def write_memfd(self) -> Fd:
        return payload.write(self.stream, self.buffers)


class Pickler(cloudpickle.Pickler):
    """Pickles one value. A class can choose how with a `_gpud_reduce_(self, pickler)` method."""

    #: The learner that will load the value, if that is known and running.
    destination: object = None
    #: The token of the client that will load the value, which has its own classes already.
    home: bytes | None = None
    #: The user's modules that the receiver is known to have imported.
    imported: Container[str] = ()
    #: The ids of objects to send as references, and how.
    referenced: Container[int] = ()
    refer: Callable[[object], Any]
    #: How to send a definition of the notebook's, if the receiver has a `__main__` to put it in.
    define: Callable[[Any, Pickler], Any] | None = None
    #: How to send a cached function whose results both sides will go on sharing.
    share_cache: Callable[[Any, Pickler], Any] | None = None
    #: Is shown each array and other instance before it is read.
    before_reading: Callable[[Any], None] | None = None
    #: If the value moves to the receiver, what the sender must then do to give it up.
    after_move: list[Callable[[], object]] | None = None
    #: Whether an exception takes its cause, its context and its traceback's lines along.
    keeps_links = True
    #: Whether the value is one that its owner can do without.
    is_optional = False
    #: Whether every lock is sent as a new one, since the object that holds it may go by reference.
    copies_locks = False
    #: Gives the object with an id, if the receiver has a copy of it already.
    find_linked: Callable[[int], Any] | None = None
    #: Whether a table of ids gets those of the copies. See `stale_ids`.
    translates_ids = True
    #: Whether the pickle will be loaded, and not only compared.
    is_loaded = True
    #: The bytes that are left for what classes have chosen to drop.
    _room = _DROPPED_BYTES
    # `_adapters.protocols.Pickler` describes these four, `maps_files`, `seen` and `second_passes`.
    keep_devices = False
    snapshot: Snapshot | None = None
    lend: Callable[[object], Any] | None = None
    twin: Callable[[Any, Any], Any] | None = None

    def __init__(self, in_band: bool = False, parts: Parts | None = None) -> None:
        self.parts = parts or Parts()
        callback = None if in_band else self.parts.keep_in_band
        super().__init__(self.parts, 5, callback)  # type: ignore[no-untyped-call]
        #: The handles that the value needs.
        self.handles: list[object] = []
        #: The functions that were sent by value, with what they capture.
        self.functions: list[types.FunctionType] = []
        #: For adapters, to notice tensors that share memory.
        self.scratch: dict[object, Any] = {}
        self.seen: list[Any] = []
        self.second_passes: set[Callable[[Any], bool]] = set()
        #: The ids of the closures' cells, which are sent empty and filled by their functions.
        self.cells: set[int] = set()
        #: The optional values that cannot be sent, by id.
        self._refused: dict[int, object] = {}

    @property
    def _index(self) -> Index:
        found: Index = self.scratch.get(Index) or self.scratch.setdefault(Index, Index(self.seen))
        return found

    @property
    def maps_files(self) -> bool:
        return self.keep_devices or self.destination is not None

    def pickle(self, value: object) -> Parts:
        try:
            self.dump(value)  # type: ignore[no-untyped-call]
            # Each check must run, since it also prepares the pass.
            if self.second_passes and sum(check(self) for check in list(self.second_passes)):
                self.clear_memo()
                self.parts.stream.clear()
                self.parts.buffers.clear()
                self.seen, self._room = [], _DROPPED_BYTES
                self.scratch.pop(Index, None)
                self.dump(value)  # type: ignore[no-untyped-call]
            if self.is_loaded:
                stale_ids.add_repairs(self)
        finally:
            # It would keep the classes alive.
            anatomy.layouts.clear()
        return self.parts

    def reduce_definition(self, definition: Any) -> Any:
        """Reduces a function or class by value, unless it is importable."""
        if type(definition) in copyreg.dispatch_table:  # its metaclass has a reducer
            return NotImplemented
        is_function = type(definition) is types.FunctionType
        if not (is_function or classes.can_be_copied(definition)):
            return super().reducer_override(definition)  # type: ignore[no-untyped-call]
        if classes.is_importable(definition):
            return NotImplemented
        if is_function:
            return functions.reduce(definition, self)
        self.seen.append(definition)
        return classes.reduce(definition)

    def reduce_into_main(self, function: types.FunctionType) -> Any:
        """Reduces a function by value, with the receiver's `__main__` as its globals."""
        self.globals_ref.setdefault(id(function.__globals__), definitions.Main())
        self.functions.append(function)
        # Never by name: a wrapper may have taken the name of the library function that it wraps.
        return functions.reduce(function, self)

    def has_seen(self, obj: object) -> bool:
        """Whether an instance is a part of what has been pickled so far."""
        return self._index.has(obj)

    def is_attribute(self, lock: object) -> bool:
        """Whether a lock is an attribute of such a part."""
        return self.copies_locks or self._index.is_attribute(lock)

    def can_send(self, optional: Optional) -> bool:
        if id(optional.value) in self._refused:
            return False
        trial = _Trial(self, self._room + _TRIFLE_BYTES if optional.is_limited else sys.maxsize)
        try:
            trial.dump(optional.value)  # type: ignore[no-untyped-call]
        except Exception as error:
            self._refused[id(optional.value)] = optional.value
            # So that many large values do not each cost a whole trial.
            self._room //= 2 if isinstance(error, _TooLarge) else 1
            return False
        if optional.is_limited:
            self._room -= max(0, trial.parts.nbytes - _TRIFLE_BYTES)
        return True

    def _source(self, file: str) -> Any:
        """The lines of a notebook's cell, which no file holds."""
        entry: Any = linecache.cache.get(file, ())
        # Drop IPython 7's mtime, or the worker's linecache would seek a file and discard the lines.
        is_cell = len(entry) == 4 and (entry[1] is None or not os.path.exists(file))
        return (entry[0], None, *entry[2:]) if is_cell else None

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.referenced:
            return self.refer(obj)
        cls = type(obj)
        if (may_be_sentinel := objects.plain.get(id(cls))) is not None:
            self.seen.append(obj)
            is_empty = may_be_sentinel and not obj.__dict__
            return sentinels.reduce_empty(obj, self) if is_empty else NotImplemented
        if cls is Recipe:
            return obj.reduced
        if cls is types.FunctionType or issubclass(cls, type):
            if self.define is not None and (defined := self.define(obj, self)) is not None:
                return defined
            reduced = self.reduce_definition(obj)
            if reduced is not NotImplemented and cls is types.FunctionType:
                self.functions.append(obj)
            if (
                self.home is not None
                and cls is not types.FunctionType
                and state.homes.get(obj) == self.home
            ):
                return reduced[:2]
            return definitions.track(obj, reduced)
        if cls is types.CodeType:
            # cloudpickle erases the file name, and with it the source lines of tracebacks.
            return definitions.code, (marshal.dumps(obj), self._source(obj.co_filename))
        if cls is types.CellType and id(obj) in self.cells:
            return functions.empty_cell, ()
        if cls is Optional:
            return kept, (obj.value,) if self.can_send(obj) else ()
        if cls is types.ModuleType:
            return functions.reduce_module(obj, self)
        if issubclass(cls, types.ModuleType):
            # Such as torch.backends.cudnn, which cloudpickle does not recognise as a module.
            is_special = sys.modules.get(obj.__name__) is obj
            return (importlib.import_module, (obj.__name__,)) if is_special else NotImplemented
        if cls is types.SimpleNamespace or cls.__name__ == "RcParams":
            for module, name in _SINGLETONS:
                if getattr(sys.modules.get(module), name, None) is obj:
                    return getattr, (sys.modules[module], name)
        if hasattr(cls, "_gpud_reduce_"):
            return obj._gpud_reduce_(self)
        self.seen.append(obj)
        if self.before_reading is not None:
            self.before_reading(obj)
        if issubclass(cls, BaseException):
            return self._reduce_exception(obj)
        adapter = _adapters.for_type(cls)
        reduced = NotImplemented if adapter is None else adapter.reduce(obj, self)
        if reduced is not NotImplemented or self.snapshot is not None:
            return reduced
        reduced = objects.reducer_of(cls)(obj, self)
        if self.after_move is not None:
            return finalisers.reduce_moved(obj, reduced, self.after_move)
        return finalisers.reduce_disarmed(obj, reduced) if hasattr(cls, "__del__") else reduced

    def _reduce_exception(self, error: BaseException) -> Any:
        reduced = exceptions.reduce(error)
        if reduced is NotImplemented or self.snapshot is not None or not self.keeps_links:
            return reduced
        way = raised.with_links(instances.of_reduced(reduced), error, are_needed=False)
        return instances.as_reduced(way)


class _TooLarge(Exception):
    pass


class _LimitedParts(Parts):
    room = 0

    def write(self, data: Bytes | pickle.PickleBuffer) -> None:
        self._take(memoryview(data).nbytes)
        super().write(data)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if not (is_in_band := super().keep_in_band(buffer)):
            self._take(buffer.raw().nbytes)
        return is_in_band

    def _take(self, nbytes: int) -> None:
        self.room -= nbytes
        if self.room < 0:
            raise _TooLarge


class _Trial(Pickler):
    """Finds out, to no effect, whether a value could be added to what another is pickling."""

    is_optional = True

    def __init__(self, real: Pickler, room: int) -> None:
        super().__init__(parts=(parts := _LimitedParts()))
        parts.room, self._real = room, real
        self.destination, self.home = real.destination, real.home
        self.keep_devices = real.keep_devices
        self.referenced, self.refer = real.referenced, _nothing
        self.lend = real.lend and _nothing

    def is_attribute(self, lock: object) -> bool:
        return self._real.is_attribute(lock) or super().is_attribute(lock)

    def reducer_override(self, obj: Any) -> Any:
        is_free = type(obj) is Optional or self._real.has_seen(obj)
        return _nothing(obj) if is_free else super().reducer_override(obj)


def _nothing(obj: object) -> Any:
    return tuple, ()


def pack_plain(value: object) -> bytes | None:
    """Pickles a short value of only numbers and text without a `Pickler`. None for any other."""
    parts: list[Any] = [value]
    for each in parts:
        cls = type(each)
        if cls is tuple or cls is list or cls is dict:
            if len(parts) + len(each) > _MOST_PLAIN_PARTS:
                return None
            parts += each
            if cls is dict:
                parts += each.values()
        elif cls is str or cls is bytes:
            if len(each) > _OUT_OF_BAND_BYTES:
                return None
        elif each is not None and cls is not int and cls is not float and cls is not bool:
            return None
    data = pickle.dumps(value, 5)
    return data if len(data) <= INLINE_BYTES else None


def dumps(value: object) -> bytes:
    """A pickle that stands alone, to be nested in another and loaded with `pickle.loads`."""
    pickler = Pickler(in_band=True)
    # `failures` sends each link of a chain by itself.
    pickler.keeps_links = False
    return b"".join(pickler.pickle(value).stream)


class _Unpickler(pickle.Unpickler):
    find: Callable[[Any], object]

    def persistent_load(self, pid: Any) -> object:
        return self.find(pid)


def load(
    data: Payload,
    receiver: Receiver,
    is_stored: bool = False,
    find: Callable[[Any], object] | None = None,
) -> Any:
    """`find` loads persistent ids, if the pickle may have any."""
    stream, buffers = payload.unpack(data, 0 if is_stored else payload.MAPPED_IN_CALLS)
    if isinstance(data, Fd):
        # The mapping is enough, and a traceback that the user keeps should not keep the descriptor.
        data.close()
    outer, loading.receiver = loading.receiver, receiver
    try:
        if find is not None:
            unpickler = _Unpickler(io.BytesIO(stream), buffers=buffers)
            unpickler.find = find
            return unpickler.load()
        return (
            old_names.loads(stream, buffers) if is_stored else pickle.loads(stream, buffers=buffers)
        )
    finally:
        loading.receiver = outer
        anatomy.layouts.clear()


def load_handle(handle_id: str, receiver: Receiver) -> Any:
    """Loads a handle from a new copy-on-write mapping, so that no one sees another's writes."""
    return load(receiver.open_handle(handle_id), receiver, is_stored=True)


def with_classes(classes: object, value: object) -> object:
    """Gives a value that must be loaded after these classes."""
    return value


def handle_value(handle_id: str) -> Any:
    """Loads a handle's value. A pickled handle is a call of this function."""
    assert loading.receiver is not None
    return load_handle(handle_id, loading.receiver)


def resolve(*reference: Any) -> object:
    """Loads a reference: as the object in the process that owns it, else as a proxy."""
    assert loading.receiver is not None
    return loading.receiver.resolve(*reference)
