"""Switches a model between training and evaluation, and keeps the modes that its author chose."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


def start_training(model: nn.Module) -> None:
    """Leaves the modes as they were built, unless the model came in eval mode as loaded ones do."""
    _train_but(list(model.modules()) if model.training else _frozen_parts(model), model)


def train_unless_frozen(model: nn.Module) -> None:
    _train_but(_frozen_parts(model), model)


def _frozen_parts(model: nn.Module) -> list[nn.Module]:
    """The modules whose parameters are all frozen, and everything inside them."""
    if {each.requires_grad for each in model.parameters()} == {False}:
        return list(model.modules())
    return [part for child in model.children() for part in _frozen_parts(child)]


def _train_but(kept: list[nn.Module], model: nn.Module) -> None:
    in_eval = [each for each in kept if not each.training]
    # A model's own `train` may freeze parts too, so it is always called.
    model.train()
    for each in in_eval:
        each.training = False


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each submodule then gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # A model's own `train` may do more than set flags, such as take merged weights apart.
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode
