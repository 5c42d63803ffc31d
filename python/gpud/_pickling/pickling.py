"""Values to payloads and back: cloudpickle, with tensors, exceptions and references put right."""

from __future__ import annotations

import importlib
import linecache
import marshal
import pickle
import sys
import threading
import types
from collections.abc import Callable, Container
from typing import Any, Protocol

import cloudpickle

from gpud import _adapters
from gpud._wire import definitions, exceptions, payload
from gpud._wire.datagrams import INLINE_BYTES, Fd
from gpud._wire.payload import Bytes, Payload

#: Smaller buffers stay inside the pickle.
_OUT_OF_BAND_BYTES = 4096
_MOST_PLAIN_PARTS = 32
#: Settings objects of which a process has one. A copy would take writes and affect nothing.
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
    """Pickles one value. A class with a `_gpud_reduce_(self, pickler)` method has the say."""

    #: The learner that will load the value, if that is known and running.
    destination: object = None
    #: The token of the client that will load the value, which has its own classes already.
    home: bytes | None = None
    #: An adapter's look back over `scratch`, which it may prepare for a second, better attempt.
    is_wrong: Callable[[dict[object, Any]], bool] | None = None
    #: Whether device tensors go to the receiver's GPU. Otherwise they arrive on the CPU.
    keep_devices = False
    #: The ids of objects to send as references, and how.
    referenced: Container[int] = ()
    refer: Callable[[object], Any]
    #: How to send an object that stays in the client, if the value is a call.
    lend: Callable[[object], Any] | None = None
    #: How to send a definition of the notebook's, if the receiver has a `__main__` to put it in.
    define: Callable[[Any, Pickler], Any] | None = None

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
        if self.is_wrong is not None and self.is_wrong(self.scratch):
            self.clear_memo()
            self.parts.stream.clear()
            self.parts.buffers.clear()
            self.dump(value)  # type: ignore[no-untyped-call]
        return self.parts

    def reduce_definition(self, definition: Any) -> Any:
        """cloudpickle's way: by value, unless it can be imported."""
        return super().reducer_override(definition)  # type: ignore[no-untyped-call]

    def reduce_into_main(self, function: types.FunctionType) -> Any:
        """By value, with the receiver's `__main__` as its globals."""
        self.globals_ref.setdefault(id(function.__globals__), definitions.Main())
        self.functions.append(function)
        # Not by name, even if that works: a wrapper of a library's function has taken its name.
        return self._dynamic_function_reduce(function)  # type: ignore[no-untyped-call]

    def _source(self, file: str) -> Any:
        """The lines of a notebook's cell, which no file holds."""
        entry = linecache.cache.get(file)
        return entry if entry is not None and len(entry) == 4 and entry[1] is None else None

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
                and definitions.homes.get(obj) == self.home
            ):
                return reduced[:2]
            return definitions.track(obj, reduced)
        if cls is types.CodeType:
            # cloudpickle erases the file name, and with it the source lines of tracebacks.
            return definitions.code, (marshal.dumps(obj), self._source(obj.co_filename))
        if issubclass(cls, types.ModuleType):
            # Such as torch.backends.cudnn, which cloudpickle does not know for a module.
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
        return NotImplemented if adapter is None else adapter.reduce(obj, self)


def pack_plain(value: object) -> bytes | None:
    """A short value of nothing but numbers and text needs no `Pickler`. None for any other."""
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


class Receiver(Protocol):
    """Resolves the references in a value that is being loaded."""

    def open_handle(self, handle_id: str) -> Fd: ...

    def resolve(self, *reference: Any) -> object: ...

    def note_handle(self, value: object) -> None: ...


class _Loading(threading.local):
    receiver: Receiver | None = None


_loading = _Loading()


def load(data: Payload, receiver: Receiver, mapped_from: int = payload.MAPPED_IN_CALLS) -> Any:
    stream, buffers = payload.unpack(data, mapped_from)
    if isinstance(data, Fd):
        # The mapping is enough, and a traceback that the user keeps should not keep the descriptor.
        data.close()
    outer, _loading.receiver = _loading.receiver, receiver
    try:
        return pickle.loads(stream, buffers=buffers)
    finally:
        _loading.receiver = outer


def load_handle(handle_id: str, receiver: Receiver) -> Any:
    """A new copy-on-write view each time, so that no one sees another's writes."""
    return load(receiver.open_handle(handle_id), receiver, mapped_from=0)


def handle_value(handle_id: str) -> Any:
    """What a handle is pickled as."""
    assert _loading.receiver is not None
    value = load_handle(handle_id, _loading.receiver)
    _loading.receiver.note_handle(value)
    return value


def resolve(*reference: Any) -> object:
    """What a proxy is pickled as on its way to the worker, and its object on the way back."""
    assert _loading.receiver is not None
    return _loading.receiver.resolve(*reference)
