"""Makes a backward pass raise where it would have to go on in another process.

A graph stays in the process that built it, and is freed there. If a copy of its result were merely
detached, a loss with any other term would get a part of its gradient, and no error.
"""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch

from gpud._system.errors import Error, TransferError

_torch: Any = torch
#: The leaves that a tensor was computed from when it was sent, by id.
_sent_leaves: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: In the metadata of a node between those and the tensor.
_SENT = "gpud.sent"


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator,unused-ignore]
def refuse(*_: object) -> NoReturn:
    raise Error(
        "gradients do not flow between a learner and its caller, and this backward pass needs that",
        "run the whole step in the learner: "
        "gpud.apply(model, lambda model, x, y: loss_of(model(x), y).backward(), x, y). "
        "To take what crosses for a constant, write model(x).detach() or model(x.detach())",
    )


def refusing_hooks() -> Any:
    return collections.OrderedDict({-1: refuse})


class Crossed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxed: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        refuse()


def is_tracing() -> bool:
    """Whether `check_untraced` may raise."""
    is_forward = _torch.autograd.forward_ad._current_level >= 0
    return bool(is_forward or _torch._C._get_tracing_state() is not None or _is_making_fx())


def _is_making_fx() -> bool:
    """Whether `make_fx` is tracing in this thread, before or after dispatch."""
    if "torch.fx.experimental.proxy_tensor" not in sys.modules:
        return False
    key = _torch._C._TorchDispatchModeKey.PROXY
    if _torch._C._dispatch_tls_is_dispatch_key_included(_torch._C.DispatchKey.PreDispatch):
        return _torch._ops._get_dispatch_mode_pre_dispatch(key) is not None
    return _torch._C._get_dispatch_mode(key) is not None


def check_untraced(tensor: torch.Tensor) -> None:
    """A tracer would take the result of a call for a constant, and forward mode for no tangent."""
    forward_ad = _torch.autograd.forward_ad
    if _torch._C._get_tracing_state() is not None:
        raise TransferError(
            "torch.jit.trace cannot follow a tensor into a learner",
            "trace there: gpud.apply(model, torch.jit.trace, x)",
        )
    if _is_making_fx():
        raise TransferError(
            "make_fx cannot follow a tensor into a learner",
            "trace there: gpud.apply(model, lambda model: make_fx(model)(x))",
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise TransferError(
            "a dual tensor's tangent does not reach a learner",
            "differentiate there: gpud.apply(model, torch.func.jvp, (x,), (tangent,)). "
            "To take the input for a constant, write model(x.detach())",
        )


def note_sent(tensor: torch.Tensor) -> None:
    """Marks all that it was computed from, on which any later result may depend."""
    if tensor.grad_fn is None:
        _sent_leaves[id(tensor)] = tensor
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is None:
            continue
        if (leaf := _leaf_of(node)) is not None:
            _sent_leaves[id(leaf)] = leaf
        elif _SENT not in node.metadata:
            node.metadata[_SENT] = True
            pending += [each for each, _ in node.next_functions]


def _leaf_of(node: Any) -> Any:
    return node.variable if type(node) is _torch._C._functions.AccumulateGrad else None


def _node_of(source: Any) -> Any:
    """`source` is a tensor or a gradient edge."""
    return source.grad_fn if isinstance(source, torch.Tensor) else source.node


def _was_sent(source: Any) -> bool:
    node = _node_of(source)
    leaf = source if node is None else _leaf_of(node)
    return _SENT in node.metadata if leaf is None else id(leaf) in _sent_leaves


def _nodes(outputs: Iterable[Any]) -> Iterator[Any]:
    pending = list(map(_node_of, outputs))
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [each for each, _ in node.next_functions]


def _leaves_out_a_path(outputs: Iterable[Any], inputs: Iterable[Any]) -> bool:
    """Whether a result that has crossed may depend on one of the inputs."""
    with _torch._C.DisableTorchFunction():
        sent = [_node_of(each) for each in inputs if _was_sent(each)]
        return bool(sent) and any(
            getattr(node, "_forward_cls", None) is Crossed
            and any(each is not node for each in sent)
            for node in _nodes(outputs)
        )


@functools.cache
def _guard_the_engine() -> None:
    """Given inputs, as by `autograd.grad`, it skips the nodes that do not lead to one."""
    run = _torch.autograd._engine_run_backward

    @functools.wraps(run)
    def guarded(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs")
        if inputs and _leaves_out_a_path(outputs, inputs):
            refuse()
        return run(outputs, *args, **kwargs)

    _torch.autograd._engine_run_backward = guarded


def computed(tensor: Any) -> Any:
    """Loads a tensor that had a graph in the process that sent it."""
    if torch.is_inference_mode_enabled():
        return tensor
    _guard_the_engine()
    crossed: Any = Crossed
    with torch.enable_grad(), _torch._C.DisableTorchFunction():
        return crossed.apply([tensor], torch.empty(0, device="cpu", requires_grad=True))
