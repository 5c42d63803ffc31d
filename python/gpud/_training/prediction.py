"""Runs `gpud.predict` in a worker: finds the model, and makes batches of what the caller sent."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gpud._memory.storages import loaded
from gpud._runtime.cells import Cells
from gpud._system import origins
from gpud._system.errors import InvalidRequest
from gpud._training import inference
from gpud._training.nests import leaves, map_leaves
from gpud._wire.faults import listing

_DATA = "pass a tensor or an array, a tuple or dict of them, a Dataset or a DataLoader"
#: Given these, a transformers model also returns its loss, which is no example's output.
_TARGETS = ("label", "labels")


def predict(target: Any, data: Any, batch_size: int | None) -> Any:
    model = _find_model(target)
    is_typed = type(target) is loaded("gpud._training.learner", "Learner")
    call = _Call(model, target.forward if is_typed else model)
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size or inference.BATCH_SIZE)
    if _is_array(data) or isinstance(data, tuple | Mapping):
        inputs = call.select(data)
        examples = _length(inputs)
        if is_typed and isinstance(inputs, tuple) and len(inputs) == 1:
            return _as_grpc_does(target, inputs[0], batch_size)
        batches = call.split(inputs, batch_size or inference.BATCH_SIZE)
        return inference.predict(model, batches, examples, call)
    if isinstance(data, list | str | bytes) or not isinstance(data, Iterable):
        # A list could be of examples, of batches or of arguments.
        raise InvalidRequest(f"gpud.predict cannot take a {type(data).__name__}", _DATA)
    # fastai's loaders say how many of a batch's parts are inputs.
    if type(data).__module__.startswith("fastai."):
        call.count = getattr(data, "n_inp", call.count)
    pieces = (piece for batch in data for piece in call.split(call.select(batch), batch_size))
    return inference.predict(model, pieces, None, call)


def _as_grpc_does(learner: Any, values: Any, batch_size: int | None) -> Any:
    from gpud._training import calls, data, formats

    array = formats.to_numpy(values) if isinstance(values, torch.Tensor) else values
    column = data.Column("the data", array)
    return calls.predict(learner, column, batch_size or inference.BATCH_SIZE, lambda: None)


def _find_model(target: Any) -> torch.nn.Module:
    if isinstance(target, torch.nn.Module):
        return target
    if isinstance(model := getattr(target, "model", None), torch.nn.Module):
        return model
    held = getattr(target, "__dict__", {})
    if isinstance(target, Cells | dict):
        held = target if isinstance(target, dict) else origins.main()
    # A cell's variable may be a fastai learner or a trainer.
    inner = {f"{k}.model": getattr(v, "__dict__", {}).get("model") for k, v in list(held.items())}
    found = {k: v for k, v in (inner | held).items() if isinstance(v, torch.nn.Module)}
    # A loss or an activation has no parameters.
    found = {k: v for k, v in found.items() if list(v.parameters())} or found
    if "model" in found or len(set(map(id, found.values()))) == 1:
        return found.get("model", next(iter(found.values())))
    raise InvalidRequest(
        f"gpud.predict found {'several models' if found else 'no torch model'} "
        f"in this {type(target).__name__}" + (f": {listing(found)}" if found else ""),
        "pass the model's proxy, as in gpud.predict(learn.net, data)",
    )


def _is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, torch.Tensor) or bool(numpy and isinstance(value, numpy.ndarray))


def _length(inputs: object) -> int:
    lengths = set()
    for each in leaves(inputs):
        if not _is_array(each):
            raise InvalidRequest(f"an input of the model is a {type(each).__name__}", _DATA)
        lengths.add(each.shape[0] if each.ndim else 0)
    if len(lengths) > 1:
        message = f"the inputs have different lengths: {', '.join(map(str, sorted(lengths)))}"
        raise InvalidRequest(message, "the first axis of each must count the examples")
    if not any(lengths):
        raise InvalidRequest("the data holds no examples", "the first axis must count the examples")
    return int(lengths.pop())


def _parameters_of(model: torch.nn.Module) -> list[inspect.Parameter]:
    # torch.compile and DataParallel wrap a model in one that takes anything.
    children = dict(model.named_children())
    if "_orig_mod" in children:
        return _parameters_of(children["_orig_mod"])
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _parameters_of(children["module"])
    try:
        signature = inspect.signature(model.forward)
    except (TypeError, ValueError):  # TorchScript's methods may have none
        signature = inspect.signature(lambda *args, **kwargs: None)
    return list(signature.parameters.values())


class _Call:
    """Calls a model with the inputs among a batch's parts: a tuple of arguments, or a dict."""

    def __init__(self, model: torch.nn.Module, function: Callable[..., object]) -> None:
        self._function = function
        every = _parameters_of(model)
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        #: How many of a tuple's parts are inputs. The rest are targets.
        self.count = max(len(self._required), 1)
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        self._device = tensors[0].device if tensors else None
        self._float = next((each.dtype for each in tensors if each.is_floating_point()), None)

    def select(self, batch: Any) -> tuple[Any, ...] | dict[str, Any]:
        if isinstance(batch, tuple | list):
            return tuple(batch[: self.count])
        if not isinstance(batch, Mapping):
            return (batch,)
        if len(self._required) == 1 and self._required[0] not in batch:
            # The model takes the whole dict, which may also hold such things as file names.
            return ({k: v for k, v in batch.items() if all(map(_is_array, leaves(v)))},)
        return {
            key: value
            for key, value in batch.items()
            if key in self._required
            or (
                key not in _TARGETS
                and (key in self._names or (self._takes_any and _is_array(value)))
            )
        }

    def split(self, inputs: Any, batch_size: int | None) -> Iterator[tuple[Any, int]]:
        examples = _length(inputs)
        step, is_alone = batch_size or examples, len(leaves(inputs)) == 1
        for at in range(0, examples, step):
            rows = slice(at, at + step)
            yield (
                map_leaves(lambda values: self._place(values[rows], is_alone), inputs),  # noqa: B023
                min(step, examples - at),
            )

    def _place(self, values: Any, is_alone: bool) -> torch.Tensor:
        """A copy, since a model may change its input in place."""
        is_copy = not isinstance(values, torch.Tensor)
        if is_copy and values.dtype.kind not in "biufc":
            raise InvalidRequest(
                f"an array of type {values.dtype} cannot be a tensor", "pass numbers"
            )
        tensor: torch.Tensor = (
            torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
            if is_copy
            else values
        )
        # Of several inputs, some may be meant to be more precise than the weights.
        is_cast = tensor.dtype == torch.float64 or (is_alone and tensor.is_floating_point())
        dtype = self._float if is_cast else None
        return tensor.to(self._device or tensor.device, dtype or tensor.dtype, copy=not is_copy)

    def __call__(self, inputs: Any) -> object:
        return self._function(**inputs) if isinstance(inputs, dict) else self._function(*inputs)
