"""Moves host inputs to the GPU for a model that gpud, and not the user's code, has put there.

The user's code did not move such a model, so it does not move the inputs either. Only workers with
such a model enter this mode, since it adds a few microseconds to every operator.

A host tensor moves when torch would refuse it, and `.numpy()` of a GPU's tensor is a read-only
copy. The mode does not reach into compiled or scripted code.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gpud._adapters.torch import marks, modes

_Tensor: Any = torch.Tensor
_ABOUT_DEVICES = re.compile(r"same device|cpu|Input type|device type", re.IGNORECASE)
_IN_PLACE = re.compile(r"(?!__).*_|__(setitem|i(add|sub|mul|truediv|and|or))__")

is_on = False


def turn_on() -> None:
    global is_on
    is_on = True
    modes.enter_for_good(_Mixing)


class _Mixing(TorchFunctionMode):
    """Moves a host tensor only after torch has refused it, so `lengths` and the like stay."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func in (_Tensor.numpy, _Tensor.__array__) and args[0].is_cuda:
            array = func(args[0].cpu(), *args[1:], **kwargs)
            # It is a copy, so a write would be lost.
            array.flags.writeable = False
            return array
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            given = marks.tensors_in((*args, *kwargs.values()))
            gpus = [each.device for each in given if each.is_cuda]
            is_mixed = gpus and any(each.is_cpu for each in given)
            if not (is_mixed and _ABOUT_DEVICES.search(str(error))):
                raise
        is_in_place = _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
        written = marks.tensors_in([kwargs.get("out"), args[0] if is_in_place else None])
        device = written[0].device if written else gpus[0]
        try:
            # A recurrent layer takes its batch's sizes, which are integers, on the host.
            return _call_on(device, [t for t in given if t.is_floating_point()], func, args, kwargs)
        except RuntimeError:
            pass
        return _call_on(device, given, func, args, kwargs)


def _call_on(device: torch.device, moving: list[Any], func: Any, args: Any, kwargs: Any) -> Any:
    copies = {id(each): (each, each.to(device)) for each in moving if each.device != device}

    def moved(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(moved, value))
        return copies[id(value)][1] if id(value) in copies else value

    result = func(*moved(args), **{name: moved(value) for name, value in kwargs.items()})
    with torch.no_grad():
        for own, copy in copies.values():
            # Batch norm writes to its statistics, and nothing but their values shows it. An
            # operator's first argument is its input, which is large and is only read.
            is_input = bool(args) and own is args[0]
            if not is_input and own.layout == torch.strided and own.is_floating_point():
                after = copy.to(own.device)
                if not torch.allclose(own, after, 0, 0, equal_nan=True):
                    own.data.copy_(after)
    return result
