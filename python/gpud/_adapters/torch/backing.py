"""Finds what a tensor's memory belongs to, and counts the references that torch keeps in C++."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gpud._adapters.backing import Backing
from gpud._adapters.torch import references, tensors

_torch: Any = torch
_C: Any = torch._C
_CPU = torch.device("cpu")
#: By storage, how many of the tensors on it gpud keeps only to look at it.
_discounted: collections.Counter[int] = collections.Counter()
_watches: dict[int, object] = {}


def discount(alias: Any) -> Any:
    """Notes that this tensor is gpud's own, and so no reason to take its memory as in use."""
    key = alias.untyped_storage()._cdata
    _discounted[key] += 1
    watch = weakref.ref(alias, functools.partial(_recount, key))
    _watches[id(watch)] = watch
    return alias


def _recount(key: int, watch: object, counts: Any = _discounted, watches: Any = _watches) -> None:
    del watches[id(watch)]
    counts[key] -= 1
    counts[key] or counts.pop(key)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), torch.inference_mode(False):
        yield


@functools.cache
def _pins() -> tuple[int, int]:
    """What `sys.getrefcount` adds for a tensor, and for a storage, that C++ refers to.

    It is 1 in newer releases of torch, however many such references there are, and 0 in older ones.
    """
    with _plainly():
        tensor, storage = torch.empty(1, device=_CPU), _torch.UntypedStorage(1, device=_CPU)
        before = sys.getrefcount(tensor), sys.getrefcount(storage)
        _users = tensor.view(1), torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage)
        return sys.getrefcount(tensor) - before[0], sys.getrefcount(storage) - before[1]


class _Loan(NamedTuple):
    """How to recognise a storage that holds a Python object, and where to find that."""

    deleter: int
    #: Which word of the deleter's context is the object, and the code that releases it.
    place: int
    code: list[int]


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


def _deleter(storage: Any) -> tuple[int, int] | None:
    """The function that frees its memory, and that function's context."""
    # Assumed: c10::StorageImpl begins with its counts and its DataPtr, which is an address, a
    # deleter and a context (c10/core/StorageImpl.h, c10/util/UniqueVoidPtr.h). If it does not, no
    # owner is found, and such memory counts as in use.
    words, address = _words(storage._cdata, 6), storage.data_ptr()
    at = words.index(address) if address in words[2:4] else None
    return None if at is None else (words[at + 1], words[at + 2])


@functools.cache
def _loans() -> list[_Loan]:
    """Those of `torch.frombuffer` and `torch.from_numpy`, as examples of each show them."""
    found = []
    with _plainly():
        examples: list[Any] = [(data := bytearray(8), torch.frombuffer(data, dtype=torch.uint8))]
        with contextlib.suppress(RuntimeError, ImportError):  # there is no numpy
            examples.append((array := torch.ones(1, device=_CPU).numpy(), torch.from_numpy(array)))
        for owner, tensor in examples:
            deleter = _deleter(tensor.untyped_storage())
            # The context has a `std::function`: two words of captures, and two of code.
            if deleter and deleter[1] and id(owner) in (words := _words(deleter[1], 5))[:2]:
                at = words.index(id(owner))
                found.append(_Loan(deleter[0], at, words[at + 2 : at + 4]))
    return found


class _Tensors(Backing):
    def beneath(self, obj: Any) -> tuple[Any, ...]:
        with _C.DisableTorchFunction():
            if not tensors.is_dense(obj):
                return ()
            base, storage = obj._base, obj.untyped_storage()
        return (storage,) if base is None else (base, storage)

    def native_references(self, obj: Any) -> int:
        with _C.DisableTorchFunction():
            others = references.count(obj) - 1
        return others and others - _pins()[0]

    def is_owner(self, obj: Any) -> bool:
        return True

    def is_alone(self, obj: Any) -> bool:
        with _C.DisableTorchFunction():
            try:
                storage = obj.untyped_storage()
            except (RuntimeError, ValueError):  # it is sparse or lazy
                return False
            if references.count(obj) > 1 or not storage.resizable():
                return False
        # The tensor and the storage's own Python object make two.
        is_used = _C._storage_Use_Count(storage._cdata) > 2
        return not is_used and sys.getrefcount(storage) <= _LOCAL + _pins()[1]


class _Storages(Backing):
    def beneath(self, obj: Any) -> tuple[Any, ...]:
        if obj.resizable() or (deleter := _deleter(obj)) is None:
            return ()
        for loan in _loans():
            if loan.deleter == deleter[0]:
                words = _words(deleter[1], loan.place + 4)
                if words[loan.place + 2 :] == loan.code:
                    return (ctypes.cast(words[loan.place], ctypes.py_object).value,)
        return ()

    def native_references(self, obj: Any) -> int:
        others = _C._storage_Use_Count(obj._cdata) - 1
        return int(others and others - _pins()[1] - _discounted.get(obj._cdata, 0))

    def is_owner(self, obj: Any) -> bool:
        # `numpy()` also makes a storage unable to grow, so only its deleter tells.
        if obj.resizable():
            return True
        deleter, lent = _deleter(obj), [each.deleter for each in _loans()]
        return bool(lent and deleter and deleter[1] and deleter[0] not in lent)


def _count_local() -> int:
    local = object()
    return sys.getrefcount(local)


#: What `sys.getrefcount` gives for an object that only a local variable holds.
_LOCAL = _count_local()


def of_type(cls: type) -> Backing:
    return _Tensors() if issubclass(cls, torch.Tensor) else _Storages()
