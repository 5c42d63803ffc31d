"""Exchanges the memory of GPU storages for copies on the host, and back.

No tensor is replaced, so views, ties, version counters and graphs hold, and so does the layout of a
recurrent layer's weights. A tensor that is used meanwhile first brings everything back.
"""

from __future__ import annotations

import collections
import gc
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gpud._memory import inspection
from gpud._reclaim import names, remains
from gpud._reclaim.census import Census, is_on_gpu, node_of, storages_of, walking
from gpud._reclaim.walk import Kind, Walker, reach
from gpud._system import memory, origins
from gpud._system.units import format_bytes

_torch: Any = torch
_lock = threading.RLock()
# Both are weak, so that what the user drops meanwhile makes room.
#: The copy of each storage that is away.
_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
#: Each tensor that is an `_Away` for now, with its own class.
_guarded: list[tuple[weakref.ref[Any], type]] = []


class _Away(torch.Tensor):
    """An operator would read from a null pointer."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        bring_back()
        return func(*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        bring_back()
        return getattr(self, name)

    def _gpud_reduce_(self, pickler: Any) -> Any:
        bring_back()
        return pickler.reducer_override(self)


def send() -> tuple[int, list[str]]:
    """Returns the bytes that are now on the host, and sentences on what stays."""
    gc.collect()
    with _lock, walking() as walker:
        census, staying = Census(walker), collections.Counter[str]()
        users, storages = collections.defaultdict(list), {}
        here = [each for each in census.tensors if is_on_gpu(each) and type(each) is not _Away]
        for tensor in here:
            for storage in storages_of(tensor):
                storages[storage._cdata] = storage
                users[storage._cdata].append(tensor)
        of_threads, is_exported = dict(_of_threads(walker)), census.exported()
        has_graphs = bool(census.cuda_graphs())
        for device in {each.device for each in storages.values()}:
            torch.cuda.synchronize(device)
        for key, storage in storages.items():
            if not storage.nbytes():
                continue
            if has_graphs:
                reason = "a CUDA graph may have recorded its address"
            elif key in of_threads:
                reason = f"the thread {of_threads[key]!r} could use it"
            elif (
                not storage.resizable()
                or is_exported(storage)
                or census.has_unseen_holder(storage, users[key])
            ):
                reason = "native code or another library has its address"
            elif not _send_one(storage, users[key]):
                reason = "the host has no room for it"
            else:
                continue
            staying[reason] += storage.nbytes()
        # A wrapper's operators reach the tensors inside it without asking them.
        _guard([each for each in here if not storages_of(each)])
        # A backward pass may begin at a tensor on the host.
        above = census.nodes_above([t for t in census.tensors if type(t) is _Away])
        _guard([each for each in census.tensors if id(node_of(each)) in above])
        nbytes = sum(each.nbytes() for each in _copies.values())
    torch.cuda.empty_cache()
    return nbytes, [
        f"{format_bytes(size)} stays on the GPU, since {reason}"
        for reason, size in staying.most_common()
    ]


def _send_one(storage: Any, users: list[Any]) -> bool:
    try:
        memory.require(storage.nbytes())
        copy = _torch.UntypedStorage(storage.nbytes(), device="cpu")
    except (MemoryError, RuntimeError):
        return False
    copy.copy_(storage)
    _guard(users)
    _copies[storage] = copy
    storage.resize_(0)
    return True


def _guard(tensors: list[Any]) -> None:
    for each in tensors:
        if type(each) is not _Away:
            _guarded.append((weakref.ref(each), type(each)))
            remains.set_class(each, _Away)


def bring_back() -> None:
    with _lock, walking():
        for storage in list(_copies):
            # No room raises here, and leaves the copy where it is.
            storage.resize_(_copies[storage].nbytes())
            storage.copy_(_copies[storage])
            del _copies[storage]
        while _guarded:
            reference, cls = _guarded[-1]
            if type(tensor := reference()) is _Away:
                remains.set_class(tensor, cls)
            _guarded.pop()


def _of_threads(walker: Walker) -> Iterator[tuple[int, str]]:
    """The storages that other threads reach, through their variables and their code's globals."""

    def parts(value: Any) -> list[Any]:
        if type(value) is types.FunctionType:
            return [*walker.parts(value), *_globals_of(value.__code__, value.__globals__)]
        is_librarys = walker.kind(value) is Kind.CLASS and not names.is_users_class(value)
        return [] if is_librarys else walker.parts(value)

    for name, frames in names.other_threads():
        starts = [value for each in frames for value in inspection.variables(each).values()]
        starts += (value for each in frames for value in _globals_of(each.f_code, each.f_globals))
        for each in reach(starts, parts):
            if walker.kind(each) is Kind.TENSOR:
                yield from ((storage._cdata, name) for storage in storages_of(each))


def _globals_of(code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
    """The user's globals that the code mentions, also as attributes of the user's modules."""

    def inner(each: types.CodeType) -> list[Any]:
        return [constant for constant in each.co_consts if type(constant) is types.CodeType]

    if namespace is not origins.main() and not origins.is_users(namespace):
        return []
    mentioned = {name for each in reach([code], inner) for name in each.co_names}

    def members(scope: Any) -> list[Any]:
        if type(scope) is types.ModuleType and origins.is_users(vars(scope)):
            return [vars(scope).get(name) for name in mentioned]
        return []

    return list(reach([namespace.get(name) for name in mentioned], members))
