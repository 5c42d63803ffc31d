"""Finds the tensors, autograd graphs and random state that a snapshot would leave behind."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Container, Iterator
from typing import Any

import torch

from gpud._adapters.torch import crossing, graphs, tensors
from gpud._runtime import cleanup
from gpud._snapshot import storages
from gpud._system import grant
from gpud._system.units import format_bytes

_torch: Any = torch
_RECURRENT = ("LSTM", "GRU", "RNN")


def of_torch(with_graphs: list[Any], safe: Container[object]) -> Iterator[str]:
    """Describes the tensors and graphs that would be lost. `safe` has the storages that are not."""
    if with_unspent_graphs(with_graphs):
        yield "an autograd graph that has not been through a backward pass"
    with _torch._C.DisableTorchFunctionSubclass():
        gc.collect()
        kind, lost = "cuda" if grant.gpus() else "cpu", {}
        for each in gc.get_objects():
            # A function transform's tensors have no storage, and raise when asked for it.
            if issubclass(type(each), torch.Tensor):
                with contextlib.suppress(RuntimeError):
                    # Libraries pickle a tensor of one number, such as a loss scale, as a number.
                    if tensors.is_dense(each) and each.device.type == kind and each.numel() > 1:
                        name = storages.key(storage := each.untyped_storage())
                        if name not in safe:
                            lost[name] = (storage.nbytes(), tuple(each.shape))
    if lost:
        total = format_bytes(sum(nbytes for nbytes, _ in lost.values()))
        yield (
            f"{total} in {len(lost)} tensor{'s' * (len(lost) > 1)} that the learner does not "
            f"reach, the largest of shape {max(lost.values())[1]}"
        )


def with_unspent_graphs(tensors: list[Any]) -> list[Any]:
    seen: dict[Any, bool] = {}
    with _torch._C.DisableTorchFunctionSubclass():
        return [each for each in tensors if not _is_spent(each.grad_fn, seen)]


def of_cudnn() -> Iterator[str]:
    """cuDNN draws the dropout of recurrent layers from a state of its own, out of torch's reach."""
    if grant.gpus() and torch.backends.cudnn.enabled and _with_cudnn_dropout():
        gc.collect()
        for kind in sorted(_with_cudnn_dropout()):
            yield f"cuDNN's random state for the dropout in nn.{kind}"


def _with_cudnn_dropout() -> set[str]:
    kinds, bases = set(), (torch.nn.RNNBase, getattr(torch.jit, "ScriptModule", ()))
    for layer in cleanup.instances(lambda kind: issubclass(kind, bases)):
        name = layer.mode if isinstance(layer, bases[0]) else getattr(layer, "original_name", "")
        kind = name.partition("_")[0]
        # A traced layer does not say how much dropout it has.
        has_dropout = kind in _RECURRENT and getattr(layer, "dropout", True)
        if has_dropout and any(each.is_cuda for each in layer.parameters()):
            kinds.add(kind)
    return kinds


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
    if issubclass(getattr(node, "_forward_cls", object), (graphs.Parked, crossing.Crossed)):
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
