"""Running a model without training it. This knows nothing of handles or jobs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from gpud._training.faults import Refusal
from gpud._wire import memory


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each submodule then gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def predict(
    model: torch.nn.Module,
    batches: Iterable[torch.Tensor],
    examples: int,
    forward: Callable[[torch.Tensor], object] | None = None,
) -> torch.Tensor:
    """The outputs for `examples` inputs, joined on the CPU. Batches are on the model's device."""
    joined, at = torch.empty(0), 0
    with evaluating(model):
        for batch in batches:
            outputs = (forward or model)(batch)
            if not isinstance(outputs, torch.Tensor):
                message = f"the model returned {type(outputs).__name__}, not one tensor"
                raise Refusal(message, "in eval mode, return just the predictions")
            outputs = with_batch_axis(outputs, len(batch))
            if at == 0:
                memory.require(examples * outputs[0].numel() * outputs.element_size())
                joined = torch.empty((examples, *outputs.shape[1:]), dtype=outputs.dtype)
            if outputs.shape[1:] != joined.shape[1:]:
                shapes = f"{tuple(joined.shape[1:])} and then {tuple(outputs.shape[1:])}"
                message = f"the model's outputs for one example had the shape {shapes}"
                raise Refusal(message, "return the same shape for every example")
            joined[at : at + len(batch)] = outputs
            at += len(batch)
    return joined[:at]


def with_batch_axis(outputs: torch.Tensor, examples: int) -> torch.Tensor:
    """Checks the first axis, and puts back one that `squeeze()` took from a batch of one."""
    if outputs.shape[:1] == (examples,):
        return outputs
    if examples == 1:
        return outputs[None]
    raise Refusal(
        f"the model returned the shape {tuple(outputs.shape)} for a batch of {examples}",
        "return one output for each example, along the first axis",
    )
