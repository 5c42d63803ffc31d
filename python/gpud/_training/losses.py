"""Defines the losses. Each checks and reshapes all of its targets before the first step.

On a GPU a label out of range would ruin the context, and a column of targets against a row of
outputs would broadcast into a wrong loss without any error.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from gpud._system.errors import InvalidRequest
from gpud._training import conversion, results, trials
from gpud._training.data import Column
from gpud._training.nests import tensors_in
from gpud._training.source import Source

#: The label that PyTorch leaves out of the loss.
_IGNORED = -100


@dataclass
class Setting:
    """What a loss is told about the model before the first step."""

    #: Its outputs for the first examples.
    sample: Any
    #: The type of its parameters.
    floats: torch.dtype
    device: torch.device
    #: `trials.attempt`, under the learner's autocast.
    attempt: Callable[[Callable[[], Any]], Any]

    def floats_for(self, targets: Column) -> torch.dtype:
        """A type that rounds targets no more than the outputs are, and none to half precision."""
        floats = self.floats
        if isinstance(self.sample, torch.Tensor) and self.sample.is_floating_point():
            floats = torch.promote_types(floats, self.sample.dtype)
        if conversion.holds(floats, targets.dtype):
            return floats
        return torch.promote_types(floats, torch.float32)


class Loss:
    is_built_in = True

    def select(self, outputs: Any) -> Any:
        """The part of the model's outputs that this loss takes."""
        return results.logits(outputs) if self.is_built_in else outputs

    def prepare(self, setting: Setting, targets: Column) -> tuple[Column, torch.dtype]:
        """Checks targets against a sample of outputs. Also says which type to give them."""
        raise NotImplementedError

    def __call__(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def weight(self, targets: Any, examples: int) -> int:
        """What a batch's loss counts for in a mean."""
        return examples

    def hits(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor | None:
        """For each answer, whether it is right, if this loss has such a thing."""
        return None


class _MeanSquaredError(Loss):
    def prepare(self, setting: Setting, targets: Column) -> tuple[Column, torch.dtype]:
        shape = _shape(setting.sample)
        if not _fits(targets, shape):
            raise _mismatch(shape, targets, "this loss needs one target for each output")
        targets.refuse_where(~np.isfinite(targets.array), "which is not finite", "drop that row")
        return _reshaped(targets, shape), setting.floats_for(targets)

    def __call__(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(outputs.to(targets.dtype), targets)


class _BinaryCrossEntropy(_MeanSquaredError):
    def prepare(self, setting: Setting, targets: Column) -> tuple[Column, torch.dtype]:
        prepared = super().prepare(setting, targets)
        _check_probabilities(targets, "BCE needs targets from 0 to 1")
        return prepared

    def __call__(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(outputs.to(targets.dtype), targets)

    def hits(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        return torch.eq(outputs > 0, targets > 0.5)


class _CrossEntropy(Loss):
    def prepare(self, setting: Setting, targets: Column) -> tuple[Column, torch.dtype]:
        shape = _shape(setting.sample)
        if not shape or shape[0] < 2:
            raise InvalidRequest(
                "cross-entropy needs an output for each of two or more classes, "
                f"but the model's outputs have the shape {_batch(shape)}",
                'for one output, use the loss "bce" or "mse"',
            )
        if targets.array.shape[1:] == shape:
            _check_probabilities(targets, "give a label or a probability of each class")
            return targets, setting.floats_for(targets)
        if not _fits(targets, shape[1:]):
            raise _mismatch(shape, targets, "cross-entropy needs one label for each example")
        labels = targets.array
        if labels.dtype.kind == "f":
            hint = 'labels are whole numbers; for regression, use the loss "mse"'
            targets.refuse_where(labels != np.floor(labels), "which is not a label", hint)
        is_bad = (labels < 0) | (labels >= np.int64(shape[0]))
        targets.refuse_where(
            is_bad & (labels != np.int64(_IGNORED)),
            f"which is out of range: the model has {shape[0]} classes, 0 to {shape[0] - 1}",
            "number the labels from 0, and give the model an output for each",
        )
        return _reshaped(targets, shape[1:]), torch.int64

    def __call__(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(outputs, targets)

    def weight(self, targets: Any, examples: int) -> int:
        return examples if targets.is_floating_point() else int((targets != _IGNORED).sum())

    def hits(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        labels = targets.argmax(1) if targets.is_floating_point() else targets
        return torch.eq(outputs.argmax(1), labels)[labels != _IGNORED]


class Own(Loss):
    """Stands for the loss that a model has returned itself."""

    def hits(self, outputs: Any, targets: Any) -> torch.Tensor | None:
        logits = self.select(outputs)
        if not (isinstance(logits, torch.Tensor) and isinstance(targets, torch.Tensor)):
            return None
        # Only one label for each example is clear. A language model shifts its labels, for one.
        is_labels = targets.dtype == torch.int64 and targets.shape == logits.shape[:1]
        if not (is_labels and logits.ndim == 2 and logits.shape[1] > 1):
            return None
        return _CrossEntropy().hits(logits, targets.to(logits.device))


class _Function(Loss):
    is_built_in = False

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function

    def prepare(self, setting: Setting, targets: Column) -> tuple[Column, torch.dtype]:
        sample, usual = setting.sample, targets
        if isinstance(sample, torch.Tensor) and _fits(targets, _shape(sample)):
            usual = _reshaped(targets, _shape(sample))
        elif _fits(targets, ()):
            usual = _reshaped(targets, ())
        dtype = torch.int64 if targets.array.dtype.kind in "iu" else setting.floats
        is_reshaped = usual.array.shape != targets.array.shape
        targets = self._better_shape(setting, usual, targets, dtype) if is_reshaped else targets
        is_rounded = targets.dtype.is_floating_point and not conversion.holds(dtype, targets.dtype)
        if is_rounded and not trials.failed(self._try(setting, targets, targets.dtype)[0]):
            dtype = targets.dtype
        targets.check_conversion(dtype)
        return targets, dtype

    def _better_shape(
        self, setting: Setting, usual: Column, saved: Column, dtype: torch.dtype
    ) -> Column:
        """Of two shapes, the one that the function takes without pairing all examples with all."""
        (one, one_size), (other, size) = (self._try(setting, t, dtype) for t in (usual, saved))
        if trials.failed(one) or trials.failed(other):
            return usual if trials.failed(other) else saved
        if one_size == size and trials.differ(one, other):
            raise InvalidRequest(
                f"the loss {self._name}() gives other values for {saved.title} in the shape "
                f"{saved.array.shape} than in {usual.array.shape}",
                "begin it with the shape that you mean, as in targets = targets.reshape(-1)",
            )
        return saved if size < one_size else usual

    def _try(self, setting: Setting, targets: Column, dtype: torch.dtype) -> tuple[Any, int]:
        """The loss for the first examples, or its error, and the largest tensor on the way."""
        outputs, sizes = setting.sample, _Sizes()  # type: ignore[no-untyped-call,unused-ignore]

        def work() -> Any:
            first = targets.take(torch.arange(min(2, len(targets))), dtype).to(setting.device)
            leaf = outputs
            if is_float := isinstance(outputs, torch.Tensor) and outputs.is_floating_point():
                leaf = outputs.detach().requires_grad_()
            # A loss that is an object may keep a state, such as a queue of earlier outputs.
            function = copy.deepcopy(self._function)
            with sizes:
                loss = function(leaf.clone() if is_float else leaf, first)
            # Some of torch's losses refuse mixed types only in the backward pass.
            if is_float and loss.requires_grad:
                torch.autograd.grad(loss.sum(), leaf, allow_unused=True)
            return loss

        return setting.attempt(work), sizes.largest

    def __call__(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        loss = self._function(outputs, targets)
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            return loss
        is_tensor = isinstance(loss, torch.Tensor)
        what = f"the shape {tuple(loss.shape)}" if is_tensor else type(loss).__name__
        raise InvalidRequest(
            f"the loss {self._name}() returned {what}, not a tensor with one number",
            "return the mean over the batch",
        )


class _Sizes(TorchDispatchMode):  # type: ignore[no-untyped-call,unused-ignore]
    largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(each.numel() for each in tensors_in(result))])
        return result


def named(name: str, source: Source) -> Loss:
    built_in = {
        "cross-entropy": _CrossEntropy,
        "mse": _MeanSquaredError,
        "bce": _BinaryCrossEntropy,
    }
    # A function in the source wins over a built-in loss of the same name.
    if not source.defines(name) and (found := built_in.get(name.lower().replace("_", "-"))):
        return found()
    hint = 'the loss is "cross-entropy", "mse", "bce", or a function in the source'
    return _Function(name, source.function(name, hint))


def _shape(sample: Any) -> tuple[int, ...]:
    """The shape of one example's outputs."""
    if not isinstance(sample, torch.Tensor):
        raise InvalidRequest(
            f"the model returned {type(sample).__name__}, and this loss needs one tensor",
            "return the tensor, or use a loss function of your own",
        )
    return tuple(sample.shape[1:])


def _batch(shape: tuple[int, ...]) -> str:
    return f"({', '.join(['N', *map(str, shape)])})"


def _fits(targets: Column, shape: tuple[int, ...]) -> bool:
    """Whether the shapes differ only in axes of length one."""
    return [n for n in targets.array.shape[1:] if n != 1] == [n for n in shape if n != 1]


def _reshaped(targets: Column, shape: tuple[int, ...]) -> Column:
    return replace(targets, array=targets.array.reshape(len(targets), *shape))


def _mismatch(shape: tuple[int, ...], targets: Column, hint: str) -> InvalidRequest:
    return InvalidRequest(
        f"{targets.title} has the shape {targets.array.shape}, "
        f"which does not go with the model's outputs, of shape {_batch(shape)}",
        hint,
    )


def _check_probabilities(targets: Column, hint: str) -> None:
    is_good = (targets.array >= 0) & (targets.array <= 1)
    targets.refuse_where(~is_good, "which is out of the range 0 to 1", hint)
