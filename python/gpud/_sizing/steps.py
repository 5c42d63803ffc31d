"""Runs one training or inference step of a plan. Traces and probes share this code."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from gpud._sizing.batches import Example
from gpud._sizing.plan import Plan, spelled
from gpud._system.errors import InvalidRequest
from gpud._training import modes, results
from gpud._training.arguments import signature_of
from gpud._training.batches import Runner, Splitter
from gpud._training.choices import OPTIMIZERS
from gpud._training.inference import autocast
from gpud._training.nests import tensors_in

_LOSSES: dict[str, Callable[..., Any]] = {
    "cross-entropy": nn.functional.cross_entropy,
    "mse": nn.functional.mse_loss,
    "bce": nn.functional.binary_cross_entropy_with_logits,
}
_TAKE_LABELS = (nn.functional.cross_entropy, nn.functional.nll_loss)


class Stepper:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        """Reads the example now, since that needs real tensors and the rest may run with fakes."""
        self._plan, self._device = plan, device
        self._sample = Example(plan.sample, "sample")
        self._target = None if plan.target is None else Example(plan.target, "target")
        loss = plan.loss
        self._loss = _LOSSES[spelled(loss)] if isinstance(loss, str) else loss
        self._loss_takes_targets = self._loss is not None and not _takes(self._loss, None)

    def make_model(self) -> nn.Module:
        factory: Any = self._plan.factory
        model = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
        if not isinstance(model, nn.Module):
            hint = "return the model alone, and pass its loss, optimiser or step apart"
            raise InvalidRequest(f"the factory gave {type(model).__name__}, not an nn.Module", hint)
        return model

    def build(
        self, model: nn.Module, prepare: Callable[[nn.Module], None] = lambda model: None
    ) -> None:
        prepare(model)
        self.model = model.to(self._device)
        if self._plan.train:
            modes.train_unless_frozen(model)
        else:
            model.eval()
        if isinstance(self._loss, nn.Module):
            # The loss may hold class weights, or a whole network.
            prepare(self._loss)
            self._loss.to(self._device)
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        self._floats = next(floats, torch.get_default_dtype())
        self._optimizer: Any = self._make_optimizer() if self._plan.train else None
        self._runner = None
        if names := self._plan.names:
            splitter = Splitter(model, *names, self._plan.train and self._loss is None)
            self._runner = Runner(model, self._device, splitter, "the data", checks=False)

    def weights(self) -> list[torch.Tensor]:
        every = [*self.model.parameters(), *self.model.buffers()]
        return [each for each in every if not nn.parameter.is_lazy(each)]

    def step(self, size: int) -> None:
        batch = self._sample.batch(size, self._device, self._floats)
        targets = self._target and self._target.batch(size, self._device, self._floats)
        with torch.set_grad_enabled(self._plan.train):
            if callable(step := self._plan.step):
                arguments = self.model, batch if targets is None else (batch, targets)
                step(*arguments, *([self._optimizer] if _takes(step, *arguments, None) else []))
                return
            if targets is None and not self._runner and self._ends_with_targets(batch):
                batch, targets = batch[:-1], batch[-1]
            if self._optimizer is not None:
                self._optimizer.zero_grad()
            with autocast(self._device, self._plan.precision):
                if self._runner:
                    outputs, targets = self._run_as_typed(self._runner, batch)
                else:
                    outputs = self._forward(batch)
                loss = self._score(outputs, targets) if self._plan.train else None
            if loss is not None:
                loss.backward()
                self._optimizer.step()

    def _make_optimizer(self) -> Any:
        trained = [each for each in self.model.parameters() if each.requires_grad]
        if not trained:
            raise InvalidRequest("the model has no parameter to train", "size it for inference")
        make = self._plan.optimizer or "adam"
        if isinstance(make, str):
            return getattr(torch.optim, OPTIMIZERS[spelled(make)])(trained, lr=1e-3)
        if not hasattr(optimizer := make(trained), "zero_grad"):
            message = f"the optimizer function gave {type(optimizer).__name__}"
            raise InvalidRequest(message, "return a torch.optim.Optimizer of the parameters")
        return optimizer

    def _ends_with_targets(self, batch: object) -> bool:
        """Whether the sample is a data set's (input, label)."""
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            return False
        if not _takes(self.model, *batch[:-1]):
            return False
        if (is_whole := _takes(self.model, *batch)) and self._loss_takes_targets:
            raise InvalidRequest(
                "the sample's last item could be an input of the model or the loss's target",
                "give the label apart, as in sample=(x, mask), target=y, or name the inputs "
                'in a dict, as in {"x": x, "mask": mask}',
            )
        return not is_whole

    def _run_as_typed(self, runner: Runner, batch: Any) -> tuple[Any, Any]:
        call, outputs = runner.run(batch, needs_targets=self._plan.train)
        if self._loss is None and (own := results.own_loss(outputs)) is not None:
            return {"loss": own, "outputs": outputs}, None
        if callable(self._plan.loss):
            return outputs, call.targets
        outputs, targets = results.logits(outputs), call.targets
        if self._loss is None or not isinstance(outputs, torch.Tensor):
            return outputs, targets
        # A named loss takes the same memory whatever the targets' values are.
        return outputs, self._stand_in_targets(outputs)

    def _forward(self, batch: Any) -> Any:
        if isinstance(batch, tuple | list) and _takes(self.model, *batch):
            return self.model(*batch)
        is_named = isinstance(batch, dict) and all(isinstance(key, str) for key in batch)
        if is_named and _takes(self.model, **batch):
            return self.model(**batch)
        return self.model(batch)

    def _score(self, outputs: Any, targets: Any) -> Any:
        if self._loss is None:
            loss = _default_loss(outputs, targets)
        elif targets is not None and _takes(self._loss, outputs, targets):
            loss = self._loss(outputs, targets)
        elif self._loss_takes_targets:
            loss = self._loss(outputs, self._stand_in_targets(outputs))
        else:
            loss = self._loss(outputs)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            is_tensor = isinstance(loss, torch.Tensor)
            what = f"the shape {tuple(loss.shape)}" if is_tensor else type(loss).__name__
            message = f"the loss returned {what}, not a tensor with one number"
            raise InvalidRequest(message, "return the mean over the batch")
        return loss

    def _stand_in_targets(self, outputs: object) -> torch.Tensor:
        if not isinstance(outputs, torch.Tensor):
            message = f"the loss needs targets for outputs that are {type(outputs).__name__}"
            raise InvalidRequest(message, "give one example's target")
        if self._loss in _TAKE_LABELS or isinstance(self._loss, nn.CrossEntropyLoss | nn.NLLLoss):
            return outputs.new_zeros((len(outputs), *outputs.shape[2:]), dtype=torch.int64)
        return torch.zeros_like(outputs)


def _default_loss(outputs: Any, targets: object) -> Any:
    own = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if own is not None:
        return own
    if isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor):
        if targets.is_floating_point() and targets.numel() == outputs.numel():
            return nn.functional.mse_loss(outputs, targets.view_as(outputs).to(outputs.dtype))
        is_labels = not targets.is_floating_point() and outputs.dim() > 1
        if is_labels and targets.shape == outputs.shape[:-1] and outputs.shape[-1] > 1:
            return nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten().long())
        if is_labels and targets.shape[1:] == outputs.shape[2:] and outputs.shape[1] > 1:
            return nn.functional.cross_entropy(outputs, targets.long())
    # A square keeps about as many copies of the outputs as a real loss does.
    parts = [(each * each).mean() for each in tensors_in(outputs) if each.requires_grad]
    if not parts:
        message = f"the model returned {type(outputs).__name__}, with nothing that has a gradient"
        raise InvalidRequest(message, "give a loss or a step, or size it for inference")
    return sum(parts[1:], parts[0])


def _takes(function: Callable[..., Any], /, *args: object, **kwargs: object) -> bool:
    try:
        is_module = isinstance(function, nn.Module)
        signature = signature_of(function) if is_module else inspect.signature(function)  # type: ignore[arg-type]
    except (TypeError, ValueError):  # written in C
        return True
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
