"""Takes a destroyed object's hooks off the models, optimisers and tensors that outlive it."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from gpud._memory import inspection
from gpud._reclaim.census import BASE, Census
from gpud._reclaim.walk import Walker, reach

#: Through these a hook belongs to an object: it is its method, or a closure or partial over it.
_BINDINGS = (types.MethodType, types.FunctionType, types.CellType, functools.partial, tuple)


def remove(census: Census, walker: Walker, destroyed: set[int]) -> None:
    def bound(value: Any) -> list[Any]:
        return walker.parts(value) if issubclass(type(value), _BINDINGS) else []

    hosts = census.instances(lambda cls: issubclass(cls, (torch.nn.Module, torch.optim.Optimizer)))
    registers = [BASE._backward_hooks.__get__(each) for each in census.tensors]
    for host in (*hosts, torch.nn.modules.module):
        members = list(inspection.attributes(host).items())
        registers += (each for name, each in members if str(name).endswith("_hooks"))
    for register in registers:
        # Torch's registers are keyed by the numbers of their handles.
        for key, hook in list(dict.items(register)) if issubclass(type(register), dict) else ():
            if type(key) is int and not destroyed.isdisjoint(map(id, reach([hook], bound))):
                del register[key]
