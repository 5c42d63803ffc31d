"""Parts tensors from their memory and their graphs in place, so that any use of them raises.

No storage is ever freed by force. What native code still holds stays valid, so nothing can crash.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NoReturn

import torch

from gpud._adapters.torch import graphs
from gpud._reclaim import remains
from gpud._reclaim.census import BASE, Census, base_of, node_of, storages_of, use_count
from gpud._system.errors import LearnerDestroyed

_torch: Any = torch
#: A recurrent layer asks these of its weights whenever it is restored.
_ANSWERS = {"dtype": torch.float32, "is_cuda": False}


class DeadTensor(torch.Tensor):
    #: What happened to it, as the end of a sentence.
    _gpud_fate = "has been destroyed"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asked = getattr(getattr(func, "__self__", None), "__name__", "")
        if getattr(func, "__name__", "") == "__get__" and asked in (*_ANSWERS, "data"):
            return _ANSWERS.get(asked, args[0])
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override,unused-ignore]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Constructors, such as `torch.tensor`, come only here."""
        given = _torch.utils._pytree.tree_leaves((args, kwargs))
        dead = next((each for each in given if isinstance(each, cls)), cls)
        _refuse(f"this tensor {dead._gpud_fate}")

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"<a tensor that {self._gpud_fate}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def _gpud_reduce_(self, pickler: object) -> Any:
        return _dead, (self._gpud_fate,)


def _refuse(message: str, *_: object) -> NoReturn:
    raise LearnerDestroyed(message, "make it again")


def _nothing() -> Any:
    return torch.empty(0, dtype=torch.float32, device="cpu")


def _dead(fate: str) -> DeadTensor:
    made: DeadTensor = _nothing().as_subclass(DeadTensor)
    made._gpud_fate = fate
    return made


def cut_graphs(census: Census, dead: list[Any], fate: str) -> None:
    """Takes its graph from each tensor that was computed from these. It keeps its values."""
    above = census.nodes_above(dead)
    refuse = functools.partial(_refuse, f"this graph leads to a tensor that {fate}")
    with torch.enable_grad():  # type: ignore[no-untyped-call,unused-ignore]
        for each in [each for each in census.tensors if id(node_of(each)) in above]:
            # This gives the tensor itself a new node, which a snapshot knows to be spent.
            with contextlib.suppress(RuntimeError):
                name = type(node_of(each)).__name__
                node_of(graphs.result_of(each, torch.Tensor, name)).register_prehook(refuse)


def kill(tensors: list[Any], fate: str, fixed: set[int]) -> None:
    """Those in `fixed`, by id, keep their memory while they live: something points into it."""
    for each in tensors:
        with contextlib.suppress(RuntimeError):
            BASE.grad.__set__(each, None)
    # A view holds its base.
    for each in sorted(tensors, key=lambda each: base_of(each) is None):
        # DLPack's consumer holds the very tensor. It never gets one that requires a gradient.
        is_exported = (use_count(each) or 1) > 1 and not BASE.requires_grad.__get__(each)
        memory = storages_of(each) if is_exported or id(each) in fixed else []
        # Native code that holds the old tensor holds its stand-in from now on.
        stand_in = _dead(fate)
        vars(stand_in)["_gpud_memory"] = memory
        _let_go(each, stand_in)
        if remains.set_class(each, DeadTensor):
            each.__dict__ = dict(vars(stand_in))


def _let_go(tensor: Any, stand_in: DeadTensor) -> None:
    # First for native code, such as a graph, which goes on holding the old tensor.
    with contextlib.suppress(RuntimeError), torch.inference_mode(BASE.is_inference(tensor)):
        BASE.data.__set__(tensor, _nothing().to_sparse() if tensor.is_sparse else _nothing())
    # An old torch refuses this if there is such code.
    with contextlib.suppress(RuntimeError):
        _torch._C._swap_tensor_impl(tensor, stand_in)
