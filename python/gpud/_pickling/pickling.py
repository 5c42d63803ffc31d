"""Pickles and loads values, extending cloudpickle for tensors, exceptions, proxies and handles."""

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
from gpud._adapters.protocols import Receiver, Snapshot, loading
from gpud._pickling import definitions, exceptions, finalisers, old_names
from gpud._pickling.state import state
from gpud._system.datagrams import INLINE_BYTES, Fd
from gpud._system.memfds import Bytes
from gpud._wire import payload
from gpud._wire.payload import Payload

#: Smaller buffers stay inside the pickle.
_OUT_OF_BAND_BYTES = 4096
_MOST_PLAIN_PARTS = 32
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
    #: The ids of objects to send as references, and how.
    referenced: Container[int] = ()
    refer: Callable[[object], Any]
    #: How to send a definition of the notebook's, if the receiver has a `__main__` to put it in.
    define: Callable[[Any, Pickler], Any] | None = None
    #: If the value moves to the receiver, what the sender must then do to give it up.
    after_move: list[Callable[[], object]] | None = None
    # `_adapters.protocols.Pickler` describes these four.
    keep_devices = False
    snapshot: Snapshot | None = None
    lend: Callable[[object], Any] | None = None
    needs_second_pass: Callable[[dict[object, Any]], bool] | None = None

    def __init__(self, in_band: bool = False) -> None:
        self.parts = Parts()
        callback = None if in_band else self.parts.keep_in_band
        super().__init__(self.parts, 5, callback)  # type: ignore[no-untyped-call]
        #: The handles that the value needs.
        self.handles: list[object] = []
        #: The functions that were sent by value, with what they capture.
        self.functions: list[types.FunctionType] = []
        #: For adapters, to notice tensors that share memory.
        self.scratch: dict[object, Any] = {}

    def pickle(self, value: object) -> Parts:
        self.dump(value)  # type: ignore[no-untyped-call]
        if self.needs_second_pass is not None and self.needs_second_pass(self.scratch):
            self.clear_memo()
            self.parts.stream.clear()
            self.parts.buffers.clear()
            self.dump(value)  # type: ignore[no-untyped-call]
        return self.parts

    def reduce_definition(self, definition: Any) -> Any:
        """Reduces a function or class as cloudpickle does: by value, unless it is importable."""
        if type(definition) in copyreg.dispatch_table:  # its metaclass has a reducer
            return NotImplemented
        return super().reducer_override(definition)  # type: ignore[no-untyped-call]

    def reduce_into_main(self, function: types.FunctionType) -> Any:
        """Reduces a function by value, with the receiver's `__main__` as its globals."""
        self.globals_ref.setdefault(id(function.__globals__), definitions.Main())
        self.functions.append(function)
        # Never by name: a wrapper may have taken the name of the library function that it wraps.
        return self._dynamic_function_reduce(function)  # type: ignore[no-untyped-call]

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
        if issubclass(cls, types.ModuleType):
            # Such as torch.backends.cudnn, which cloudpickle does not recognise as a module.
            is_special = cls is not types.ModuleType and sys.modules.get(obj.__name__) is obj
            return (importlib.import_module, (obj.__name__,)) if is_special else NotImplemented
        if cls is types.SimpleNamespace or cls.__name__ == "RcParams":
            for module, name in _SINGLETONS:
                if getattr(sys.modules.get(module), name, None) is obj:
                    return getattr, (sys.modules[module], name)
        if hasattr(cls, "_gpud_reduce_"):
            return obj._gpud_reduce_(self)
        if issubclass(cls, BaseException):
            return exceptions.reduce(obj)
        adapter = _adapters.for_type(cls)
        reduced = NotImplemented if adapter is None else adapter.reduce(obj, self)
        if reduced is not NotImplemented or self.snapshot is not None:
            return reduced
        if self.after_move is not None:
            return finalisers.reduce_moved(obj, self.after_move)
        return finalisers.reduce_disarmed(obj) if hasattr(cls, "__del__") else NotImplemented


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
    return b"".join(Pickler(in_band=True).pickle(value).stream)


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


def load_handle(handle_id: str, receiver: Receiver) -> Any:
    """Loads a handle from a new copy-on-write mapping, so that no one sees another's writes."""
    return load(receiver.open_handle(handle_id), receiver, is_stored=True)


def handle_value(handle_id: str) -> Any:
    """Loads a handle's value. A pickled handle is a call of this function."""
    assert loading.receiver is not None
    return load_handle(handle_id, loading.receiver)


def resolve(*reference: Any) -> object:
    """Loads a reference: as the object in the process that owns it, else as a proxy."""
    assert loading.receiver is not None
    return loading.receiver.resolve(*reference)
