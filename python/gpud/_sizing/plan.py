"""Describes the model and the step to be sized, in a form that can be sent to a worker."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from gpud._client.handle import Handle
from gpud._system.errors import InvalidRequest
from gpud._training.choices import OPTIMIZERS, PRECISIONS

Function = Callable[..., object]

LOSSES = ("cross-entropy", "mse", "bce")


@dataclass(frozen=True)
class Blank:
    """Stands for an input of zeros, so that the command line need not import torch."""

    shape: tuple[int, ...]
    dtype: str | None


@dataclass(frozen=True)
class NamedData:
    """Stands for an example of what `--data` names, which only a worker reads."""

    file: str
    #: The function in it, or None for a file of arrays.
    entry: str | None
    args: dict[str, str]
    workers: int | None
    inputs: str
    targets: str


@dataclass(frozen=True)
class Plan:
    factory: object
    sample: object
    target: object = None
    train: bool = True
    loss: Function | str | None = None
    optimizer: Function | str | None = None
    step: Function | str | None = None
    precision: str = "fp32"
    #: A Python file. With one, a string above may name one of its functions.
    source: str | None = None
    #: The arguments of that file's factory, as text.
    args: dict[str, str] | None = None
    #: The names of the inputs and targets, if the sample is split as typed training splits a batch.
    names: tuple[str, str] | None = None

    def checked(self) -> Plan:
        """Refuses what is plainly wrong before any worker starts."""
        if not callable(self.factory) and not isinstance(self.factory, Handle):
            hint = "pass a function that takes no arguments and returns an nn.Module"
            raise InvalidRequest(f"factory is {type(self.factory).__name__}, not a function", hint)
        if isinstance(self.sample, tuple) and {type(each) for each in self.sample} == {int}:
            hint = f"pass an example, such as torch.zeros({tuple(self.sample)})"
            raise InvalidRequest(f"sample={self.sample!r} looks like a shape", hint)
        _check("loss", self.loss, LOSSES, "loss(outputs) or loss(outputs, targets)")
        _check("optimizer", self.optimizer, OPTIMIZERS, "lambda p: torch.optim.SGD(p, lr=0.1)")
        _check("step", self.step, (), "step(model, batch, optimizer)")
        if not isinstance(self.precision, str) or self.precision not in PRECISIONS:
            hint = f"use one of {', '.join(PRECISIONS)}"
            raise InvalidRequest(f"precision={self.precision!r} is unknown", hint)
        if self.step is not None and (self.loss is not None or self.precision != "fp32"):
            hint = "compute the loss, and use torch.autocast, inside the step"
            raise InvalidRequest("step= takes the place of loss= and precision=", hint)
        if not self.train and (self.loss is not None or self.optimizer is not None):
            hint = "leave them out, or pass train=True"
            raise InvalidRequest("train=False uses no loss and no optimizer", hint)
        return self


def spelled(name: str) -> str:
    return name.lower().replace("_", "-")


def _check(what: str, given: object, names: Collection[str], example: str) -> None:
    if given is None or callable(given) or (isinstance(given, str) and spelled(given) in names):
        return
    shown = repr(given) if isinstance(given, str) else f"an instance of {type(given).__name__}"
    others = f", or one of {', '.join(names)}" if names else ""
    raise InvalidRequest(f"{what} cannot be {shown}", f"pass a function such as {example}{others}")
