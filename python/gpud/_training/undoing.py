"""Undoes what a trial does to a model's attributes and variables, in place or by assignment."""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from gpud._system.errors import InvalidRequest
from gpud._training import safetensors
from gpud._training.tables import TORCHS_OWN, Search, Table

Step = Callable[[], None]

#: The smallest arrays are copied, up to this much. The rest are data, which a model only reads.
_MOST_BYTES = 64 << 20


def save(model: torch.nn.Module) -> list[Step]:
    """The steps that put the attributes back as they are now."""
    tables = list(Search(model).tables.values())
    parts = _parts([v for table in tables for k, v in table.items() if k not in TORCHS_OWN])
    # Hooks go with the flag that says that they have been installed.
    hooks = [v for table in tables for k, v in table.items() if k in TORCHS_OWN and "hook" in k]
    steps: list[Step] = [functools.partial(_reassign, each, dict(each)) for each in tables]
    # A lazy layer drops its hooks and changes its class at its first call, even if it has weights.
    lazy = [each for each in model.modules() if isinstance(each, LazyModuleMixin)]
    steps += [functools.partial(setattr, each, "__class__", type(each)) for each in lazy]
    return [*steps, *_of_containers([*hooks, *parts]), *_of_generators(parts), *_of_arrays(parts)]


def _reassign(table: Table, saved: dict[str, Any]) -> None:
    for name in table.keys() - saved.keys():
        del table[name]
    for name, value in saved.items():
        if name not in table or table[name] is not value:
            table[name] = value


def _parts(values: list[Any]) -> list[Any]:
    found = {}
    for value in values:
        if (cls := type(value)) not in (bool, int, float, str) and id(value) not in found:
            found[id(value)] = value
            if issubclass(cls, dict | list | tuple | set | collections.deque):
                values += value.values() if issubclass(cls, dict) else value
    return list(found.values())


def _of_containers(parts: list[Any]) -> Iterator[Step]:
    for each in parts:
        if issubclass(type(each), dict | list | set | collections.deque):
            yield functools.partial(_refill, each, _copy_of(each))


def _copy_of(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, saved: Any) -> None:
    now, before = ([*e, *e.values()] if isinstance(e, dict) else e for e in (container, saved))
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _of_arrays(parts: list[Any]) -> Iterator[Step]:
    room = _MOST_BYTES
    for each in sorted(filter(_is_writable_array, parts), key=operator.attrgetter("nbytes")):
        if (room := room - each.nbytes) >= 0:
            copy = each.clone() if type(each) is torch.Tensor else each.copy()
            yield functools.partial(_overwrite, each, copy)
        elif type(each) is torch.Tensor and not each.is_inference():
            yield functools.partial(_check_unwritten, each, each._version)


def _check_unwritten(tensor: torch.Tensor, version: int) -> None:
    if tensor._version != version:
        raise InvalidRequest(
            f"a trial of the model wrote to a tensor of shape {tuple(tensor.shape)}, which is too "
            "large to put back",
            'create the learner again, with self.register_buffer("name", tensor) in the model',
        )


def _is_writable_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        is_number = safetensors.is_dense(value) and value.dtype is not safetensors.PACKED
        return is_number and not (value.requires_grad or value.is_meta)
    is_numpys = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return bool(is_numpys and value.flags.writeable and not value.dtype.hasobject)


def _overwrite(target: Any, copy: Any) -> None:
    # A NaN differs from itself, and that is no change.
    if (
        target.shape == copy.shape
        and ((target != copy) & ((copy == copy) | (target == target))).any()
    ):
        target[...] = copy


def _of_generators(parts: list[Any]) -> Iterator[Step]:
    # `gpud.predict` also works where numpy is not installed.
    if "numpy" in sys.modules:
        from gpud._training import generators

        found = list(filter(None, map(generators.behind, parts)))
        yield functools.partial(generators.restore, found, generators.states(found))
