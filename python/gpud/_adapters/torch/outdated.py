"""Refuses to evaluate or save a client's model whose weights a learner has trained since.

A weight stops being outdated when it is written to here, as by `gpud.pull`, `load_state_dict` or an
optimiser's step. So a forward pass that could train it is allowed.

The checks are global, since a hook on the model would travel to the learner as a change to it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from gpud._system.errors import Conflict

_torch: Any = torch
_forward_hooks = _torch.nn.modules.module._global_forward_pre_hooks
_save_to_state_dict = torch.nn.Module._save_to_state_dict
#: `torch.save` asks the taggers in this order, and needs each number to be unique.
_BEFORE_ALL_TAGGERS = -(2**20) - 1

#: By a weight's id: the weight, and its version when it fell behind.
_weights: dict[int, tuple[weakref.ref[Any], int]] = {}


def note(weight: Any) -> None:
    with _torch._C.DisableTorchFunction():
        if not weight.requires_grad or torch.nn.parameter.is_lazy(weight) or weight.is_inference():
            return
        key = id(weight)
        _weights[key] = weakref.ref(weight, lambda _: forget(key)), weight._version
    _watch_saving()
    _forward_hooks[__name__] = _before_forward


def forget(key: int) -> None:
    _weights.pop(key, None)
    # A global hook slows every module's call.
    if not _weights:
        _forward_hooks.pop(__name__, None)


def weights() -> list[Any]:
    """Those that are outdated now."""
    noted = [(find(), version) for find, version in list(_weights.values())]
    with _torch._C.DisableTorchFunction():
        return [each for each, version in noted if each is not None and each._version == version]


@functools.cache
def _watch_saving() -> None:
    torch.nn.Module._save_to_state_dict = _checked_state_dict  # type: ignore[method-assign,assignment]
    torch.serialization.register_package(_BEFORE_ALL_TAGGERS, _before_saving, _loads_nothing)


def _check(weights: Iterable[Any]) -> None:
    for weight in weights:
        if (noted := _weights.get(id(weight))) is None:
            continue
        with _torch._C.DisableTorchFunction():
            is_written = weight._version != noted[1]
        if not is_written:
            raise Conflict(
                "a learner has trained this model, and your copy still has the old weights",
                'gpud.pull(learn, "model") fetches a global, and gpud.fetch(gpud.apply(learn, '
                "lambda _: model)) any other; to use the old weights, take copy.deepcopy(model)",
            )
        forget(id(weight))


def _before_forward(module: Any, _: object) -> None:
    if not (torch.compiler.is_compiling() or (module.training and torch.is_grad_enabled())):
        _check(weight for _, weight in module._parameters.items())


def _checked_state_dict(module: Any, *args: Any, **kwargs: Any) -> None:
    _check(weight for _, weight in module._parameters.items())
    _save_to_state_dict(module, *args, **kwargs)


def _before_saving(storage: Any) -> None:
    """A pickled model shows only as the storages of its weights."""
    with _torch._C.DisableTorchFunction():
        dense = [each for each in weights() if each.layout == torch.strided]
        _check(each for each in dense if each.untyped_storage()._cdata == storage._cdata)


def _loads_nothing(storage: object, location: str) -> None:
    return None
