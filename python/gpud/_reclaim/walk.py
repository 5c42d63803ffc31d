"""Follows references from object to object, as far as the user would call it holding."""

from __future__ import annotations

import collections.abc
import contextlib
import enum
import gc
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpud._memory import heap, inspection
from gpud._memory.storages import Torch


class Kind(enum.Enum):
    #: Nothing is held through it: a module, a traceback, or the shell, which all lead everywhere.
    END = enum.auto()
    CLASS = enum.auto()
    #: It holds things with no use for them of its own: a list, a dict or a generator.
    CONTAINER = enum.auto()
    TENSOR = enum.auto()
    NODE = enum.auto()
    MODULE = enum.auto()
    SCRIPT = enum.auto()
    OPTIMIZER = enum.auto()
    DATA = enum.auto()
    OTHER = enum.auto()


_OF_THE_HEAP = {
    heap.CLASS: Kind.CLASS,
    heap.TENSOR: Kind.TENSOR,
    heap.NODE: Kind.NODE,
    heap.OPTIMIZER: Kind.OPTIMIZER,
}
_ENDS = (types.ModuleType, types.FrameType, types.TracebackType, BaseException)
_MACHINERY = ("gpud.", "IPython.", "ipykernel.")
_CONTAINERS = (
    collections.abc.Sequence,
    collections.abc.Mapping,
    collections.abc.Set,
    collections.abc.MappingView,
    collections.abc.Iterator,
)
#: Most objects are of these classes, which are here by id, so they take a short cut.
_PLAIN = set(map(id, (dict, list, tuple, set)))
_DATA = {
    "torch.utils.data.dataset.Dataset",
    "torch.utils.data.dataloader.DataLoader",
    "torch.utils.data.dataloader._BaseDataLoaderIter",
    "fastai.data.load.DataLoader",
    "fastai.data.core.DataLoaders",
    "fastai.data.core.FilteredBase",
    "lightning.pytorch.core.hooks.DataHooks",
    "pytorch_lightning.core.hooks.DataHooks",
}


def _classify(cls: type) -> Kind:
    if (kind := _OF_THE_HEAP.get(heap.classify(cls))) is not None:
        return kind
    names = set(map(inspection.full_name_of, inspection.bases(cls)))
    if "torch.nn.modules.module.Module" in names:
        return Kind.SCRIPT if "torch.jit._script.ScriptModule" in names else Kind.MODULE
    if issubclass(cls, _ENDS) or inspection.module_of(cls).startswith(_MACHINERY):
        return Kind.END
    if not names.isdisjoint(_DATA):
        return Kind.DATA
    # A metaclass can make a class unhashable.
    with contextlib.suppress(TypeError):
        if issubclass(cls, _CONTAINERS):
            return Kind.CONTAINER
    return Kind.OTHER


class Walker:
    """Use it within `Torch.unobserved`."""

    def __init__(self, torch: Torch) -> None:
        self.torch = torch
        self._kinds: dict[int, tuple[type, Kind]] = {}
        self._globals = {id(inspection.attributes(each)) for each in list(sys.modules.values())}

    def kind(self, value: object) -> Kind:
        if (known := self._kinds.get(id(cls := type(value)))) is None:
            known = self._kinds[id(cls)] = cls, _classify(cls)
        return known[1]

    def parts(self, value: Any) -> list[Any]:
        """What the value refers to, without what cannot lead to a tensor."""
        if id(value) in self._globals:
            return []
        if id(type(value)) in _PLAIN:
            return list(filter(gc.is_tracked, gc.get_referents(value)))
        if self.kind(value) is Kind.END:
            return []
        found = gc.get_referents(value)
        if type(value) is types.FunctionType:
            found = [each for each in found if each is not value.__globals__]
        return [*filter(gc.is_tracked, found), *self.native_parts(value)]

    def native_parts(self, value: Any) -> list[Any]:
        """What torch hides from the collector."""
        kind, held = self.kind(value), []
        if kind is Kind.TENSOR:
            held = self.torch.held_by_tensor(value)
        elif kind is Kind.NODE:
            held = self.torch.held_by_node(value)
        elif kind is Kind.SCRIPT and "_c" in inspection.attributes(value):
            held = self.torch.held_by_script(inspection.attributes(value)["_c"])
        return [each for _, each in held if each is not None]

    def holdings(self, value: object) -> list[Any]:
        """Its parts, without classes and autograd graphs."""
        found = self.parts(value)
        return [v for v in found if id(type(v)) in _PLAIN or self.kind(v) not in _NOT_HELD]

    def contents(self, value: object) -> Iterator[Any]:
        """What it holds directly or in containers."""

        def inside(each: object) -> list[Any]:
            return self.holdings(each) if self.kind(each) is Kind.CONTAINER else []

        found = reach(self.holdings(value), inside)
        return (each for each in found if self.kind(each) is not Kind.CONTAINER)


_NOT_HELD = (Kind.END, Kind.CLASS, Kind.NODE)


def reach(
    starts: Iterable[Any],
    parts: Callable[[Any], Iterable[Any]],
    seen: dict[int, Any] | None = None,
) -> Iterator[Any]:
    """Yields each object that is not in `seen` yet, and adds it, by its id."""
    seen = {} if seen is None else seen
    pending = list(starts)
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            yield value
            pending += parts(value)
