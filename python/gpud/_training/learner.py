"""Holds a typed learner's model, loss, optimiser and progress through the data."""

from __future__ import annotations

import contextlib
import secrets
from dataclasses import dataclass
from typing import Any

import torch

from gpud._adapters.torch import version
from gpud._system import grant
from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training import attributes, inference, losses, modes, randomness
from gpud._training.choices import OPTIMIZERS
from gpud._training.schedules import Schedule
from gpud._training.source import Source

_ADAM_SETTINGS = {"lr", "weight_decay", "beta1", "beta2", "eps"}
_SGD_SETTINGS = {"lr", "weight_decay", "momentum", "nesterov"}


@dataclass
class Settings:
    loss: str
    precision: str
    #: Its "kind", and the settings that were given.
    optimizer: dict[str, Any]


@dataclass
class Place:
    """How far training has come."""

    step: int = 0
    #: How many epochs have ended or been abandoned.
    epochs: int = 0
    #: The examples of the present epoch that have been seen, and the sum of their losses.
    seen: int = 0
    loss_sum: float = 0.0
    #: The number of examples and the shuffle setting with which the present epoch began.
    examples: int = 0
    shuffle: bool = True
    #: The digest of the data that the present epoch is part of the way through, if it is known.
    data: str | None = None

    def end_epoch(self) -> None:
        self.epochs += 1
        self.seen, self.loss_sum, self.data = 0, 0.0, None


class Learner:
    # Snapshots of the first release lack these attributes, so the class has their defaults.
    #: The source's name and text, and the entry and arguments that built the model.
    source: tuple[str, str] | None = None
    entry: tuple[str, dict[str, str]] | None = None
    #: Whether no loss was named, so that one which the model returns is used.
    prefers_own_loss = False
    #: The states of the global generators from which every function that makes data starts.
    origin: list[Any] | None = None
    #: Its place in such data. `resuming` writes and reads it.
    bookmark: dict[str, Any] | None = None
    schedule: Schedule | None = None
    #: The file to which it has written its best weights. `saving` writes and reads it.
    best: dict[str, Any] | None = None
    #: The fingerprints of the model's attributes as it was built.
    built: dict[str, str] | None = None

    def __init__(
        self, source: Source, entry: str, args: dict[str, str], settings: Settings, seed: int | None
    ) -> None:
        self.settings, self.place = settings, Place()
        self.source, self.entry = (source.name, source.text), (entry, args)
        self.device = _device()
        self.loss = losses.named(settings.loss, source)
        if seed is not None:
            randomness.seed(seed)
        #: The state from which the present epoch's order is drawn.
        self.shuffler = (
            torch.Generator()
            .manual_seed(secrets.randbits(63) if seed is None else seed)
            .get_state()
        )
        self.model = source.build(entry, args).to(self.device)
        modes.start_training(self.model)
        self.built = attributes.fingerprints(self.model)
        self.optimizer = _optimizer(self.model, **settings.optimizer)
        self.scaler = None
        if settings.precision == "fp16":
            version.require(DaemonError)
            self.scaler = torch.amp.grad_scaler.GradScaler(self.device.type)

    @property
    def float_type(self) -> torch.dtype:
        floats = (each.dtype for each in self.model.parameters() if each.is_floating_point())
        return next(floats, torch.get_default_dtype())

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return inference.autocast(self.device, self.settings.precision)

    def forward(self, inputs: torch.Tensor) -> Any:
        with self.autocast():
            outputs = self.model(inputs)
        if isinstance(outputs, torch.Tensor):
            return inference.with_batch_axis(outputs, len(inputs))
        return outputs

    def score(self, inputs: torch.Tensor, targets: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """The outputs and the loss."""
        outputs = self.loss.select(self.forward(inputs))
        with self.autocast():
            return outputs, self.loss(outputs, targets)


def _device() -> torch.device:
    if not grant.gpus():
        return torch.device("cpu")
    version.require_cuda()
    return torch.device("cuda")


def _optimizer(model: torch.nn.Module, kind: str, **given: Any) -> torch.optim.Optimizer | None:
    """None for a model with nothing to train, which can still predict."""
    make = getattr(torch.optim, OPTIMIZERS[kind])
    allowed = _SGD_SETTINGS if kind == "sgd" else _ADAM_SETTINGS
    if foreign := sorted(given.keys() - allowed):
        raise InvalidRequest(
            f"{make.__name__} has no setting {foreign[0]}",
            f"its settings are {', '.join(sorted(allowed))}",
        )
    if given.get("nesterov") and not given.get("momentum"):
        raise InvalidRequest("nesterov needs a momentum", "give one, such as 0.9")
    if "beta1" in allowed:
        given["betas"] = given.pop("beta1", 0.9), given.pop("beta2", 0.999)
    if not any(each.requires_grad for each in model.parameters()):
        return None
    optimizer: torch.optim.Optimizer = make(model.parameters(), **{"lr": 1e-3} | given)
    return optimizer
