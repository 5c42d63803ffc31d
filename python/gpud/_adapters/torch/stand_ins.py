"""Makes the proxy of a Parameter a real tensor, whose operators run where its values are.

torch's native code reads whatever passes `isinstance(x, Tensor)` as a tensor, so it must be one.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gpud._adapters.torch import crossing
from gpud._system.errors import TransferError

_Tensor: Any = torch.Tensor
_ADDRESSES = ("data_ptr", "const_data_ptr", "__dlpack__")
_ELSEWHERE, _COPY = "this tensor is in a learner", "pass parameter.detach(), which is a copy"


class StandIn(torch.Tensor):
    """The second base of such a proxy's class. The first is `Proxy`."""

    def __new__(cls) -> Any:
        with torch.inference_mode(False), torch._C.DisableTorchFunction():
            # On `meta`, so that `tensor.data = ...` refuses it, and with a gradient, so that a
            # custom autograd function cannot take it for a constant.
            made = _Tensor._make_wrapper_subclass(cls, (1,), device="meta", requires_grad=True)
            # This takes its storage away, so native code that asks for that or a pointer raises.
            # Older builds without CUDA lack it.
            if take_storage := getattr(torch._C, "_set_storage_access_error_msg", None):
                take_storage(made, f"{_ELSEWHERE}\nhint: {_COPY}")
            _Tensor._backward_hooks.__set__(made, crossing.refusing_hooks())
        return made

    def __getattribute__(self, name: str) -> Any:
        if name.startswith(("__", "_gpud_")) or name in ("destroy", "purge"):
            return object.__getattribute__(self, name)
        # `Proxy.__getattr__` then forwards it.
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.autograd.grad, torch.autograd.backward, _Tensor.backward):
            crossing.refuse()
        # An operator writes to `out` or to its first tensor, so it runs where that one is.
        given = tree_leaves((kwargs.get("out"), args, kwargs))
        first: Any = next(each for each in given if isinstance(each, torch.Tensor))
        if isinstance(first, StandIn) and (name := getattr(func, "__name__", "")) in _ADDRESSES:
            cls.__torch_dispatch__(name)
        peer = first._gpud_state.peer if isinstance(first, StandIn) else None

        def usable(proxy: Any) -> Any:
            return proxy if proxy._gpud_state.peer is peer else proxy.clone()

        args, kwargs = tree_map_only(StandIn, usable, (args, kwargs))
        if peer is None:
            return func(*args, **kwargs)
        return peer.call("apply", first._gpud_state.key, _run, (func, *args), kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise TransferError(f"{_ELSEWHERE}, and {func} cannot read it from here", _COPY)


def _run(_: object, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)
