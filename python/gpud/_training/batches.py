"""Splits a batch of the user's data into the model's arguments and the targets."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gpud._system.errors import InvalidRequest
from gpud._training import conversion, modes, safetensors, trials
from gpud._training.arguments import may_be_data, signature_of
from gpud._training.nests import is_array, is_text, map_leaves, tensors_in, walk
from gpud._wire import faults
from gpud._wire.faults import listing

#: The names by which targets are known, among a batch's keys and a model's parameters.
TARGETS = ("labels", "label", "targets", "target", "y")


@dataclass
class Call:
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    targets: Any = None
    #: Whether the targets are among the arguments, so that the model can return its loss.
    has_targets: bool = False


class Splitter:
    def __init__(
        self, model: torch.nn.Module, inputs: str, targets: str, offers_targets: bool
    ) -> None:
        """`inputs` and `targets` are the request's. A model that needs the targets always gets
        them, and one that can take them only if `offers_targets`."""
        self._inputs, self._targets, self._offers_targets = inputs, targets, offers_targets
        every = list(signature_of(model).parameters.values())
        self._named = {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._required = [p.name for p in self._named.values() if p.default is p.empty]
        self._positional = [p for p in every if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self._takes_many = any(p.kind is p.VAR_POSITIONAL for p in every)
        self._takes_any_key = any(p.kind is p.VAR_KEYWORD for p in every)
        #: Whether a model with one parameter gets a dict's one input, and not the dict.
        self.unwraps = False
        #: Whether that is in doubt for this data.
        self.could_unwrap = False

    def split(self, batch: Any, needs_targets: bool) -> Call:
        if isinstance(batch, Mapping):
            key = self._target_key(batch, needs_targets)
            inputs = {name: each for name, each in batch.items() if name != key}
            return self._with_targets(self._by_name(inputs, batch), batch.get(key), key)
        parts = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        count = self._count_inputs(parts, needs_targets)
        is_named = count == 1 and isinstance(parts[0], Mapping)
        call = self._by_name(parts[0], parts[0]) if is_named else Call(parts[:count])
        return self._with_targets(call, parts[count] if count < len(parts) else None, None)

    def _target_key(self, batch: Mapping[Any, Any], needs_targets: bool) -> Any:
        if self._targets:
            if needs_targets and self._targets not in batch:
                message = f'a batch has no key "{self._targets}"; it has {listing(batch)}'
                raise InvalidRequest(message, "name the targets' key, as with --targets")
            return self._targets
        keys = [key for key in TARGETS if key in batch and key not in self._keys()]
        if needs_targets and len(keys) > 1:
            message = f"any of a batch's {listing(keys)} could be the targets"
            raise InvalidRequest(message, f"say which, as with --targets {keys[0]}")
        return next(iter(keys), None)

    def _keys(self) -> list[str]:
        is_keys = self._inputs and not self._inputs.isdecimal()
        return [key.strip() for key in self._inputs.split(",")] if is_keys else []

    def _count_inputs(self, parts: tuple[Any, ...], needs_targets: bool) -> int:
        hint = "say how many of them the model gets, as with --inputs 1; the next is the target"
        if self._inputs.isdecimal() and 0 < int(self._inputs) <= len(parts):
            return int(self._inputs)
        if self._keys() and isinstance(parts[0], Mapping):
            return 1
        if self._inputs:
            message = f'the inputs "{self._inputs}" do not suit a batch of {len(parts)} parts'
            raise InvalidRequest(message, hint)
        if needs_targets:
            count = max(len(parts) - 1, 1)
            if count > len(self._positional) and not self._takes_many:
                message = f"a batch has {len(parts)} parts, too many for the model and a target"
                raise InvalidRequest(message, hint)
            return count
        count = max(sum(p.name in self._required for p in self._positional), 1)
        following = self._positional[-1:] if self._takes_many else self._positional[count:]
        for part, parameter in zip(parts[count:], following[:1], strict=False):
            is_named = count == 1 and isinstance(parts[0], Mapping)
            if parameter.name in TARGETS or is_named or is_text(part):
                break
            if may_be_data(parameter):
                raise InvalidRequest(
                    f"a batch has {len(parts)} parts, and one of them could be a target or "
                    f"the model's `{parameter.name}`",
                    hint,
                )
        return count

    def _by_name(self, inputs: Mapping[Any, Any], whole: Mapping[Any, Any]) -> Call:
        hint = "name the keys that the model gets, as with --inputs KEY,KEY"
        if keys := self._keys():
            if any(key not in inputs for key in keys):
                message = f"a batch has the keys {listing(whole)}, and not all of {listing(keys)}"
                raise InvalidRequest(message, hint)
            if self._required and not self._named.keys() & keys:
                return Call(tuple(inputs[key] for key in keys))
            return Call((), {key: inputs[key] for key in keys})
        data = [key for key in inputs if not is_text(inputs[key])]
        lacking = [name for name in self._required if name not in inputs]
        if lacking and lacking[0] == self._required[0] and lacking[0] not in whole:
            self.could_unwrap = len(data) == 1
            return Call((inputs[data[0]] if self.unwraps else whole,))
        taken = [k for k in inputs if k in self._named or (self._takes_any_key and k in data)]
        spare = [key for key in data if key not in taken]
        unfilled = [name for name, p in self._named.items() if name not in whole and may_be_data(p)]
        if spare and (unfilled := [name for name in unfilled if name not in TARGETS]):
            raise InvalidRequest(
                f"the model does not take the batch's {listing(spare)}, "
                f"and would get nothing for its {listing(unfilled)}",
                f"give the key the model's name for it, or {hint}",
            )
        return Call((), {key: inputs[key] for key in taken})

    def _with_targets(self, call: Call, targets: Any, key: Any) -> Call:
        call.targets = targets
        filled = {*(p.name for p in self._positional[: len(call.args)]), *call.keywords}
        free = [name for name in self._required if name not in filled]
        if self._offers_targets:
            free += [name for name in (key, *TARGETS) if name in self._named.keys() - filled]
        if free and targets is not None:
            call.keywords[free[0]], call.has_targets = targets, True
        return call


class Runner:
    """Runs a model on batches, in the first way that it takes them."""

    def __init__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        splitter: Splitter,
        title: str,
        checks: bool = True,
    ) -> None:
        """Unless it `checks` labels, it reads no value of a batch, which may then be a fake."""
        self._checks = checks
        self._model, self._device, self._splitter, self._title = model, device, splitter, title
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        self._floats = next(floats, torch.get_default_dtype())
        #: Whether floats take the type of the weights. None until a batch has been tried.
        self._converts: bool | None = None

    def run(self, batch: Any, needs_targets: bool) -> tuple[Call, Any]:
        if self._converts is None:
            self._choose(batch, needs_targets)
        call = self._splitter.split(batch, needs_targets)
        if call.has_targets and self._checks:
            _check_labels(self._model, call.targets, self._title)
        args, keywords = self.place((call.args, call.keywords), bool(self._converts))
        return call, self._model(*args, **keywords)

    def place(self, value: Any, converts: bool = False) -> Any:
        def move(leaf: Any) -> Any:
            if not is_array(leaf):
                return leaf.to(self._device) if _moves(leaf) else leaf
            tensor = leaf if isinstance(leaf, torch.Tensor) else conversion.from_array(leaf)
            if converts and tensor.is_floating_point():
                tensor = conversion.convert(tensor, self._floats, f"a batch of {self._title}")
            return tensor.to(self._device, non_blocking=not tensor.is_cuda)

        return map_leaves(move, value, _moves)

    def _choose(self, batch: Any, needs_targets: bool) -> None:
        splitter, self._converts = self._splitter, False
        call = splitter.split(batch, needs_targets)
        tensors = tensors_in((call.args, call.keywords))
        is_unlike = any(each.is_floating_point() and each.dtype != self._floats for each in tensors)
        if not (is_unlike or splitter.could_unwrap):
            return
        errors, run = [], functools.partial(self.run, batch, needs_targets)
        for unwraps in sorted({False, splitter.could_unwrap}):
            for converts in sorted({False, is_unlike}):
                splitter.unwraps, self._converts = unwraps, converts
                with modes.evaluating(self._model):
                    result = trials.attempt(self._model, self._device, run)
                if not trials.failed(result):
                    return
            errors.append(faults.explain(result))
        raise InvalidRequest(
            f"the model cannot take a batch of {self._title}: " + "\nor: ".join(errors),
            "check that the examples suit the model",
        )


def _check_labels(model: torch.nn.Module, labels: Any, title: str) -> None:
    """A bad label would ruin a GPU's context. Only transformers' classifiers say their range."""
    config = getattr(model, "config", None)
    classes = (
        getattr(config, "num_labels", 0) if type(model).__name__.endswith("Classification") else 0
    )
    has_one_label = getattr(config, "problem_type", None) in (None, "single_label_classification")
    if classes > 1 and has_one_label and getattr(labels, "dtype", None) == torch.int64:
        bad = labels[(labels >= classes) | ((labels < 0) & (labels != -100))]
        if len(bad):
            raise InvalidRequest(
                f"a batch of {title} has the label {bad[0].item()}, which is out of range: "
                f"the model has {classes} classes, 0 to {classes - 1}",
                "number the labels from 0, and give the model an output for each",
            )


def _moves(value: Any) -> bool:
    """Whether it is something like a packed sequence or a graph, which knows how to move."""
    return callable(getattr(value, "to", None))


def count(call: Call) -> int:
    """How many examples there are."""
    value: Any = (
        call.targets
        if is_array(call.targets)
        else next(iter([*call.args, *call.keywords.values()]), None)
    )
    while isinstance(value, Mapping):
        value = next(iter(value.values()))
    return len(value) if getattr(value, "ndim", 1) and hasattr(value, "__len__") else 1


def writes(batch: Any) -> int:
    """A count that rises when one of its tensors is changed in place."""
    return sum(each._version for each in tensors_in(batch) if not each.is_inference())


def digest(batch: Any) -> str:
    """The same for the same values, in every process."""
    summed = hashlib.sha256()

    def add(value: Any, depth: int) -> None:
        for _, leaf in walk(value):
            if isinstance(leaf, torch.Tensor):
                dense = leaf.values() if leaf.is_nested else leaf.to_dense()
                summed.update(safetensors.raw_bytes(dense))
            elif isinstance(leaf, str | bytes | int | float):
                summed.update(repr(leaf).encode())
            elif hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != "O":
                summed.update(leaf.tobytes())
            elif depth:
                add(getattr(leaf, "__dict__", None), depth - 1)

    add(batch, 3)
    return summed.hexdigest()
