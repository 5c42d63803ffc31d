"""Tensors in a snapshot: as they were, with their gradients and hooks, but without their graphs."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

import torch

from gpud._adapters import Recipe, torch_tensors
from gpud._parking import storages
from gpud._units import format_bytes
from gpud._worker import limit

if TYPE_CHECKING:
    from gpud._parking.pickler import SnapshotPickler

_torch: Any = torch
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_GENERATOR_STATE = tuple(torch.default_generator.get_state().shape)


def _wraps(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(tensor: torch.Tensor) -> bool:
    if _wraps(tensor) or _torch.nn.parameter.is_lazy(tensor):
        return False
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not special


def reduce(obj: Any, pickler: SnapshotPickler) -> Any:
    if _torch.nn.parameter.is_lazy(obj):
        return type(obj), (obj.requires_grad, obj.device, obj.dtype)
    if _wraps(obj):
        # It knows how to rebuild itself, and the tensors inside come back here.
        return obj.__reduce_ex__(2)
    with _torch._C.DisableTorchFunctionSubclass():
        try:
            is_leaf, requires_grad = obj.is_leaf, obj.requires_grad
        except RuntimeError:  # a view that autograd has given up on, since its base has changed
            return _leaf, (_data(obj, pickler), type(obj), False)
        base = obj._base
        if is_leaf:
            made: Any = (_leaf, (_data(obj, pickler), type(obj), requires_grad))
        elif base is not None and base.is_leaf and base.dtype == obj.dtype and is_dense(obj):
            made = (_view_of, (base, type(obj), *_geometry(obj)))
        else:
            pickler.severed.append(obj)
            made = (_result, (_data(obj, pickler), type(obj)))
        grad = obj.grad if is_leaf or obj.retains_grad else None
        hooks = {n: h for n in _HOOKS if is_leaf and (h := getattr(obj, n, None)) is not None}
        state = _torch._utils._get_obj_state(obj)
    extras = (state, grad, hooks) if state or hooks or grad is not None else None
    return *made, extras, None, None, _fill


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _data(tensor: Any, pickler: SnapshotPickler) -> Recipe:
    if not is_dense(tensor):
        return Recipe(*tensor.detach().__reduce_ex__(2))
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    storage = tensor.untyped_storage()
    if tensor.dtype == torch.uint8 and tensor.shape == _GENERATOR_STATE:
        pickler.on_host.add(storages.key(storage))
    return Recipe(_on, (storages.stored(storage, pickler), tensor.dtype, *_geometry(tensor)))


def _on(storage: Any, dtype: torch.dtype, offset: int, shape: Any, stride: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def _leaf(data: Any, cls: type, requires_grad: bool) -> Any:
    return torch_tensors._tensor(data, cls, requires_grad, on_gpu=False)


def _view_of(base: Any, cls: type, offset: int, shape: Any, stride: Any) -> Any:
    """Such as a weight's transpose, through which gradients still reach the weight."""
    with _torch._C.DisableTorchFunctionSubclass():
        view = base.as_strided(shape, stride, offset)
    return view if cls is torch.Tensor else view.as_subclass(cls)


class _Parked(torch.autograd.Function):
    """Stands for a graph. A detached result would train nothing, and no one would be told."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "this tensor was computed before the learner was parked, and its autograd graph was "
            "not kept; compute it again, or detach it"
        )


def _result(data: Any, cls: type) -> Any:
    parked: Any = _Parked
    result = parked.apply(torch.empty(0, device="cpu", requires_grad=True), [data])
    return result if cls is torch.Tensor else result.as_subclass(cls)


def _fill(tensor: Any, extras: tuple[Any, torch.Tensor | None, dict[str, Any]]) -> None:
    state, grad, hooks = extras
    # A gradient that was made on `cpu` does not know which GPU its tensor came from.
    if grad is not None and grad.device != tensor.device:
        grad = grad.to(tensor.device)
    torch_tensors._fill(tensor, (state, grad))
    for name, table in hooks.items():
        setattr(tensor, name, table)


def losses(pickler: SnapshotPickler, replaceable: Container[object]) -> Iterator[str]:
    """What parking would lose of torch's. Clients can send the `replaceable` storages again."""
    seen: dict[Any, bool] = {}
    with _torch._C.DisableTorchFunctionSubclass():
        if any(not _is_spent(each.grad_fn, seen) for each in pickler.severed):
            yield "an autograd graph that has not been through a backward pass"
        gc.collect()
        kind, lost = "cuda" if limit.gpus() else "cpu", {}
        for each in gc.get_objects():
            # Those of a function transform have no storage to ask for.
            if issubclass(type(each), torch.Tensor):
                with contextlib.suppress(RuntimeError):
                    # Libraries pickle a tensor of one number, such as a loss scale, as a number.
                    if is_dense(each) and each.device.type == kind and each.numel() > 1:
                        name = storages.key(storage := each.untyped_storage())
                        if name not in pickler.storages and name not in replaceable:
                            lost[name] = (storage.nbytes(), tuple(each.shape))
    if lost:
        total = format_bytes(sum(nbytes for nbytes, _ in lost.values()))
        yield (
            f"{total} in {len(lost)} tensor{'s' * (len(lost) > 1)} that the learner does not "
            f"reach, the largest of shape {max(lost.values())[1]}"
        )


def _is_spent(start: Any, known: dict[Any, bool]) -> bool:
    """Whether a backward pass from this node would fail already."""
    pending, visited = [start], {start}
    for node in pending:
        if known.get(node) or _has_let_go(node):
            known[start] = True
            return True
        fresh = {each for each, _ in node.next_functions if each is not None} - visited
        visited |= fresh
        pending.extend(fresh)
    return False


def _has_let_go(node: Any) -> bool:
    if getattr(node, "_forward_cls", None) is _Parked:
        return True
    try:
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                raw = getattr(node, name)
                # Unpacking through a hook could run a checkpointed block again.
                saved = raw if isinstance(raw, tuple) else (raw,)
                if all(getattr(each, "unpack_hook", None) is None for each in saved):
                    getattr(node, name.removeprefix("_raw"), None)
    except RuntimeError:
        return True
    return False
