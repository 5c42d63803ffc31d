"""Values to payloads and back: cloudpickle, with tensors, exceptions and references put right."""

from __future__ import annotations

import marshal
import pickle
import threading
import types
from collections.abc import Callable, Container
from typing import Any, Protocol

import cloudpickle

from gpud import _adapters
from gpud._wire import definitions, exceptions, payload
from gpud._wire.datagrams import Fd
from gpud._wire.payload import Bytes, Payload

#: Smaller buffers stay inside the pickle.
_OUT_OF_BAND_BYTES = 4096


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
    #: Whether device tensors go to the receiver's GPU. Otherwise they arrive on the CPU.
    keep_devices = False
    #: The ids of objects to send as references, and how.
    referenced: Container[int] = ()
    refer: Callable[[object], Any]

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
        return self.parts

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.referenced:
            return self.refer(obj)
        cls = type(obj)
        if cls is types.FunctionType or issubclass(cls, type):
            reduced = super().reducer_override(obj)  # type: ignore[no-untyped-call]
            if reduced is not NotImplemented and cls is types.FunctionType:
                self.functions.append(obj)
            return definitions.track(obj, reduced)
        if cls is types.CodeType:
            # cloudpickle erases the file name, and with it the source lines of tracebacks.
            return marshal.loads, (marshal.dumps(obj),)
        if hasattr(cls, "_gpud_reduce_"):
            return obj._gpud_reduce_(self)
        if issubclass(cls, BaseException):
            return exceptions.reduce(obj)
        adapter = _adapters.for_type(cls)
        return NotImplemented if adapter is None else adapter.reduce(obj, self)


def dumps(value: object) -> bytes:
    """A pickle that stands alone, to be nested in another and loaded with `pickle.loads`."""
    return b"".join(Pickler(in_band=True).pickle(value).stream)


class Receiver(Protocol):
    """Resolves the references in a value that is being loaded."""

    def open_handle(self, handle_id: str) -> Fd: ...

    def resolve(self, *reference: Any) -> object: ...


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
    return load_handle(handle_id, _loading.receiver)


def resolve(*reference: Any) -> object:
    """What a proxy is pickled as on its way to the worker, and its object on the way back."""
    assert _loading.receiver is not None
    return _loading.receiver.resolve(*reference)
