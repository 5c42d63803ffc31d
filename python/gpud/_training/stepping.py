"""Takes one training step: the gradients of its batches, clipping, and the update."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training import schedules, scoring
from gpud._training.buffers import Backup
from gpud._training.learner import Learner
from gpud._training.recipe import Recipe


class Stepper:
    def __init__(self, learner: Learner, data: scoring.Data, recipe: Recipe) -> None:
        if learner.optimizer is None:
            message = "the model has no parameters to train"
            raise DaemonError(message, "give it some that require gradients")
        self._learner, self._optimizer = learner, learner.optimizer
        self._data, self._recipe = data, recipe
        self._backup = Backup(learner.model)
        #: A model may have infinities on purpose, as in a mask.
        self._infinite = {name for name, each in self._trained() if each.isinf().any()}

    def check_weights(self) -> None:
        """A finite loss can have a gradient that is not, and only the next loss would show it."""
        for name, values in self._trained():
            is_sound = values.isnan().logical_not() if name in self._infinite else values.isfinite()
            if not is_sound.all():
                what = "a NaN" if values.isnan().any() else "an infinity"
                raise DaemonError(
                    f'the parameter "{name}" has {what} after step {self._learner.place.step}',
                    "these weights were not saved, so go on from a checkpoint; "
                    "--clip stops at a gradient that is not finite, before its update",
                )

    def _trained(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self._learner.model.named_parameters():
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                values = parameter.detach()
                is_dense = values.layout == torch.strided
                yield name, values if is_dense else values.to_sparse().coalesce().values()

    def step(self, batches: Iterable[Any]) -> tuple[float, int, float]:
        """The mean loss, the number of examples and the learning rate."""
        when = f"at step {self._learner.place.step + 1}"
        self._backup.save()
        try:
            parts = [self._backward(batch, when) for batch in batches]
            lr = self._update(when)
        except BaseException as error:
            self._backup.restore()
            if "more than 1 value per channel" in str(error):
                message = "batch normalisation cannot train on a batch of one example"
                hint = (
                    "leave out each epoch's last batch, as with --drop-last, or use larger batches"
                )
                raise InvalidRequest(message, hint) from error
            raise
        finally:
            self._optimizer.zero_grad()
        examples = sum(count for _, count in parts)
        return sum(loss * (count / examples) for loss, count in parts), examples, lr

    def _backward(self, batch: Any, when: str) -> tuple[float, int]:
        scored, scaler = self._data.score(batch), self._learner.scaler
        loss, examples, accumulate = scored.loss, scored.examples, self._recipe.accumulate
        # The backward pass can free the outputs only if nothing else holds them.
        del scored
        share = loss / accumulate if accumulate > 1 else loss
        (scaler.scale(share) if scaler else share).backward()  # type: ignore[no-untyped-call,unused-ignore]
        # Read the loss only now, so that the GPU runs the backward pass during the wait.
        return scoring.finite(self._data, batch, loss, when), examples

    def _update(self, when: str) -> float:
        learner, optimizer, scaler = self._learner, self._optimizer, self._learner.scaler
        if self._recipe.clip:
            if scaler:
                scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(learner.model.parameters(), self._recipe.clip)
            # A scaler expects such gradients now and then, and skips their update.
            if not scaler and not norm.isfinite():
                message = f"the gradients' norm is not finite ({norm.item()}) {when}"
                raise DaemonError(message, "use a lower learning rate, or scale the inputs")
        with schedules.applied(learner.schedule, learner.place.step, optimizer):
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            return float(optimizer.param_groups[0]["lr"])
