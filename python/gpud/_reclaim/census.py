"""Finds every tensor of this process, with its storages and what autograd's graphs have saved."""

from __future__ import annotations

import collections
import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpud._memory import inspection
from gpud._memory.storages import SPARSE_PARTS, Torch
from gpud._reclaim.walk import Kind, Walker, reach

_torch: Any = torch
#: Tensors are read through their C base class, since a subclass may override anything.
BASE: Any = torch.Tensor.__base__
_INTERFACE = "__cuda_array_interface__"


@contextlib.contextmanager
def walking() -> Iterator[Walker]:
    reader = Torch()
    # Under inference mode autograd would attach no node.
    with torch.inference_mode(False), reader.unobserved():
        yield Walker(reader)


def storages_of(tensor: Any) -> list[Any]:
    """Empty for a tensor that has no memory of its own, such as a wrapper around others."""
    with contextlib.suppress(RuntimeError):
        parts = SPARSE_PARTS.get(str(BASE.layout.__get__(tensor)))
        dense = [getattr(BASE, part)(tensor) for part in parts] if parts else [tensor]
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        found = map(BASE.untyped_storage, dense)
        return [
            each
            for each in found
            if each.device.type != "meta" and (not is_wrapper or each.data_ptr())
        ]
    return []


def base_of(tensor: Any) -> Any:
    return BASE._base.__get__(tensor)


def is_on_gpu(tensor: Any) -> bool:
    return bool(BASE.is_cuda.__get__(tensor))


def node_of(tensor: Any) -> Any:
    # A view that was changed in place can refuse to give it.
    with contextlib.suppress(RuntimeError):
        return BASE.grad_fn.__get__(tensor)
    return None


def use_count(tensor: Any) -> int | None:
    """How many references native code has, with one for Python. None if torch does not say."""
    return BASE._use_count(tensor) if hasattr(BASE, "_use_count") else None


class Census:
    def __init__(self, walker: Walker) -> None:
        self._walker = walker
        by_class = collections.defaultdict(list)
        for each in gc.get_objects():
            by_class[id(type(each))].append(each)
        # An old torch lets native code own the Python object, and warns if that outlives its owner.
        self._alike = [v for v in by_class.values() if type(v[0]) is not torch.UntypedStorage]
        del by_class
        for tensor in self.instances(lambda cls: issubclass(cls, torch.Tensor)):
            BASE._fix_weakref(tensor)
        #: By the id of a tensor or node: the tensors and nodes that hold it in native code.
        self.holders: dict[int, list[Any]] = collections.defaultdict(list)
        starts = self.instances(lambda cls: issubclass(cls, (torch.Tensor, torch.jit.ScriptModule)))
        #: The nodes too, whose Python objects would otherwise come and go, and their ids with them.
        self._found = list(reach(starts, self._held_natively))
        self.tensors = [each for each in self._found if walker.kind(each) is Kind.TENSOR]

    def instances(self, is_wanted: Callable[[type], bool]) -> list[Any]:
        return [each for alike in self._alike if is_wanted(type(alike[0])) for each in alike]

    def _held_natively(self, value: Any) -> list[Any]:
        walker = self._walker
        held = walker.native_parts(value)
        if walker.kind(value) is Kind.TENSOR:
            held.append(base_of(value))
        found = [each for each in held if walker.kind(each) in (Kind.TENSOR, Kind.NODE)]
        for each in found:
            self.holders[id(each)].append(value)
        return found

    def nodes_above(self, tensors: list[Any]) -> set[int]:
        """The ids of the nodes from which a backward pass would come to these tensors."""

        def nodes(value: object) -> list[Any]:
            found = self.holders.get(id(value), ())
            return [each for each in found if self._walker.kind(each) is Kind.NODE]

        return set(map(id, reach([each for t in tensors for each in nodes(t)], nodes)))

    def saved_above(self, tensors: list[Any]) -> list[Any]:
        """The tensors that those nodes hold."""
        above = self.nodes_above(tensors)
        return [t for t in self.tensors if above.intersection(map(id, self.holders.get(id(t), ())))]

    def cuda_graphs(self) -> list[Any]:
        return self.instances(lambda cls: issubclass(cls, torch.cuda.CUDAGraph))

    def exported(self) -> Callable[[Any], bool]:
        """Tells whether an array of another library, such as CuPy, points into a storage."""

        def is_array(cls: type) -> bool:
            has_one = any(_INTERFACE in inspection.members(each) for each in inspection.bases(cls))
            return has_one and not issubclass(cls, torch.Tensor)

        addresses = set()
        for array in self.instances(is_array):
            with contextlib.suppress(Exception):
                addresses.add(getattr(array, _INTERFACE)["data"][0])
        return lambda storage: any(
            0 <= a - storage.data_ptr() < storage.nbytes() for a in addresses
        )

    def has_unseen_holder(self, storage: Any, users: list[Any]) -> bool:
        """Whether native code holds the storage or these, its tensors, as after a DLPack export."""
        # The storage's Python object counts as one.
        if _torch._C._storage_Use_Count(storage._cdata) > len(users) + 1:
            return True
        return any((use_count(t) or 1) > len(self.holders.get(id(t), ())) + 1 for t in users)
