"""Sends torch's modules, optimisers and operators, with what they rely on outside themselves."""

from __future__ import annotations

import functools
import operator
import os
import sys
from typing import TYPE_CHECKING, Any

import torch

from gpud._adapters.torch import traits
from gpud._pickling import instances, scripts

if TYPE_CHECKING:
    from gpud._pickling.objects import Reducer
    from gpud._pickling.pickling import Pickler

_torch: Any = torch
_OUTPUTS = "transformers.utils.output_capturing", "transformers.utils.generic"


def reducer_of(cls: type, general: Reducer) -> Reducer | None:
    if issubclass(cls, _torch._ops.OpOverload | _torch._ops.OpOverloadPacket):
        return lambda obj, _: (operator.attrgetter(str(obj)), (torch.ops,))
    if issubclass(cls, getattr(torch.jit, "RecursiveScriptModule", ())):
        return _script_module
    if cls is _torch.utils.hooks.RemovableHandle:
        return functools.partial(_hook_handle, general)
    if not issubclass(cls, torch.nn.Module | torch.optim.Optimizer):
        return None
    return functools.partial(_with_surroundings, general, hasattr(cls, "_can_record_outputs"))


def _hook_handle(general: Reducer, handle: Any, pickler: Pickler) -> Any:
    reduced = general(handle, pickler)
    reduced = handle.__reduce_ex__(5) if reduced is NotImplemented else reduced
    return instances.then(reduced, traits.reconnect, os.getpid())


def _script_module(module: Any, pickler: Pickler) -> Any:
    # A part that came before its owner is sent alone, and still shares its tensors.
    owners = pickler.scratch.setdefault(scripts.__name__, {})
    for name, part in module._modules.items():
        owners.setdefault(id(part), {module: name})
    return scripts.reduce(module, owners)


def _with_surroundings(general: Reducer, records: bool, obj: Any, pickler: Pickler) -> Any:
    reduced, hooks = general(obj, pickler), 0
    if __name__ not in pickler.scratch:
        hooks = pickler.scratch[__name__] = _torch.utils.hooks.RemovableHandle.next_id
    is_recurrent = isinstance(obj, torch.nn.RNNBase)
    if not (hooks or records or is_recurrent) or type(obj) in pickler.dispatch_table:
        return reduced
    reduced = obj.__reduce_ex__(5) if reduced is NotImplemented else reduced
    return reduced if isinstance(reduced, str) else instances.then(reduced, _arrive, hooks, records)


def _arrive(obj: Any, hooks: int, records: bool) -> None:
    traits.reserve_hook_ids(hooks)
    if isinstance(obj, torch.nn.RNNBase):
        # On a GPU, cuDNN wants its weights in one block, as `.cuda()` leaves them.
        obj.flatten_parameters()
    # A transformers model's constructor lists its class here, and otherwise it records nothing.
    for home in _OUTPUTS if records else ():
        if (registry := getattr(sys.modules.get(home), "_CAN_RECORD_REGISTRY", None)) is not None:
            is_by_name = type(registry) is dict
            registry[str(type(obj)) if is_by_name else obj] = obj._can_record_outputs
