"""Reads and sets what a tensor has besides its values, its gradient and its attributes.

These are all that torch lets a program change in place. A trait that is as on a new tensor is left
out, so most tensors have none.
"""

from __future__ import annotations

import collections
import contextlib
import os
import weakref
from typing import Any, NoReturn

import torch

from gpud._adapters.torch import crossing, marks, references
from gpud._system.errors import TransferError

_torch: Any = torch
_Tensor: Any = torch.Tensor

HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
#: These are no valid attributes, so they hide none.
SHARED, _GRAPH, _CLASS, _HOOK_IDS = "its sharing", "its graph", "its class", "its hooks' ids"
_ACCUMULATOR = "its accumulator's hooks"
NAMES = frozenset(
    {*HOOKS, SHARED, _GRAPH, _CLASS, _HOOK_IDS, _ACCUMULATOR, "retains_grad", "names", "grad_dtype"}
)
_HOOK_THE_WEIGHT = "use weight.register_post_accumulate_grad_hook(hook), which travels"
_HAS_NAMES, _HAS_GRAD_DTYPE = hasattr(_Tensor, "has_names"), hasattr(_Tensor, "grad_dtype")

#: By another process's pid and a hook's id there, the tensor here that has been given that hook.
_hooked: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def _noting(name: str) -> Any:
    def register(node: Any, hook: Any) -> Any:
        node.is_hooked = True
        return getattr(_torch._C._FunctionBase, name)(node, hook)

    return register


# Nothing can read a node's hooks. So one on an argument's node counts as a change to its graph, and
# the backward pass that would miss it raises.
for _name in "register_hook", "register_prehook":
    setattr(vars(crossing.Crossed)["_backward_cls"], _name, _noting(_name))


def read(tensor: Any) -> dict[str, Any]:
    """In the order in which to set them. Turn `__torch_function__` off first."""
    found: dict[str, Any] = {}
    if type(tensor) is not _Tensor and (cls := marks.plain_class(tensor)) is not _Tensor:
        found[_CLASS] = cls
    if is_shared(tensor):
        found[SHARED] = True
    try:
        if (node := tensor.grad_fn) is not None:
            # An operation in place gives it a new node.
            found[_GRAPH] = f"{type(node).__name__} {node._sequence_nr()}"
            found[_GRAPH] += " hooked" * getattr(node, "is_hooked", False)
    except RuntimeError:  # a view that autograd has given up on
        return found | {_GRAPH: None}
    found |= of_any_copy(tensor) | of_autograd(tensor)
    if count := accumulator_hooks(tensor):
        found[_ACCUMULATOR] = str(count)
    if ids := [each for name in HOOKS for each in found.get(name, ())]:
        found[_HOOK_IDS] = " ".join(map(str, (os.getpid(), *ids)))
    return found


def are_usual(tensor: Any) -> bool:
    """The same as an empty `read` apart from `SHARED`, for a `Tensor` that needs no gradient."""
    has_hooks = not (tensor._backward_hooks is tensor._post_accumulate_grad_hooks is None)
    return not (has_hooks or of_any_copy(tensor))


def of_any_copy(tensor: Any) -> dict[str, Any]:
    """Those that go wherever the tensor does."""
    found = {}
    if _HAS_NAMES and tensor.has_names():
        # As text, since an equal tuple would count as a change.
        found["names"] = " ".join(map(str, tensor.names))
    if _HAS_GRAD_DTYPE and tensor.is_leaf and tensor.grad_dtype != tensor.dtype:
        found["grad_dtype"] = tensor.grad_dtype
    return found


def of_autograd(tensor: Any) -> dict[str, Any]:
    found = {name: table for name in HOOKS if (table := getattr(tensor, name)) is not None}
    return found | {"retains_grad": True} if tensor.retains_grad else found


def accumulator_hooks(tensor: Any) -> int:
    """How many hooks a weight's `AccumulateGrad` node has. Turn `__torch_function__` off first."""
    # The node holds the tensor, and exists only while something else holds the node.
    if not (tensor.requires_grad and references.count(tensor) > 1 and tensor.is_leaf):
        return 0
    handles = _torch.utils.hooks.RemovableHandle
    next_id, count = handles.next_id, 0
    with (
        contextlib.suppress(RuntimeError),  # it is sparse, say
        _torch._C._DisableTorchDispatch(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        node = tensor.view_as(tensor).grad_fn.next_functions[0][0]
        for register in node.register_hook, node.register_prehook:
            # Only a new hook's handle leads to the others.
            with register(lambda *_: None) as handle:
                count += len(handle.hooks_dict_ref()) - 1
    if handles.next_id == next_id + 2:
        handles.next_id = next_id
    return count


def for_a_worker(tensor: Any) -> dict[str, Any]:
    """`of_autograd`, with a refusal in place of the hooks that cannot travel."""
    found = of_autograd(tensor)
    if accumulator_hooks(tensor):
        found[HOOKS[1]] = collections.OrderedDict({**found.get(HOOKS[1], {}), -3: miss_hooks})
    return found


def miss_hooks(_: object) -> NoReturn:
    raise TransferError(
        "this weight has hooks on its AccumulateGrad node in your process, which cannot be sent",
        _HOOK_THE_WEIGHT,
    )


def is_shared(tensor: Any) -> bool:
    """torch says so of any tensor on a GPU."""
    has_memory = tensor.is_cpu and _torch._C._has_storage(tensor) and not marks.wraps(tensor)
    return bool(has_memory and tensor.untyped_storage().is_shared())


def was_shared_here(tensor: Any) -> bool:
    """By `share_memory_`, as opposed to a batch that a loader's process has sent."""
    storage = tensor.untyped_storage()
    return bool(storage.resizable() and storage.is_shared() and tensor.is_cpu)


def hook_ids(tensor: Any) -> tuple[object, ...]:
    return (*(tensor._backward_hooks or ()), None, *(tensor._post_accumulate_grad_hooks or ()))


def unnamed(tensor: Any) -> Any:
    """Most operators refuse a tensor that has names."""
    return tensor.rename(None) if _HAS_NAMES and tensor.has_names() else tensor


def assign(tensor: Any, name: str, value: Any) -> None:
    with _torch._C.DisableTorchFunction():
        if name in HOOKS:
            _set_hooks(tensor, name, value)
        elif name == _HOOK_IDS:
            pid, *ids = map(int, value.split())
            reserve_hook_ids(max(ids) + 1)
            _hooked.update({(pid, each): tensor for each in ids})
        elif name == _GRAPH and value is not None:
            _join_a_graph_elsewhere(tensor)
        elif name == _ACCUMULATOR:
            raise ValueError(f"its AccumulateGrad node has been hooked; {_HOOK_THE_WEIGHT}")
        elif name == _CLASS:
            _set_class(tensor, value)
        elif name == SHARED:
            tensor.share_memory_()
        elif name == "retains_grad" and tensor.requires_grad:
            tensor.retain_grad()
        elif name == "names":
            tensor.rename_(*(None if each == "None" else each for each in value.split()))
        elif name == "grad_dtype" and tensor.grad_dtype != value:
            # The gradient that fits follows.
            tensor.grad, tensor.grad_dtype = None, value


def reset(tensor: Any, name: str) -> None:
    """Sharing and `retains_grad` end only with the memory or the graph."""
    with _torch._C.DisableTorchFunction():
        if name in HOOKS:
            (getattr(tensor, name) or {}).clear()
        elif name == _GRAPH and not tensor.is_leaf:
            tensor.detach_()
        elif name == _CLASS:
            _set_class(tensor, _Tensor)
        elif name == "names":
            tensor.rename_(None)
        elif name == "grad_dtype" and tensor.is_leaf:
            assign(tensor, name, tensor.dtype)


def _set_hooks(tensor: Any, name: str, table: Any) -> None:
    if not issubclass(type(table), dict):
        # It could not be sent, and this says so when the hook is due.
        table = collections.OrderedDict({**(getattr(tensor, name) or {}), -2: table})
    reserve_hook_ids(max(table, default=-1) + 1)
    if (own := getattr(tensor, name)) is None:
        setattr(tensor, name, table)
        if tensor.grad_fn is not None and name == HOOKS[0]:
            tensor.grad_fn._register_hook_dict(tensor)
    elif own is not table:
        # Handles refer to the table that is here.
        hooks = {key: own.get(key, hook) for key, hook in table.items()}
        own.clear()
        own.update(hooks)


def _join_a_graph_elsewhere(tensor: Any) -> None:
    """It then needs a gradient, as it would locally, and a backward pass that reaches it raises."""
    with torch.inference_mode(False), torch.enable_grad():
        if tensor.is_leaf:
            tensor.requires_grad_(False)
        # torch skips the values, since they are the same memory.
        tensor.copy_(crossing.computed(tensor.detach()))


def _set_class(tensor: Any, cls: type) -> None:
    if marks.plain_class(tensor) is not cls:
        gpu = marks.gpu_of(tensor)
        marks.mark(tensor, None).__class__ = cls
        marks.mark(tensor, gpu)


def reserve_hook_ids(count: int) -> None:
    """Hooks are kept by number, so a new one could otherwise replace one that has arrived."""
    handles = _torch.utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, count)


def reconnect(handle: Any, pid: int) -> None:
    """Has a handle from that process remove the hook that came from there in another message."""
    if (tensor := _hooked.get((pid, handle.id))) is not None:
        with _torch._C.DisableTorchFunction():
            for name in HOOKS:
                if handle.id in (table := getattr(tensor, name) or {}):
                    handle.hooks_dict_ref = weakref.ref(table)
