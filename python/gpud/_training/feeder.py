"""Calls a model for `gpud.predict`, with inputs on its device and of types that it takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from gpud._system.errors import InvalidRequest
from gpud._training import conversion, trials
from gpud._training.arguments import Arguments
from gpud._training.nests import is_array, leaves, map_leaves


class Feeder:
    def __init__(self, model: torch.nn.Module, function: Callable[..., object]) -> None:
        self._model, self._function = model, function
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        self._device = tensors[0].device if tensors else None
        self._floats = next((each.dtype for each in tensors if each.is_floating_point()), None)
        #: The positions, among a batch's arrays, of those that take the type of the weights.
        self._converted: set[int] | None = None

    def __call__(self, batch: tuple[Arguments, dict[str, Any]]) -> object:
        inputs, labels = batch
        if self._converted is None:
            self._converted = self._refused_floats(inputs)
            if labels:
                self._check_unused(inputs, labels)
        return self._run(inputs, self._converted)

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
        return tensor.to(self._device or tensor.device, dtype or tensor.dtype, copy=tensor is value)

    def _attempt(self, work: Callable[[], object]) -> object:
        return trials.attempt(self._model, self._device or torch.device("cpu"), work)

    def _refused_floats(self, inputs: Arguments) -> set[int]:
        """The floats that the model does not take in their own type."""
        types = dict(enumerate(map(_type_of, filter(is_array, leaves(inputs)))))
        unlike = {at for at, t in types.items() if t.is_floating_point and t != self._floats}

        def takes(converted: set[int]) -> bool:
            return not trials.failed(self._attempt(lambda: self._run(inputs, converted, True)))

        if not (unlike and self._floats) or takes(set()):
            return set()
        if not takes(unlike):
            # Perhaps the narrower ones are as they should be. Else the real call shows the error.
            unlike = {at for at in unlike if types[at] == torch.float64}
            if not takes(unlike):
                return set()
        for at in sorted(unlike):
            if len(unlike) > 1 and takes(unlike - {at}):
                unlike.remove(at)
        return unlike

    def _check_unused(self, inputs: Arguments, labels: dict[str, Any]) -> None:
        """Labels are left out, which is right only if the predictions do not depend on them."""

        def valid(value: Any) -> Any:
            # A test set's labels are often -1, which in a loss would ruin a GPU's context.
            tensor = self._place(value)
            return tensor.clamp(min=0) if is_array(tensor) and tensor.is_signed() else tensor

        converted = self._converted or set()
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


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if value.dtype.kind not in "biufc":
        raise InvalidRequest(f"an array of type {value.dtype} cannot be a tensor", "pass numbers")
    return conversion.from_array(value)


def _type_of(value: Any) -> torch.dtype:
    return _as_tensor(value[:0] if value.ndim else value).dtype
