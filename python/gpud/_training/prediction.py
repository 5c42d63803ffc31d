"""Runs `gpud.predict` in a worker: finds the model, and makes batches of what the caller sent."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gpud._memory.storages import loaded
from gpud._runtime.cells import Cells
from gpud._system import origins
from gpud._system.errors import InvalidRequest
from gpud._training import inference
from gpud._training.arguments import Arguments, Choice, Chooser
from gpud._training.feeder import Feeder
from gpud._training.nests import is_array, is_text, leaves, map_leaves
from gpud._wire.faults import listing

_DATA = "pass a tensor or an array, a tuple or dict of them, a Dataset or a DataLoader"


def predict(target: Any, data: Any, batch_size: int | None, choice: Choice) -> Any:
    model = _find_model(target)
    is_typed = type(target) is loaded("gpud._training.learner", "Learner")
    # fastai's loaders say how many of a batch's parts are inputs.
    if choice is None and type(data).__module__.startswith("fastai."):
        choice = getattr(data, "n_inp", None)
    chooser = Chooser(model, choice)
    feeder = Feeder(model, target.forward if is_typed else model)
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size or inference.BATCH_SIZE)
    if is_array(data) or isinstance(data, tuple | Mapping):
        parts = chooser.choose(data)
        examples, inputs = _length(parts[0]), parts[0]
        if is_typed and isinstance(inputs, tuple) and len(inputs) == 1 and is_array(inputs[0]):
            return _as_grpc_does(target, inputs[0], batch_size)
        batches = _split(parts, batch_size or inference.BATCH_SIZE, is_collated=False)
        return inference.predict(model, batches, examples, feeder, is_marked=True)
    if isinstance(data, list | str | bytes) or not isinstance(data, Iterable):
        # A list could be of examples, of batches or of arguments.
        raise InvalidRequest(f"gpud.predict cannot take a {type(data).__name__}", _DATA)
    chosen = map(chooser.choose, data)
    pieces = (piece for each in chosen for piece in _split(each, batch_size, is_collated=True))
    return inference.predict(model, pieces, None, feeder, is_marked=True)


def _as_grpc_does(learner: Any, values: Any, batch_size: int | None) -> Any:
    from gpud._training import calls, data, formats

    array = formats.to_numpy(values) if isinstance(values, torch.Tensor) else values
    column = data.Column("the data", array)
    return calls.predict(learner, column, batch_size or inference.BATCH_SIZE, lambda: None, True)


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


def _has_rows(value: Any) -> bool:
    return is_array(value) and value.ndim > 0


def _length(inputs: Arguments) -> int:
    lengths = {each.shape[0] for each in leaves(inputs) if _has_rows(each)}
    if len(lengths) > 1:
        message = f"the inputs have different lengths: {', '.join(map(str, sorted(lengths)))}"
        raise InvalidRequest(message, "the first axis of each must count the examples")
    if not lengths:
        raise InvalidRequest("no input of the model is a tensor or an array with an axis", _DATA)
    if not any(lengths):
        raise InvalidRequest("the data holds no examples", "the first axis must count the examples")
    return int(lengths.pop())


def _split(
    parts: tuple[Arguments, dict[str, Any]], batch_size: int | None, is_collated: bool
) -> Iterator[tuple[Any, int]]:
    """Batches of the inputs and labels. What has no row for each example goes whole to each."""
    examples = _length(parts[0])
    step = batch_size or examples

    def is_column(value: Any) -> bool:
        """Whether it is a list with an item for each example, as a loader makes of file names."""
        is_list = isinstance(value, list | tuple)
        return is_list and len(value) == examples and not any(map(is_array, leaves(value)))

    def check(value: Any) -> None:
        # A loader makes lists of its examples' strings. Any other list could be an option.
        if is_column(value) and not (is_collated and is_text(value)):
            raise InvalidRequest(
                f"the list {reprlib.repr(value)} is as long as the data, "
                "so it could have an item for each example or be an option for all",
                "to split it, pass torch.tensor(values) or numpy.array(values, dtype=object); "
                "to give it whole to each batch, pass collections.UserList(values)",
            )

    if step < examples:
        map_leaves(check, parts[0], is_column)

    def rows_from(at: int) -> Any:
        def cut(value: Any) -> Any:
            rows = value[at : at + step] if _has_rows(value) or is_column(value) else value
            return rows.tolist() if is_array(rows) and rows.dtype == object else rows

        return map_leaves(cut, parts, is_column)

    return ((rows_from(at), min(step, examples - at)) for at in range(0, examples, step))
