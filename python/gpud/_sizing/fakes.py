"""Sets up fake tensors, which have a shape and no memory. It patches torch, so is for workers."""

from __future__ import annotations

import contextlib
import importlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

_READS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
#: These keep a buffer for the backward pass whose size only their library knows.
_OPAQUE = ("aten::mkldnn_rnn_layer", "aten::_cudnn_rnn")


class _Opaque(Exception):
    pass


@contextlib.contextmanager
def fake_mode() -> Iterator[FakeTensorMode]:
    # This logger prints the traceback of every error that fake tensors also raise.
    logging.getLogger(fake_tensor.__name__).disabled = True
    # On CUDA an optimiser updates all parameters at once, with temporaries as large as the model,
    # but only if it knows their type.
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        getattr(importlib.import_module(name), "_foreach_supported_types", []).append(FakeTensor)
    torch.utils.swap_tensors = _swap
    # A fallback kernel would run an operator on real tensors of the full size.
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    with warnings.catch_warnings(), mode:
        warnings.filterwarnings("ignore", ".*FakeTensor")
        yield mode


def _swap(t1: Any, t2: Any) -> None:
    """Replaces `swap_tensors`, used by `Module.to`, which refuses weakly referenced fakes."""
    t1.__dict__, t2.__dict__ = t2.__dict__, t1.__dict__
    torch._C._swap_tensor_impl(t1, t2)  # type: ignore[attr-defined,unused-ignore]


def make_fake(mode: FakeTensorMode, model: nn.Module) -> None:
    """Replaces the weights that existed before the factory ran. Tied ones stay tied."""
    tables: list[dict[str, Any]] = [t for m in model.modules() for t in (m._parameters, m._buffers)]
    for table in tables:
        for name, tensor in table.items():
            if tensor is not None and not isinstance(tensor, FakeTensor):
                table[name] = mode.from_tensor(tensor)


def check_complete(operator: Any, result: Any) -> None:
    """Ends a trace that would miss most of an operator's memory."""
    is_opaque = operator._schema.name in _OPAQUE and isinstance(result[0], FakeTensor)
    if is_opaque and torch.is_grad_enabled():
        raise _Opaque(f"only a real run shows what {operator} keeps for the backward pass")


def explain(error: Exception) -> str:
    """Why a trace failed, in one line."""
    if isinstance(error, _READS_VALUES):
        return f"it depends on a tensor's values, in {error.func}"
    if isinstance(error, _Opaque):
        return str(error)
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
