"""Pickles tensors as buffers, for another process or for a snapshot.

torch's own pickling sends a slice's whole storage, copies it twice, drops `.grad`, and puts the
tensor back on its GPU in the receiver, which gives the notebook a CUDA context. Here a worker puts
it on a GPU of its own, and a client keeps it on the host with a mark.

Another process gets a detached copy of the bytes that the tensor covers. A snapshot keeps whole
storages, and whether the tensor had a graph.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
from typing import Any, cast

import torch

from gpud._adapters import Recipe, mapped_files, overlaps, same
from gpud._adapters.protocols import Pickler, Snapshot, gpus_of_receiver
from gpud._adapters.torch import crossing, gradients, graphs, marks, mixing, traits
from gpud._system import memory

# torch's stubs leave most of its low-level constructors untyped, and differ between releases.
_torch: Any = torch

#: A strided view is sent with its gaps, unless it is mostly gaps and spans more bytes than this.
_SMALL_BYTES = 64 << 10
#: Keys in the pickler's scratch: the stretches sent of each storage, and those to send whole.
_STRETCHES, _SHARED, _COMMON = "stretches", "shared", "common"
_GENERATOR_STATE = tuple(torch.default_generator.get_state().shape)

#: Until a model has been fetched, a marked weight here is one that the user's own code has moved.
_has_fetched_weights = False


def reduce(obj: Any, pickler: Pickler) -> Any:
    snapshot = pickler.snapshot
    if isinstance(obj, torch.TypedStorage):
        return _typed_storage, (obj._untyped_storage, obj.dtype)
    if isinstance(obj, torch.UntypedStorage) and obj.device.type != "meta":
        if snapshot:
            return same, (snapshot.store(obj),)
        return _span(obj, 0, obj.nbytes(), None, pickler)[1].reduced
    if not isinstance(obj, torch.Tensor):
        return NotImplemented
    if pickler.keep_devices and not snapshot:
        crossing.check_untraced(obj)
    wraps, is_lazy = marks.wraps(obj), _torch.nn.parameter.is_lazy(obj)
    if snapshot and is_lazy:
        return type(obj), (obj.requires_grad, obj.device, obj.dtype)
    if snapshot and wraps:
        # A wrapper rebuilds itself, and the tensors inside it pass through `reduce` in turn.
        return cast(Any, obj).__reduce_ex__(2)
    if snapshot and (gpu := marks.gpu_of(obj)):
        # This worker is itself a client, and got the tensor from one of its own learners.
        return marks.mark, (marks.plain(obj), gpu)
    # Any subclass that does not wrap other tensors is read as a plain tensor.
    with contextlib.nullcontext() if wraps else _torch._C.DisableTorchFunction():
        # In a snapshot, the storage knows its device.
        gpu = None if snapshot else str(obj.device) if obj.is_cuda else marks.gpu_of(obj)
        if is_lazy:
            arguments = type(obj), obj.requires_grad, obj.dtype, gpu
            return (_lazy, arguments) if gpu else NotImplemented
        try:
            is_leaf, requires_grad = obj.is_leaf, obj.requires_grad
            grad = gradients.own(obj.grad) if is_leaf or obj.retains_grad else None
        except RuntimeError:  # a view that autograd has given up on, since its base has changed
            is_leaf, requires_grad, grad = True, False, None
        cls = None if wraps else marks.plain_class(obj)
        if snapshot and not is_leaf:
            made = _without_graph(obj, snapshot, pickler)
        else:
            made = _tensor, (_body(obj, gpu, pickler), cls, requires_grad and is_leaf, gpu)
        if requires_grad and not snapshot:
            crossing.note_sent(obj)
            made = made if is_leaf else (crossing.computed, (Recipe(*made),))
        state = None if wraps else marks.plain_state(obj)
        others = {} if wraps else _traits(obj, is_leaf, requires_grad, pickler)
    extras = (state, grad, others) if state or others or grad is not None else None
    return *made, extras, None, None, _fill


def _traits(tensor: Any, is_leaf: bool, requires_grad: bool, pickler: Pickler) -> dict[str, Any]:
    """A worker's result has lost its graph, and with it the use of that graph's hooks."""
    found: dict[str, Any] = {}
    is_from_a_client = pickler.keep_devices and not pickler.snapshot
    with contextlib.suppress(RuntimeError):  # a view that autograd has given up on
        if is_from_a_client:
            found |= traits.for_a_worker(tensor)
        elif is_leaf and (requires_grad or pickler.snapshot):
            found |= traits.of_autograd(tensor)
        found |= traits.of_any_copy(tensor)
    # So that processes which the call forks can write to it.
    if is_from_a_client and traits.is_shared(tensor) and traits.was_shared_here(tensor):
        found[traits.SHARED] = True
    return found


def is_dense(tensor: torch.Tensor) -> bool:
    if marks.wraps(tensor) or _torch.nn.parameter.is_lazy(tensor):
        return False
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not special


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _without_graph(tensor: Any, snapshot: Snapshot, pickler: Pickler) -> Any:
    base = tensor._base
    if base is not None and base.is_leaf and base.dtype == tensor.dtype and is_dense(tensor):
        return graphs.view_of, (base, type(tensor), *_geometry(tensor))
    snapshot.tensors_with_graphs.append(tensor)
    name = type(tensor.grad_fn).__name__
    return graphs.result_of, (_body(tensor, None, pickler), type(tensor), name)


def _body(tensor: torch.Tensor, gpu: str | None, pickler: Pickler) -> Recipe:
    """An object that pickles as the tensor's values."""
    data = traits.unnamed(tensor.detach())
    # A snapshot keeps a conjugate view on its base's memory.
    is_view = pickler.snapshot and is_dense(data)
    body = _values(data if is_view else data.resolve_conj().resolve_neg(), gpu, pickler)
    is_from_a_worker = not pickler.keep_devices if tensor.is_cuda else _has_fetched_weights
    is_weight = gpu and is_from_a_worker and isinstance(tensor, torch.nn.Parameter)
    return Recipe(_weight, (body, gpu)) if is_weight else body


def _values(data: torch.Tensor, gpu: str | None, pickler: Pickler) -> Recipe:
    if not (pickler.snapshot or data.is_cpu or data.is_meta or (data.is_cuda and is_dense(data))):
        kind, device, data = type(data).__name__, data.device, data.cpu()
        if not data.is_cpu:
            raise TypeError(f"a {kind} on {device} cannot be moved to the CPU")
    if data.is_mkldnn:
        return Recipe(_to_mkldnn, (data.to_dense(),))
    if not is_dense(data):
        # The tensors and storages inside come back through `reduce`.
        return Recipe(*cast(Any, data).__reduce_ex__(2))
    if pickler.snapshot:
        # A generator takes its state only from the host.
        is_state = data.dtype == torch.uint8 and data.shape == _GENERATOR_STATE
        storage = pickler.snapshot.store(data.untyped_storage(), stays_on_host=is_state)
        view = storage, data.dtype, *_geometry(data)
        flags = data.is_inference(), data.is_conj(), data.is_neg()
        return Recipe(_flagged_view, (*flags, *view)) if any(flags) else Recipe(_view, view)
    item, storage, reach = data.element_size(), data.untyped_storage(), extent(data)
    start = int(data.storage_offset()) * item if reach else 0
    if reach * item > max(2 * data.numel() * item, _SMALL_BYTES):
        is_shared = _is_shared(storage, start, start + reach * item, pickler)
        if not (is_shared or (gpu is None and _in_common(storage, pickler))):
            data = data.to("cpu", copy=True)
            storage, start, reach = data.untyped_storage(), 0, extent(data)
    first, span = _span(storage, start, start + reach * item, gpu, pickler)
    return Recipe(
        _view, (span, data.dtype, (start - first) // item, tuple(data.shape), data.stride())
    )


def extent(data: torch.Tensor) -> int:
    """How many elements lie from a view's first to its last."""
    steps = zip(data.shape, data.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if data.numel() else 0


def _span(
    storage: Any, start: int, end: int, gpu: str | None, pickler: Pickler
) -> tuple[int, Recipe]:
    """A stretch of the storage that covers these bytes, and where it starts."""
    if gpu is None and (common := _in_common(storage, pickler)):
        return 0, common
    nbytes = storage.nbytes()
    if nbytes <= 4096 or (end - start) * 10 >= nbytes * 9:
        start, end = 0, nbytes
    if _is_shared(storage, start, end, pickler):
        start, end = 0, nbytes
    # Align the start, so that the offset is a whole number of elements of any type.
    start -= start % 64
    key = (storage._cdata, start, end, gpu)
    if key not in pickler.scratch:
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        stretch = whole[start:end].cpu()
        # Keep the storage alive too, or another could reuse its address and so match the key.
        buffer = memory.view(stretch.data_ptr(), end - start, (stretch, storage))
        pickler.scratch[key] = Recipe(_storage, (pickle.PickleBuffer(buffer), gpu))
    return start, pickler.scratch[key]


def _in_common(storage: Any, pickler: Pickler) -> Recipe | None:
    """The storage as a part of a mapped file, or of memory that arrays or other storages use."""
    if (key := (_COMMON, storage._cdata)) in pickler.scratch:
        return pickler.scratch[key]  # type: ignore[no-any-return]
    found, is_borrowed = overlaps.region_of(pickler, storage, _bounds), not storage.resizable()
    # A loader's processes send each batch in shared memory, which has no name.
    if (
        is_borrowed
        and storage.device.type == "cpu"
        and (not storage.is_shared() or storage.filename)
    ):
        found = mapped_files.find(storage, storage.data_ptr(), storage.nbytes(), pickler) or found
    if found is None:
        overlaps.note(pickler, storage, _bounds, is_borrowed)
        return None
    common = pickler.scratch[key] = Recipe(_storage_in, (*found, storage.nbytes()))
    return common


def _bounds(storage: Any) -> tuple[int, int]:
    start = storage.data_ptr() if storage.device.type == "cpu" else 0
    return start, start and start + storage.nbytes()


def _is_shared(storage: Any, start: int, end: int, pickler: Pickler) -> bool:
    """Notes that a view covers these bytes. In a second pass, tells whether views overlap."""
    seen = pickler.scratch.setdefault(_STRETCHES, {}).setdefault(storage._cdata, set())
    seen.add((start, end))
    if len(seen) > 1:
        pickler.second_passes.add(_find_overlaps)
    return storage._cdata in pickler.scratch.get(_SHARED, ())


def _find_overlaps(pickler: Pickler) -> bool:
    """Notes the storages whose views overlap. They go whole, so the views still share memory."""
    scratch = pickler.scratch
    scratch[_SHARED] = {
        storage
        for storage, stretches in scratch[_STRETCHES].items()
        if any(later[0] < earlier[1] for earlier, later in itertools.pairwise(sorted(stretches)))
    }
    return bool(scratch[_SHARED])


def own_device(gpu: str | None) -> str | None:
    """This worker's device for a value from `gpu`. None in a client, or without a GPU."""
    if not (gpu and (count := gpus_of_receiver()) and torch.cuda.is_available()):
        return None
    kind, _, index = gpu.partition(":")
    return f"{kind}:{int(index) % count}" if index else kind


def _storage(buffer: bytearray | memoryview, gpu: str | None = None) -> Any:
    device = own_device(gpu)
    if not buffer:
        return _torch.UntypedStorage(0, device=device or "cpu")
    raw = torch.frombuffer(buffer, dtype=torch.uint8)
    if device:
        # The storage moves, and not each tensor, so that tied weights and views stay so.
        return raw.to(device).untyped_storage()
    # A copy in torch's own memory is aligned, and can be resized like any tensor.
    if isinstance(buffer, bytearray):
        return raw.clone().untyped_storage()
    mapped_files.note_private(storage := raw.untyped_storage())
    return storage


def _storage_in(buffer: Any, start: int, nbytes: int) -> Any:
    # Not the buffer itself, since torch would warn of a read-only one.
    view = memory.view(memory.address(whole := memoryview(buffer)) + start, nbytes, whole)
    return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()


def _typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    return _torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _view(storage: Any, dtype: torch.dtype, offset: int, shape: Any, stride: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def _flagged_view(is_inference: bool, is_conj: bool, is_neg: bool, *view: Any) -> torch.Tensor:
    with torch.inference_mode(is_inference):
        tensor = _view(*view)
    _torch._C._set_conj(tensor, is_conj)
    _torch._C._set_neg(tensor, is_neg)
    return tensor


def _to_mkldnn(dense: torch.Tensor) -> torch.Tensor:
    return dense.to_mkldnn()


def _weight(data: Any, gpu: str) -> Any:
    """Notes that a weight has arrived from a model that was shared or fetched from a GPU."""
    global _has_fetched_weights
    if gpus_of_receiver() is None:
        _has_fetched_weights = True
    elif own_device(gpu):
        mixing.turn_on()
    return data


def _tensor(data: Any, cls: type | None, requires_grad: bool, gpu: str | None = None) -> Any:
    if data.layout not in (torch.strided, torch.jagged):
        # torch keeps every sparse tensor that it rebuilds, until this is called.
        _torch._utils._validate_loaded_sparse_tensors()
    if device := own_device(gpu):
        data = data.to(device)
    if cls is None or cls is torch.Tensor:
        return _marked(data.requires_grad_() if requires_grad else data, gpu)
    return _marked(_torch.Tensor._make_subclass(cls, data, requires_grad), gpu)


def _lazy(cls: type, requires_grad: bool, dtype: torch.dtype, gpu: str) -> Any:
    return _marked(cls(requires_grad, own_device(gpu) or "cpu", dtype), gpu)


def _marked(tensor: Any, gpu: str | None) -> Any:
    is_client = gpu and gpus_of_receiver() is None
    return marks.mark(tensor, gpu) if is_client else tensor


def _fill(tensor: Any, extras: tuple[Any, ...]) -> None:
    # Shared values of format 1 may have no entry for traits.
    state, grad, *others = extras
    for name, value in dict(*others).items():
        traits.assign(tensor, name, value)
    if state and type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
    elif state:
        _torch._utils._set_obj_state(tensor, state)
    if grad is not None:
        # A gradient that was made on the host has no mark, so move it to its tensor's device.
        with _torch._C.DisableTorchFunction():
            tensor.grad = grad.to(tensor.device)
