"""Calls a model for `gpud.predict`, with inputs on its device and of types that it takes."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable
from typing import Any

import torch

from gpud._system.errors import Error, InvalidRequest
from gpud._system.out_of_memory import is_out_of_memory
from gpud._training import conversion, trials
from gpud._training.arguments import Arguments
from gpud._training.nests import is_array, leaves, map_leaves


class Feeder:
    def __init__(self, model: torch.nn.Module, function: Callable[..., object]) -> None:
        self._model, self._function = model, function
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        self._device = tensors[0].device if tensors else torch.device("cpu")
        #: A model without weights runs where its inputs are.
        self._has_weights = bool(tensors)
        self._floats = next((each.dtype for each in tensors if each.is_floating_point()), None)
        #: The positions, among a batch's arrays, of those that take the type of the weights.
        self._converted: set[int] | None = None

    def __call__(self, batch: tuple[Arguments, dict[str, Any]]) -> object:
        inputs, labels = batch
        if self._converted is not None:
            return self._run(inputs, self._converted)
        outputs, self._converted = self._run_first(inputs)
        if labels:
            inputs, labels = map_leaves(_first_rows, batch)
            self._check_unused(inputs, labels, self._converted)
        return outputs

    def _run_first(self, inputs: Arguments) -> tuple[object, set[int]]:
        """The outputs, and the floats that had to be converted because the model refused them."""
        types = enumerate(map(_type_of, filter(is_array, leaves(inputs))))
        unlike = {at: t for at, t in types if t.is_floating_point and t != self._floats}
        if not (unlike and self._floats):
            return self._run(inputs, set()), set()
        restore = trials.save(self._model, self._device)
        try:
            return self._run(inputs, set()), set()
        except Exception as error:
            if isinstance(error, Error) or is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            restore()
            converted = self._fewest(inputs, unlike)
            return self._run(inputs, converted), converted

    def _fewest(self, inputs: Arguments, types: dict[int, torch.dtype]) -> set[int]:
        """Of several inputs, some may be meant to be more precise than the weights."""

        def takes(converted: set[int]) -> bool:
            return not trials.failed(self._attempt(lambda: self._run(inputs, converted, True)))

        converted = set(types)
        if len(converted) > 1 and not takes(converted):
            converted = {at for at in types if types[at] == torch.float64}
        for at in sorted(converted):
            if len(converted) > 1 and takes(converted - {at}):
                converted.remove(at)
        return converted

    def _run(
        self, inputs: Arguments, converted: set[int], is_trial: bool = False, /, **more: Any
    ) -> object:
        positions = itertools.count()

        def place(value: Any) -> Any:
            dtype = self._floats if is_array(value) and next(positions) in converted else None
            if dtype and not is_trial:
                value = conversion.convert(_as_tensor(value), dtype, "an input")
            return self._place(value, dtype)

        placed = map_leaves(place, inputs)
        if isinstance(placed, dict):
            return self._function(**placed, **more)
        return self._function(*placed, **more)

    def _place(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        """A copy, since a model may change its input in place."""
        if not is_array(value):
            return value
        tensor = _as_tensor(value)
        device = self._device if self._has_weights else tensor.device
        return tensor.to(device, dtype or tensor.dtype, copy=tensor is value)

    def _attempt(self, work: Callable[[], object]) -> object:
        return trials.attempt(self._model, self._device, work)

    def _check_unused(self, inputs: Arguments, labels: dict[str, Any], converted: set[int]) -> None:
        """Labels are left out, which is right only if the predictions do not depend on them."""

        def valid(value: Any) -> Any:
            # A test set's labels are often -1, which in a loss would ruin a GPU's context.
            tensor = self._place(value)
            return tensor.clamp(min=0) if is_array(tensor) and tensor.is_signed() else tensor

        given = self._attempt(lambda: self._run(inputs, converted, **map_leaves(valid, labels)))
        if trials.failed(given):
            return
        if trials.differ(self._attempt(lambda: self._run(inputs, converted)), given):
            few: Any = list(inputs) if isinstance(inputs, dict) else len(inputs)
            every = few + (list(labels) if isinstance(inputs, dict) else len(labels))
            raise InvalidRequest(
                f"the model's outputs depend on its `{next(iter(labels))}`",
                f"gpud.predict(learn, data, inputs={every!r}) passes them, "
                f"and inputs={few!r} does not",
            )


def _first_rows(value: Any) -> Any:
    """Enough for a trial, whose loss could need more memory than a whole batch's predictions."""
    return value[:4] if is_array(value) and value.ndim else value


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if value.dtype.kind not in "biufc":
        raise InvalidRequest(f"an array of type {value.dtype} cannot be a tensor", "pass numbers")
    return conversion.from_array(value)


def _type_of(value: Any) -> torch.dtype:
    return _as_tensor(value[:0] if value.ndim else value).dtype
