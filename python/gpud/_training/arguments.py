"""Chooses the parts of a batch that a model gets. Where that is in doubt, the caller must say."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import torch

from gpud._system.errors import InvalidRequest
from gpud._training.nests import is_array, is_text
from gpud._wire.faults import listing

#: A tuple of arguments, or a dict of keywords.
Arguments = tuple[Any, ...] | dict[str, Any]
#: `predict`'s `inputs`: how many of a tuple's parts the model gets, or which keys of a dict.
Choice = int | tuple[str, ...] | None

#: Given these, many models also return their loss, which is no example's output.
_LABELS = ("label", "labels")
_MANY = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def signature_of(model: torch.nn.Module) -> inspect.Signature:
    # torch.compile and DataParallel wrap a model in one that takes anything.
    children = dict(model.named_children())
    if "_orig_mod" in children:
        return signature_of(children["_orig_mod"])
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return signature_of(children["module"])
    if (schema := getattr(model.forward, "schema", None)) is not None:
        return inspect.Signature([_from_script(each) for each in schema.arguments[1:]])
    try:
        return inspect.signature(model.forward)
    except (TypeError, ValueError):  # written in C
        return inspect.signature(lambda *args, **kwargs: None)


def _from_script(argument: Any) -> Parameter:
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


def may_be_data(parameter: Parameter) -> bool:
    """Whether an optional parameter could be meant for a tensor, and is not a switch."""
    return not isinstance(parameter.default, bool | str)


class Chooser:
    def __init__(self, model: torch.nn.Module, choice: Choice) -> None:
        self._choice = choice
        every = list(signature_of(model).parameters.values())
        self._named = {p.name: p for p in every if p.kind not in _MANY}
        self._required = [p.name for p in self._named.values() if p.default is p.empty]
        self._positional = [p for p in every if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self._optional = [p for p in every if p.name not in self._required]
        self._takes_any_key = any(p.kind is p.VAR_KEYWORD for p in every)

    def choose(self, batch: Any) -> tuple[Arguments, dict[str, Any]]:
        """The model's arguments, and the labels that it could also take."""
        if isinstance(batch, Mapping):
            return self._from_dict(batch)
        if self._is_by_name(batch):
            return self._from_dict(batch._asdict())
        return self._from_tuple(tuple(batch) if isinstance(batch, tuple | list) else (batch,))

    def _is_by_name(self, batch: Any) -> bool:
        """Whether it is a named tuple whose fields have the names of the model's parameters."""
        if not hasattr(batch, "_asdict") or isinstance(self._choice, int):
            return False
        return bool(self._choice or (self._required and {*self._required} <= {*batch._fields}))

    def _from_tuple(self, batch: tuple[Any, ...]) -> tuple[Arguments, dict[str, Any]]:
        if self._choice is not None:
            if not isinstance(self._choice, int) or self._choice > len(batch):
                message = f"inputs={self._choice!r} does not suit a batch of {len(batch)} parts"
                raise InvalidRequest(message, f"give a number up to {len(batch)}, as in inputs=1")
            return batch[: self._choice], {}
        count = max(sum(p.name in self._required for p in self._positional), 1)
        takes_many = any(p.kind is p.VAR_POSITIONAL for p in self._positional[:count])
        following = self._positional[-1:] if takes_many else self._positional[count:]
        labels = {}
        for part, parameter in zip(batch[count:], following, strict=False):
            if parameter.name in _LABELS:
                labels[parameter.name] = part
            elif may_be_data(parameter) or not is_array(part):
                raise InvalidRequest(
                    f"a batch has {len(batch)} parts, and one of them could be a target or "
                    f"the model's `{parameter.name}`",
                    "say how many are inputs: gpud.predict(learn, data, "
                    f"inputs={count + len(labels) + 1}) passes it, and inputs={count} does not",
                )
            else:
                break
        if len(batch) > count + len(labels):
            self._check_none_wanted(batch, count)
        return batch[:count], labels

    def _check_none_wanted(self, batch: tuple[Any, ...], count: int) -> None:
        """A part that is left over could be meant for a parameter that only a keyword reaches."""
        filled = {p.name for p in self._positional[:count]}
        for each in self._optional:
            if each.name not in (*filled, *_LABELS) and may_be_data(each):
                key = "mask" if each.kind in _MANY else each.name
                first = next(iter(self._named), "x")
                raise InvalidRequest(
                    f"a batch has {len(batch)} parts, and one of them could be a target or "
                    f"the model's `{each.name}`",
                    f"to pass it, make the batch a dict, as in dict({first}=..., {key}=...); "
                    f"gpud.predict(learn, data, inputs={count}) leaves it out",
                )

    def _from_dict(self, batch: Mapping[Any, Any]) -> tuple[Arguments, dict[str, Any]]:
        keys = self._choice
        if keys is not None:
            if isinstance(keys, int) or any(key not in batch for key in keys):
                message = f"inputs={keys!r} does not suit a batch with the keys {listing(batch)}"
                raise InvalidRequest(message, f"name some, as in inputs={list(batch)[:1]!r}")
            batch = {key: batch[key] for key in keys}
        if len(self._required) == 1 and self._required[0] not in batch:
            return (dict(batch),), {}
        if keys is not None:
            return dict(batch), {}
        taken = {k: v for k, v in batch.items() if k in self._named or self._takes_any_key}
        labels = {k: taken.pop(k) for k in _LABELS if k in taken and k not in self._required}
        spare = [k for k in batch if k not in taken and k not in _LABELS]
        spare = [key for key in spare if not is_text(batch[key])]
        unfilled = [k for k, p in self._named.items() if k not in batch and may_be_data(p)]
        if spare and (unfilled := [name for name in unfilled if name not in _LABELS]):
            raise InvalidRequest(
                f"the model does not take the batch's {listing(spare)}, "
                f"and would get nothing for its {listing(unfilled)}",
                "give the key the model's name for it, or leave it out: "
                f"gpud.predict(learn, data, inputs={list(taken)!r})",
            )
        return taken, labels
