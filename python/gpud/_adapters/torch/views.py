"""Finds the memory of a tensor in a worker, and notices writes to the copy that a client holds.

A version counter misses writes through `.data` and `.numpy()`, and a checksum before every call is
too slow. So the copy's storage is flagged as copy-on-write, with no other owner. torch then clears
the flag, and copies nothing, as soon as anything asks for a pointer to write to.

A large result is mapped, and only torch's own memory takes the flag. There the kernel says whether
a page has been written, and the memfd still has the bytes that arrived.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from gpud._adapters import watches
from gpud._adapters.layouts import Layout
from gpud._adapters.torch import crossing, marks, tensors
from gpud._system import memory, writes

_torch: Any = torch
_C: Any = torch._C
_is_flagged = getattr(_C, "_is_cow_tensor", lambda tensor: False)
#: Unlike `data_ptr`, it does not count as asking to write.
_address = getattr(_C, "_data_address", lambda tensor: tensor.untyped_storage().data_ptr())
#: The layout of a tensor that is more than a view of one storage.
_OPAQUE = ()
#: After this many calls a mapping's writes are tracked. It is cheaper to ask, but slows reads.
_LOOKS = 8


def _is_plain(tensor: Any) -> bool:
    return tensors.is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _place(tensor: Any) -> tuple[Any, Any]:
    layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return tensor.untyped_storage(), layout


def locate(tensor: Any) -> tuple[object, Any] | None:
    """What owns a tensor's memory, and where the tensor lies in it."""
    if not issubclass(type(tensor), torch.Tensor):
        return None
    with _C.DisableTorchFunction():
        try:
            if _is_plain(tensor):
                return _place(tensor)
            while hasattr(tensor, "__tensor_flatten__"):
                tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
            if tensor.layout != torch.strided:
                tensor = tensor._values() if tensor.is_sparse else tensor.values()
            return tensor.untyped_storage(), _OPAQUE
        except (RuntimeError, IndexError):  # it has no storage
            return tensor, _OPAQUE


def view(storage: Any, layout: Any) -> Any:
    """The tensor that `locate` described, if that is enough to write to it."""
    if layout == _OPAQUE:
        return None
    dtype, *place = layout
    return _torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)


def layout_of(tensor: Any) -> Layout | None:
    if not issubclass(type(tensor), torch.Tensor):
        return None
    with _C.DisableTorchFunction():
        try:
            if not (_is_plain(tensor) and tensor.numel() and (address := _address(tensor))):
                return None
        except RuntimeError:  # it has no storage, as inside `torch.func`
            return None
        size = tensor.element_size()
        strides = tuple(each * size for each in tensor.stride())
        return Layout(address + tensor.storage_offset() * size, tuple(tensor.shape), strides, size)


def gpu_of(tensor: Any) -> str | None:
    with _C.DisableTorchFunction():
        return marks.gpu_of(tensor) if tensor.is_cpu else str(tensor.device)


def is_bare(tensor: Any) -> bool:
    """Whether `lay` makes all of it."""
    with _C.DisableTorchFunction():
        if marks.plain_class(tensor) is not torch.Tensor or tensor.requires_grad:
            return False
        return not tensor.__dict__ and tensor.grad is None


def form_of(tensor: Any) -> tuple[Any, bool]:
    with _C.DisableTorchFunction():
        return tensor.dtype, tensor._base is not None


def lay(base: Any, layout: Layout, form: tuple[Any, bool]) -> Any:
    """A tensor at these addresses, which are among those of a tensor or a numpy array."""
    (dtype, is_view), size = form, layout.itemsize
    if any(each < 0 or each % size for each in layout.strides):
        return None
    place = layout.shape, tuple(each // size for each in layout.strides)
    with _C.DisableTorchFunction():
        if not isinstance(base, torch.Tensor):
            start, end = layout.bounds()
            if not base.flags.writeable:
                return None
            raw = torch.frombuffer(memory.view(start, end - start, base), dtype=torch.uint8)
            return view(raw.untyped_storage(), (dtype, 0, *place))
        offset, rest = divmod(layout.start - _address(base), size)
        if rest:
            return None
        if dtype != base.dtype:
            made = view(base.untyped_storage(), (dtype, offset, *place))
        else:
            # It shares the base's count of writes, and only a view is part of the base's graph.
            made = (base.detach() if base.requires_grad else base).as_strided(*place, offset)
            made = made if is_view else made.detach()
    return marks.mark(made, marks.gpu_of(base))


def host_bytes(tensor: Any) -> Any:
    """All of its storage as a numpy array. None if that is on a GPU."""
    with _C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        whole = view(storage, (torch.uint8, 0, (storage.nbytes(),), (1,)))
        return whole.numpy() if whole.is_cpu else None


def move_onto(tensor: Any, other: Any) -> Any:
    """Gives a tensor the other's memory. It keeps its class and attributes."""
    with _C.DisableTorchFunction():
        # Not the other itself, which may have been made in inference mode.
        tensor.data = view(*_place(other))
    return tensor


def have_same_fields(one: Any, other: Any) -> bool:
    with _C.DisableTorchFunction():
        return (one.requires_grad, vars(one).keys()) == (other.requires_grad, vars(other).keys())


def have_same_values(one: Any, other: Any) -> bool:
    """By their bytes, and where they are."""
    with _C.DisableTorchFunction():
        if (one.device, one.dtype, one.shape) != (other.device, other.dtype, other.shape):
            return False
        flat = (each.detach().contiguous().view(-1) for each in (one, other))
        return torch.equal(*(each.as_strided(each.shape, (1,)).view(torch.uint8) for each in flat))


def checksum(tensor: Any) -> int:
    with _C.DisableTorchFunction():
        dense = tensor.detach().cpu().contiguous()
        return writes.checksum(_bytes(dense, dense.nbytes)) if dense.nbytes else 0


def _bytes(owner: Any, nbytes: int) -> memoryview:
    return memory.view(owner.data_ptr(), nbytes, owner)


def sendable(tensor: Any) -> Any:
    return tensor.detach()


class _Memory:
    """One storage of a result. Tied weights share it, and so share its flag."""

    def __init__(self, storage: Any) -> None:
        self.original = None if storage.resizable() else _original(storage)
        self.storage = storage if storage.resizable() or self.original else storage.clone()
        self.watches: weakref.WeakSet[_Watch] = weakref.WeakSet()

    def has_aliases(self) -> bool:
        return bool(_C._storage_Use_Count(self.storage._cdata) > len(self.watches) + 1)

    def flag(self, tensor: Any) -> None:
        with _C.DisableTorchFunction(), contextlib.suppress(AttributeError, RuntimeError):
            _torch._lazy_clone(tensor.detach())


def _original(storage: Any) -> memoryview | None:
    found = writes.originals.get(address := storage.data_ptr())
    is_whole = found is not None and len(found) == storage.nbytes()
    return found if is_whole and writes.is_as_mapped(address, storage.nbytes()) else None


class _Watch(watches.Watch):
    def __init__(self, tensor: Any, shared: _Memory) -> None:
        self._tensor, self._memory = weakref.ref(tensor), shared
        shared.watches.add(self)
        self._form = _form(tensor)
        self._begin(tensor)

    def _begin(self, tensor: Any) -> None:
        self.checksum = checksum(tensor)
        self._now: int | None = self.checksum

    def has_changed(self, value: Any) -> bool:
        if self.is_rebuilt(value):
            return True
        if not _is_flagged(value):
            if self._memory.has_aliases():
                # An array on this memory writes without asking torch.
                self._now = checksum(value)
            else:
                for each in self._memory.watches:
                    if (tensor := each._tensor()) is not None:
                        each._now = checksum(tensor)
                self._memory.flag(value)
        return self._now != self.checksum

    def is_rebuilt(self, value: Any) -> bool:
        return _form(value) != self._form

    def has_aliases(self, value: Any) -> bool:
        return self._memory.has_aliases()

    def reset(self, value: Any) -> None:
        self.checksum, self._form = self._now, _form(value)

    def probe(self, value: Any) -> watches.Probe:
        return _read_all, value, (self._now == self.checksum, *self._form[1:])


class _MappedWatch(_Watch):
    """It reads none of the tensor until a page of its storage has been written."""

    def _begin(self, tensor: Any) -> None:
        self._layout, self._now = _place(tensor)[1], None
        self._stamp: object = None
        self._looks = 0

    def has_changed(self, value: Any) -> bool:
        if self.is_rebuilt(value):
            return True
        storage, original = self._memory.storage, self._memory.original
        if self._stamp is None and _original(storage) is original:
            self._looks += 1
            if self._looks >= _LOOKS and writes.are_tracked():
                self._stamp = writes.stamp(_bytes(storage, storage.nbytes()))
        elif (stamp := writes.stamp(_bytes(storage, storage.nbytes()))) != self._stamp:
            if self.checksum is None:
                arrived = torch.frombuffer(original, dtype=torch.uint8).untyped_storage()
                self.checksum = checksum(view(arrived, self._layout))
            self._stamp, self._now = stamp, checksum(value)
        return self._now != self.checksum

    probe = watches.Watch.probe


def _form(tensor: Any) -> tuple[Any, ...]:
    with _C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata, tensor.size(), tensor.stride()


def _read_all(held: list[Any]) -> list[Any]:
    with _C.DisableTorchFunction():
        readers = _is_flagged, _torch.Tensor.size, _torch.Tensor.stride
        return list(zip(*(map(read, held) for read in readers), strict=True))


def watch(arrived: Sequence[Any]) -> list[watches.Watch | None]:
    """Watches the tensors of one result, before the user has them."""
    memories: dict[int, tuple[Any, _Memory]] = {}
    found: list[watches.Watch | None] = []
    with _C.DisableTorchFunction():
        for tensor in arrived:
            if not _is_plain(tensor):
                found.append(watches.plain(tensor))
                continue
            storage, layout = _place(tensor)
            if id(storage) not in memories:
                memories[id(storage)] = storage, _Memory(storage)
            shared = memories[id(storage)][1]
            if shared.storage is not storage:
                tensor.data = view(shared.storage, layout)
            found.append((_MappedWatch if shared.original else _Watch)(tensor, shared))
        for tensor, each in zip(arrived, found, strict=True):
            if type(each) is _Watch:
                each._memory.flag(tensor)
            if tensor.requires_grad and tensor.is_leaf:
                # Its gradient would stay with this copy.
                tensor.register_hook(crossing.refuse)
    return found
