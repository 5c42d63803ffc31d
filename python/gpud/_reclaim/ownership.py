"""Decides what goes with a destroyed object, and what stays.

All that the object holds goes, except:

- what a variable names directly, and what another object holds too;
- data sets and loaders;
- a tensor that a variable has in a container, or a library in a cache. It may be a batch, a result
  or what the model was made from. Weights, gradients and optimisers' state go even so, as do views
  and the entries of a `state_dict()`.

An optimiser holds its state, and not the weights.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gpud._memory import inspection
from gpud._reclaim import names
from gpud._reclaim.census import BASE, base_of, storages_of
from gpud._reclaim.walk import Kind, Walker, reach

_MODULES = (Kind.MODULE, Kind.SCRIPT)


class Ownership:
    def __init__(self, obj: object, walker: Walker) -> None:
        self._obj, self._walker = obj, walker
        self._has_weights: dict[int, bool] = {}
        #: All that the object holds, and the object, by id.
        self.held: dict[int, Any] = {}
        self.tensors = self._tensors_in(reach([obj], self._parts, self.held))
        #: The models and optimisers among them.
        self._learning = {k: each for k, each in self.held.items() if self._learns(each)}
        #: What is kept, by id, and the reason for each storage, by its address.
        self._kept: dict[int, Any] = {id(obj): obj}
        self.reasons: dict[int, str] = {}
        #: What variables have only in containers.
        self._listed: dict[int, Any] = {id(obj): obj}
        #: What goes even from a container, by id.
        self._learned = self._with_inner(self._weights_and_state())
        buffers = [t for each in self._learning.values() for t in _registered(each, "_buffers")]
        essential = (*self._learned.values(), *self._with_inner(buffers).values())
        #: The storages that go with every view of them, unless they are kept.
        self._essential = self._storages(each for each in essential if base_of(each) is None)

    def has_models(self) -> bool:
        return bool(self._learning)

    def is_empty(self) -> bool:
        return not self.tensors and self._walker.kind(self._obj) not in (*_MODULES, Kind.OPTIMIZER)

    def decide(self) -> tuple[list[Any], list[Any], set[int]]:
        """The objects and the tensors that go, and the storages that go with every view of them."""
        self._keep_what_variables_have()
        data = [each for each in self.held.values() if self._walker.kind(each) is Kind.DATA]
        self._keep(data, "it is data")
        del self._kept[id(self._obj)]
        objects = [each for key, each in self._learning.items() if key not in self._kept]
        tensors = [
            each
            for each in self.tensors
            if id(each) not in self._kept and self.reasons.keys().isdisjoint(self._storages([each]))
        ]
        if self._walker.kind(self._obj) is Kind.TENSOR:
            tensors.append(self._obj)
        elif id(self._obj) not in self._learning:
            objects.append(self._obj)
        return objects, tensors, self._essential - self.reasons.keys()

    def is_in_use(self, value: object) -> bool:
        """After `decide`: whether the user has it, other than through the object."""
        return id(value) in self._kept or id(value) in self._listed

    def state_of(self, optimizer: object, weights: set[int]) -> list[Any]:
        """The tensors that the optimiser keeps for these weights, which are given by id."""
        state = inspection.attributes(optimizer).get("state")
        entries = list(dict.items(state)) if isinstance(state, dict) else []
        values = [value for weight, value in entries if id(weight) in weights]
        return self._tensors_in(self._without_weights(self._walker.contents(values)))

    def _keep_what_variables_have(self) -> None:
        """A storage's first reason is the one that is told, so the most useful come first."""
        variables, of_libraries = list(names.of_the_user()), list(names.of_libraries(self.held))
        for name, title, value in variables:
            if name and self._is_a_part(value):
                self._keep([value], f"{title} names it (gpud.destroy({name}) frees it)")
        for _, title, value in (*variables, *of_libraries):
            if id(value) in self.held or self._is_a_part(value):
                self._keep([value], f"{title} holds it too")
        for _, title, value in variables:
            self._follow(value, f"{title} holds it too")
        for _, title, value in of_libraries:
            if type(value) is names.CACHE:
                cached = self._tensors_in(self._walker.contents(value))
                self._follow(cached, f"{title} holds it too")

    def _is_a_part(self, value: Any) -> bool:
        """A model, an optimiser, or a tensor that is not just a view."""
        if self._walker.kind(value) is Kind.TENSOR:
            return id(value) in self.held or base_of(value) is None
        return id(value) in self._learning

    def _follow(self, value: object, reason: str) -> None:
        """Passes through containers, and keeps what the other objects in them hold."""
        walker = self._walker

        def inside(each: Any) -> list[Any]:
            if walker.kind(each) is not Kind.CONTAINER:
                return []
            found = walker.holdings(each)
            if _is_state_dict(each):
                return [t for t in found if not self._is_essential(t)]
            return found

        for each in reach([value], inside, self._listed):
            if (kind := walker.kind(each)) is Kind.TENSOR:
                is_view = base_of(each) is not None and self._is_essential(each)
                if not is_view and id(each) not in self._learned:
                    self._keep([each], reason)
            elif names.is_users_class(each):
                self._keep(walker.holdings(each), reason)
            elif kind not in (Kind.CONTAINER, Kind.CLASS) and id(each) not in self._learning:
                self._keep([each], reason)

    def _is_essential(self, value: Any) -> bool:
        """Whether it is a tensor on the memory of a weight, a buffer or a state, or on none."""
        if self._walker.kind(value) is not Kind.TENSOR:
            return False
        storages = self._storages(self._with_inner([value]).values())
        return not storages or not self._essential.isdisjoint(storages)

    def _keep(self, values: Iterable[Any], reason: str) -> None:
        for storage in self._storages(self._tensors_in(reach(values, self._parts, self._kept))):
            self.reasons.setdefault(storage, reason)

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = self._walker.kind(value)
        if kind is Kind.OPTIMIZER:
            return self._without_weights(self._walker.contents(value))
        return () if kind is Kind.CLASS else self._walker.holdings(value)

    def _without_weights(self, values: Iterable[Any]) -> Iterator[Any]:
        for each in values:
            kind = self._walker.kind(each)
            is_weight = kind is Kind.TENSOR and (
                BASE.requires_grad.__get__(each) or issubclass(type(each), torch.nn.Parameter)
            )
            if not is_weight and kind not in _MODULES:
                yield each

    def _learns(self, value: Any) -> bool:
        """A module without weights is a loss, a metric or a transform, which may be used again."""
        kind = self._walker.kind(value)
        if kind is Kind.MODULE and id(value) not in self._has_weights:
            self._has_weights[id(value)] = False
            self._has_weights[id(value)] = any(
                each is not None for each in _registered(value, "_parameters")
            ) or any(map(self._learns, _registered(value, "_modules")))
        return self._has_weights.get(id(value), kind in (Kind.SCRIPT, Kind.OPTIMIZER))

    def _weights_and_state(self) -> list[Any]:
        found = [self._obj]
        for each in self._learning.values():
            is_module = self._walker.kind(each) is Kind.MODULE
            found += _registered(each, "_parameters") if is_module else self._parts(each)
        return found

    def _with_inner(self, values: list[Any]) -> dict[int, Any]:
        """The tensors among these, with their gradients and the tensors that they wrap, by id."""
        walker = self._walker

        def inside(each: Any) -> Iterable[Any]:
            return walker.contents(each) if walker.kind(each) is Kind.TENSOR else ()

        return {id(each): each for each in self._tensors_in(reach(values, inside))}

    def _tensors_in(self, values: Iterable[Any]) -> list[Any]:
        return [each for each in values if self._walker.kind(each) is Kind.TENSOR]

    def _storages(self, tensors: Iterable[Any]) -> set[int]:
        return {storage._cdata for each in tensors for storage in storages_of(each)}


def _is_state_dict(value: object) -> bool:
    return type(value) is collections.OrderedDict and "_metadata" in vars(value)


def _registered(module: object, register: str) -> list[Any]:
    found = inspection.attributes(module).get(register)
    return list(dict.values(found)) if isinstance(found, dict) else []
