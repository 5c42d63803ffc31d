"""Saves a TorchScript module as torch does, but with its own tensors, parts and attributes."""

from __future__ import annotations

import gc
import io
from typing import Any

import torch

from gpud._system import grant

_jit: Any = torch.jit
_C: Any = torch._C
#: Loading makes these attributes, and those that every module has.
_OF_THE_WRAPPER = ("_c", "_concrete_type", "_initializing")

#: For each part of a script module, by id: the modules that hold it, with its name in each.
Owners = dict[int, dict[Any, str]]


def owners() -> Owners:
    found: Owners = {}
    for module in gc.get_objects():
        if issubclass(type(module), _jit.RecursiveScriptModule):
            for name, part in vars(module).get("_modules", {}).items():
                found.setdefault(id(part), {}).setdefault(module, name)
    return found


def reduce(module: Any, known: Owners) -> Any:
    holders = list(known.get(id(module), {}).items())
    if len(holders) > 1:
        raise TypeError("two TorchScript modules share it, and each would come back with a copy")
    make: tuple[Any, ...]
    if holders:
        make = _part, holders[0]
    else:
        _jit.save(module, code := io.BytesIO())
        make = _load, (code.getvalue(),)
    # Not only parameters and buffers: an LSTM computes with a list of its weights.
    native = _C._jit_debug_module_iterators(module._c)["named_attributes"]
    tensors = {name: value for name, value in native if _has_tensors(value)}
    made = {*_OF_THE_WRAPPER, *vars(torch.nn.Module())}
    own = {
        k: v for k, v in vars(module).items() if k not in made and type(v) is not _C.ScriptMethod
    }
    return *make, (tensors, own, [part for _, part in module._modules.items()]), None, None, _adopt


def _has_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor)


def _load(code: bytes) -> Any:
    return _jit.load(io.BytesIO(code), map_location=None if grant.gpus() else "cpu")


def _part(module: Any, name: str) -> Any:
    return module._modules[name]


def _adopt(module: Any, saved: tuple[dict[str, Any], dict[str, Any], list[Any]]) -> None:
    """Its parts are in `saved` only so that each is filled too."""
    tensors, own, _ = saved
    for name, value in tensors.items():
        module._c.setattr(name, value)
    vars(module).update(own)
