"""Hashes an object's state, so that its copies in two processes can be compared."""

from __future__ import annotations

import dis
import hashlib
import pickle
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch

from gpud._adapters.torch import tensors
from gpud._system import memory, origins, writes

_LOCKS = type(threading.Lock()), type(threading.RLock())
_METHODS = staticmethod, classmethod


def digest(value: object) -> bytes | None:
    """Covers the globals that the user's code in it names. None if a part cannot be read."""
    hashed = hashlib.sha256()
    try:
        _Hasher(hashed).dump(value)
    except Exception:
        return None
    return hashed.digest()


class _Hasher(pickle.Pickler):
    """Pickles into a hash. What it writes is never loaded."""

    def __init__(self, hashed: Any) -> None:
        self._hashed = hashed
        file: Any = types.SimpleNamespace(write=hashed.update)
        super().__init__(file, 5, buffer_callback=self._add_buffer)

    def _add_buffer(self, data: pickle.PickleBuffer) -> None:
        self._hashed.update(b"%d %d " % (len(raw := data.raw()), writes.checksum(raw)))

    def persistent_id(self, obj: Any) -> int | None:
        # Whether equal strings are one object would otherwise show in the pickle.
        if type(obj) is not str:
            return None
        self._hashed.update(obj.encode(errors="surrogatepass"))
        return len(obj)

    def reducer_override(self, obj: Any) -> Any:
        parts = NotImplemented if obj is list else _parts(obj)
        # As an item, it is written after the object has been noted, so cycles end.
        return parts if parts is NotImplemented else (list, (), None, iter([parts]))


def _parts(obj: Any) -> Any:
    kind, numpy = type(obj), sys.modules.get("numpy")
    if kind is types.FunctionType:
        cells = [each.cell_contents for each in obj.__closure__ or ()]
        return obj.__qualname__, cells, (obj.__defaults__, _globals(obj)) if _is_users(obj) else ()
    if issubclass(kind, type):
        return _of_class(obj) if _is_users(obj) else (obj.__module__, obj.__qualname__)
    if kind in _METHODS or kind is types.MethodType:
        return obj.__func__, getattr(obj, "__self__", None)
    if kind is property:
        return obj.fget
    if issubclass(kind, types.ModuleType) or kind in _LOCKS:
        return getattr(obj, "__name__", None)
    if numpy and issubclass(kind, numpy.memmap) and obj.mode in ("r", "r+", "w+"):
        # All processes see the same file, which may be larger than memory.
        return obj.shape, str(obj.filename)
    if issubclass(kind, torch.Tensor) and tensors.is_dense(obj):
        return _of_tensor(obj)
    return obj.get_state() if kind is torch.Generator else NotImplemented


def _is_users(definition: Any) -> bool:
    module = sys.modules.get(definition.__module__)
    return module is None or vars(module) is origins.main() or origins.is_users(vars(module))


def _of_class(cls: type) -> Any:
    # Pickling an instance adds `__slotnames__`.
    own = {
        name: value
        for name, value in vars(cls).items()
        if isinstance(value, types.FunctionType)
        or not (name.startswith(("__", "_abc_")) or isinstance(value, types.MemberDescriptorType))
    }
    return cls.__qualname__, cls.__bases__, own


def _globals(function: types.FunctionType) -> list[Any]:
    """Those that it reads, and what it may read from the user's modules among them."""
    steps = list(_instructions(function.__code__))
    used = [function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"]
    modules = [vars(each) for each in used if isinstance(each, types.ModuleType)]
    names = [step.argval for step in steps if step.opcode in dis.hasname]
    return used + [each.get(name) for each in filter(origins.is_users, modules) for name in names]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _instructions(each)


def _of_tensor(tensor: torch.Tensor) -> Any:
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), str(tensor.dtype)
    # A forked process cannot use a GPU's tensor.
    if tensor.device.type != "cpu" or not (storage := tensor.untyped_storage()).nbytes():
        return layout
    return layout, pickle.PickleBuffer(memory.view(storage.data_ptr(), storage.nbytes(), storage))
