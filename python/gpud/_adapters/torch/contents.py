"""Watches and overwrites the values of tensors, and tells models from data."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
import sys
import zlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from gpud._adapters import mapped_files
from gpud._adapters.contents import SMALL_BYTES, Contents
from gpud._adapters.protocols import gpus_of_receiver
from gpud._adapters.torch import (
    backing,
    crossing,
    gradients,
    marks,
    moves,
    outdated,
    tensors,
    traits,
)
from gpud._system import memory, writes

_torch: Any = torch

#: The field that names a tensor's GPU. It is no valid attribute, so it hides none.
_PLACE = "its device"
#: A GPU sums the rows and columns of a larger tensor's words, laid out this wide.
_WIDTH, _ROWS = 4096, 512
_CPU = torch.device("cpu")
_MODELS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
#: By dtype, its name. torch cannot copy some of the others, such as `uint4`.
_PLAIN_DTYPES = {
    getattr(torch, name): name
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
}
#: What shows any change to a small tensor but one to its bytes, its strides or its gradient. Hooks
#: and `grad_dtype` do nothing until it needs a gradient or has one, and they are seen then.
_outline = operator.attrgetter(
    *("_version", "requires_grad", "__class__", "shape", "dtype"),
    *(["names"] if hasattr(torch.Tensor, "names") else []),
)
_gradient = operator.attrgetter("grad")
#: By size, an integer type.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_model(obj: Any) -> bool:
    if issubclass(type(obj), torch.Tensor):
        with _torch._C.DisableTorchFunction():
            return isinstance(obj, torch.nn.Parameter) or bool(obj.requires_grad and obj.is_leaf)
    return issubclass(type(obj), _MODELS) or type(obj).__name__ == "GradScaler"


@contextlib.contextmanager
def _writing(target: Any) -> Iterator[None]:
    with (
        _torch._C.DisableTorchFunction(),
        torch.inference_mode(target.is_inference()),
        torch.no_grad(),
    ):
        yield


def _span(tensor: Any) -> Any:
    """The bytes from a tensor's first element to its last, as a tensor."""
    size = tensor.element_size()
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    start, length = tensor.storage_offset() * size, tensors.extent(tensor) * size
    return raw.set_(tensor.untyped_storage(), start, (length,), (1,))


def _has_lost_memory(tensor: Any) -> bool:
    """FSDP frees a tensor's memory by resizing its storage. To read it then would crash."""
    end = (tensor.storage_offset() + tensors.extent(tensor)) * tensor.element_size()
    return bool(tensor.numel() and end > tensor.untyped_storage().nbytes())


def _device_name(tensor: Any) -> str:
    return str(tensor.device)


def _stamp_on_device(tensor: Any) -> object:
    """Summed there, since copying it to the host before and after each call would be slow."""
    raw = _span(tensor)
    head = min(len(raw), -raw.storage_offset() % 4)
    end = len(raw) - (len(raw) - head) % (4 * _WIDTH)
    parts = [raw[:head], raw[end:]]
    # Wide sums cannot wrap around. Each needs a wide copy of its rows, so take a few at a time.
    for rows in raw[head:end].view(torch.int32).view(-1, _WIDTH).split(_ROWS) if end > head else ():
        wide = rows.long()
        parts += [wide.sum(axis).view(torch.uint8) for axis in (0, 1)]
    summed = torch.cat(parts).cpu()
    return writes.stamp(memory.view(summed.data_ptr(), len(summed), summed), False)


def _bytes_of_elements(tensor: Any) -> Any:
    flat = (
        traits.unnamed(tensor.detach()).resolve_conj().resolve_neg().cpu().reshape(-1).contiguous()
    )
    return flat.view(torch.uint8).view(len(flat), tensor.element_size())


def _bits(tensor: Any) -> Any:
    """The same memory as integers, so that NaN equals itself. The last axis has each element's."""
    data = traits.unnamed(tensor.detach()).unsqueeze(-1)
    return data.view(_BITS[min(data.element_size(), 8)])


def _has_plain_bits(tensor: Any) -> bool:
    if not tensors.is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    is_expanded = any(size > 1 and not step for size, step in steps)
    return bool(tensor.numel()) and not (is_expanded or _has_lost_memory(tensor))


def _as_numpy(numpy: Any, tensor: Any) -> Any:
    """`Tensor.numpy` would keep its storage from being resized for good."""
    size = tensor.element_size()
    held = memory.view(tensor.data_ptr(), tensors.extent(tensor) * size, tensor)
    dtype = "?" if tensor.dtype == torch.bool else f"u{size}"
    return numpy.ndarray(tensor.shape, dtype, held, 0, [step * size for step in tensor.stride()])


def _are_alike(*some: Any) -> bool:
    return all(map(tensors.is_dense, some)) and len({(t.shape, t.dtype) for t in some}) == 1


@functools.cache
def _plain_keys() -> tuple[int, ...]:
    """The dispatch keys of a dense tensor on the host, in and out of inference mode.

    Any other layout or device has others, as has a conjugate view or a wrapper of `torch.func`.
    """
    try:
        of_set, key = _torch._C.DispatchKeySet, _torch._C.DispatchKey
        inference = of_set(key.CPU) | of_set(key.AutocastCPU)
        usual = inference | of_set(key.ADInplaceOrView) | of_set(key.AutogradCPU)
        return usual.raw_repr(), inference.raw_repr()
    except AttributeError:  # this torch names them otherwise, so every tensor goes the long way
        return ()


def _may_be_mapped(storage: Any, address: int) -> bool:
    # A loader's processes send each batch in shared memory, which has no name.
    is_batch = storage.is_shared() and not storage.filename
    return not is_batch and mapped_files.may_be_a_files(address)


class Tensors(Contents):
    places = (_PLACE,)
    library = "torch"
    plain_fields: ClassVar[dict[str, Any]] = {_PLACE: None, "requires_grad": False, "grad": None}

    def as_plain(self, obj: Any) -> tuple[Any, int, int] | None:
        if type(obj) is not torch.Tensor or obj.__dict__ or crossing.is_tracing():
            return None
        with _torch._C.DisableTorchFunction():
            if not (keys := _plain_keys()) or _torch._C._dispatch_keys(obj).raw_repr() not in keys:
                return None
            if obj.requires_grad or (dtype := _PLAIN_DTYPES.get(obj.dtype)) is None:
                return None
            if obj.grad is not None or not obj.is_contiguous() or not (nbytes := obj.nbytes):
                return None
            if not traits.are_usual(obj) or traits.was_shared_here(obj):
                return None
            address, storage = obj.data_ptr(), obj.untyped_storage()
            # `_has_lost_memory`, for a contiguous one.
            if address + nbytes > storage.data_ptr() + storage.nbytes():
                return None
            if not storage.resizable() and _may_be_mapped(storage, address):
                return None
            return (dtype, tuple(obj.shape), obj.stride()), address, nbytes

    def fields_of_plain(self, obj: Any) -> dict[str, Any]:
        with _torch._C.DisableTorchFunction():
            is_shared = obj.untyped_storage().is_shared()
        return self.plain_fields | ({traits.SHARED: True} if is_shared else {})

    def blank(self, layout: Any) -> tuple[Any, int]:
        dtype, shape, stride = layout
        # A mode that a call has left on could make one that has no memory.
        with _torch._C.DisableTorchFunction(), _torch._C._DisableTorchDispatch():
            made = torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device=_CPU)
            return made, made.data_ptr()

    def from_bytes(self, layout: Any, data: bytes) -> Any:
        dtype, shape, stride = layout
        with _torch._C.DisableTorchFunction():
            flat = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))
            return flat.as_strided(shape, stride).clone()

    def form(self, obj: Any) -> tuple[object, bool]:
        with _torch._C.DisableTorchFunction():
            try:
                version = None if obj.is_inference() else obj._version
                form = version, moves.layout_of(obj), [obj.data_ptr()]
                is_bare = not (obj.requires_grad or obj.__dict__) and obj.grad is None
                is_bare = is_bare and traits.are_usual(obj)
            except RuntimeError:  # it has been swapped for another kind of tensor
                return None, False
            return form, is_bare and type(obj) is torch.Tensor

    def is_in_a_file(self, obj: Any) -> bool:
        with _torch._C.DisableTorchFunction():
            if not (tensors.is_dense(obj) and obj.is_cpu and obj.numel()) or marks.gpu_of(obj):
                return False
            return not obj.untyped_storage().resizable() and mapped_files.has(obj.data_ptr())

    def stamp(self, obj: Any) -> object:
        with _torch._C.DisableTorchFunction():
            if _torch.nn.parameter.is_lazy(obj):
                return ()
            if not tensors.is_dense(obj):
                return None
            # The version also shows a write of the same values, such as a reset of the weights.
            version = None if obj.is_inference() else obj._version
            if _has_lost_memory(obj):
                values = None
            elif not obj.is_cpu:
                values = _stamp_on_device(obj)
            else:
                is_gapless = obj.is_contiguous() or tensors.extent(obj) <= obj.numel()
                dense = obj if is_gapless else traits.unnamed(obj.detach()).contiguous()
                nbytes = obj.nbytes if obj.is_contiguous() else _span(dense).numel()
                values = writes.stamp(memory.view(dense.data_ptr(), nbytes, dense), is_gapless)
            return version, moves.layout_of(obj), values

    def are_alike(self, stamp: Any, other: Any) -> bool:
        # Views of one tensor have one version.
        return bool(
            stamp[1:] == other[1:] if type(stamp) is type(other) is tuple else stamp == other
        )

    def move_between(self, before: Any, now: Any) -> Any:
        if not (type(before) is type(now) is tuple and before and now):
            return None
        return moves.move_between(before[1], now[1], is_written=before[0] != now[0])

    def converts(self, how: Any) -> bool:
        return how is not None and how.old.dtype != how.new.dtype

    def move(self, target: Any, how: Any) -> None:
        with _writing(target):
            if tensors.is_dense(target):
                moves.move(target, how)

    def is_small(self, obj: Any) -> bool:
        with _torch._C.DisableTorchFunction():
            is_plain = tensors.is_dense(obj) and not obj.is_inference() and not obj.requires_grad
            is_bare = is_plain and not (obj.__dict__ or _has_lost_memory(obj)) and obj.grad is None
            return bool(is_bare and tensors.extent(obj) * obj.element_size() <= SMALL_BYTES)

    def stamp_many(self, small: list[Any], notes: list[Any]) -> object:
        with _torch._C.DisableTorchFunction():
            outline: Any = list(map(_outline, small)), list(map(_torch.Tensor.data_ptr, small))
            outline += (list(map(_torch.Tensor.stride, small)),)
            if not notes:
                spans = sorted(map(backing.discount, map(_span, small)), key=_device_name)
                notes += outline, [list(g) for _, g in itertools.groupby(spans, _device_name)]
            if outline != notes[0] or any(map(vars, small)):
                return object()
            if any(map(operator.is_not, map(_gradient, small), itertools.repeat(None))):
                return object()
            joined = [torch.cat(spans).cpu() for spans in notes[1]]
            return [zlib.crc32(memory.view(each.data_ptr(), len(each), each)) for each in joined]

    def outline(self, obj: Any) -> tuple[Any, ...]:
        with _torch._C.DisableTorchFunction():
            if not tensors.is_dense(obj) or obj.is_inference():
                return 0, type(obj)
            grad = obj.grad if obj.is_leaf else None
            return obj._version, obj.data_ptr(), obj.requires_grad, id(grad), traits.hook_ids(obj)

    def writes(self, obj: Any) -> int:
        with _torch._C.DisableTorchFunction():
            return obj._version if tensors.is_dense(obj) and not obj.is_inference() else 0

    def fields(self, obj: Any) -> dict[str, Any]:
        with _torch._C.DisableTorchFunction():
            place = str(obj.device) if obj.is_cuda else marks.gpu_of(obj)
            found: dict[str, Any] = {_PLACE: place}
            found |= traits.read(obj)
            # A view that autograd has given up on raises.
            with contextlib.suppress(RuntimeError):
                if obj.is_leaf:
                    found["requires_grad"] = obj.requires_grad
                if obj.is_leaf or obj.retains_grad:
                    found["grad"] = gradients.own(obj.grad)
            if obj.__dict__ and isinstance(state := marks.plain_state(obj), dict):
                found |= {name: each for name, each in state.items() if name in obj.__dict__}
            return found

    def set_field(self, obj: Any, name: str, value: Any) -> None:
        with _torch._C.DisableTorchFunction():
            if name == _PLACE and gpus_of_receiver() is None:
                marks.mark(obj, value)
            elif name == _PLACE:
                obj.data = obj.data.to(tensors.own_device(value) or "cpu")
            elif name == "grad" and value is not None:
                obj.grad = value.to(obj.device)
            elif name in traits.NAMES:
                traits.assign(obj, name, value)
            else:
                setattr(obj, name, value)

    def remove_field(self, obj: Any, name: str) -> None:
        traits.reset(obj, name) if name in traits.NAMES else super().remove_field(obj, name)

    def is_hooks(self, name: str) -> bool:
        return name in traits.HOOKS

    def hook_ids(self, obj: Any) -> tuple[object, ...]:
        with _torch._C.DisableTorchFunction():
            return traits.hook_ids(obj)

    def has_gradient(self, obj: Any) -> bool:
        with _torch._C.DisableTorchFunction():
            return obj.is_leaf and obj.grad is not None

    def hold_gradient(self, obj: Any) -> Any:
        return gradients.Hold(obj)

    def set_outdated(self, obj: Any, is_outdated: bool) -> None:
        if is_outdated:
            outdated.note(obj)
        else:
            outdated.forget(id(obj))

    def clear_gradient(self, obj: Any, how: str) -> None:
        if how == "removed":
            obj.grad = None
        elif obj.grad is not None:
            with _writing(obj.grad):
                obj.grad.zero_()

    def values(self, obj: Any) -> Any:
        with _torch._C.DisableTorchFunction():
            return marks.mark(traits.unnamed(obj.detach()), marks.gpu_of(obj))

    def overwrite(self, target: Any, values: Any) -> None:
        if _torch.nn.parameter.is_lazy(target):
            target.materialize(values.shape, target.device, values.dtype)
        with _writing(target):
            if marks.wraps(target):
                target.copy_(values)
            elif _are_alike(target, values):
                # An expanded tensor has each element several times.
                first = tuple(slice(None if step else 1) for step in target.stride())
                traits.unnamed(target)[first].copy_(values[first])
            elif target.is_meta:
                _torch.utils.swap_tensors(target, type(target)(values))
            else:
                target.data = values.to(target.device)

    def alias(self, obj: Any) -> Any:
        with _torch._C.DisableTorchFunction():
            can_move = tensors.is_dense(obj) and obj.is_cpu
            return backing.discount(obj.detach()) if can_move else None

    def have_same_values(self, one: Any, other: Any) -> bool:
        with _torch._C.DisableTorchFunction():
            are_alike = _are_alike(one, other)
            return are_alike and torch.equal(_bytes_of_elements(one), _bytes_of_elements(other))

    def is_conversion(self, old: Any, new: Any) -> bool:
        with _torch._C.DisableTorchFunction():
            if not (isinstance(new, torch.Tensor) and all(map(tensors.is_dense, (old, new)))):
                return False
            return old.shape == new.shape and (old.device, old.dtype) != (new.device, new.dtype)

    def copy(self, obj: Any) -> Any:
        with _torch._C.DisableTorchFunction(), _torch._C._DisableTorchDispatch():
            if not _has_plain_bits(obj):
                return None
            if not (obj.is_cpu and obj.is_contiguous()):
                return _bits(obj).clone().view(obj.dtype).squeeze(-1)
            # `clone` would start threads.
            made = torch.empty(obj.shape, dtype=obj.dtype, device=_CPU)
            ctypes.memmove(made.data_ptr(), obj.data_ptr(), obj.nbytes)
            return made

    def written(self, before: Any, after: Any) -> Any:
        with _torch._C.DisableTorchFunction():
            if not (_are_alike(before, after) and all(map(_has_plain_bits, (before, after)))):
                return None
            mask = _bits(before) != _bits(after).to(before.device)
            return mask if mask.shape[-1] == 1 else mask.any(-1, keepdim=True).expand_as(mask)

    def agree_at(self, mask: Any, one: Any, other: Any) -> bool:
        return (own := self.written(one, other)) is not None and not (own & mask).any()

    def overwrite_at(self, mask: Any, target: Any, values: Any) -> None:
        with _writing(target):
            old, new = _bits(target), _bits(values).to(target.device)
            if not target.is_cpu or (numpy := sys.modules.get("numpy")) is None:
                old[mask] = new[mask]
                return
            # numpy takes a quarter of the time.
            old, new, mask = (_as_numpy(numpy, each) for each in (old, new, mask))
            numpy.copyto(old, new, where=mask)
            if not target.is_inference():
                _torch.autograd.graph.increment_version(target)


CONTENTS = Tensors()
