"""Defines `gpud.estimate` and `gpud.max_batch_size`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from gpud._system.arguments import count
from gpud._system.units import format_bytes

if TYPE_CHECKING:
    from gpud._sizing.plan import Function


@dataclass(frozen=True, repr=False)
class Estimate:
    """The memory that one step needs."""

    batch_size: int
    #: The most that its tensors take at once: `fixed_bytes + batch_size * per_sample_bytes`.
    peak_bytes: int
    #: The part of that peak that does not depend on the batch, such as weights and optimiser state.
    fixed_bytes: int
    #: What one more example adds. It is higher for a batch whose peak is in another part of a step.
    per_sample_bytes: int
    #: The weights and buffers alone.
    parameter_bytes: int
    #: Beside the peak: the CUDA context and cuBLAS's workspaces, or a `cpu` worker's own memory.
    context_bytes: int
    #: "cpu", or "cuda:N".
    device: str
    #: "traced" without allocating, or "measured" in a real step of this batch size.
    method: Literal["traced", "measured"]
    #: Why the model could not be traced.
    reason: str | None

    @property
    def total_bytes(self) -> int:
        """The peak with the context. An allocator's fragmentation comes on top."""
        return self.peak_bytes + self.context_bytes

    def __repr__(self) -> str:
        text = (
            f"a batch of {self.batch_size} peaks at {format_bytes(self.peak_bytes)} on "
            f"{self.device} ({format_bytes(self.fixed_bytes)} fixed, "
            f"{format_bytes(self.per_sample_bytes)} a sample), "
            f"plus {format_bytes(self.context_bytes)} of context"
        )
        return f"{text}; measured in a real step: {self.reason}" if self.reason else text


def estimate(
    factory: Callable[[], object] | object,
    sample: object,
    batch_size: int = 256,
    train: bool = True,
    *,
    target: object = None,
    loss: Function | str | None = None,
    optimizer: Function | str | None = None,
    step: Function | None = None,
    precision: str = "fp32",
    device: object = None,
) -> Estimate:
    """How many bytes a step needs, found in a disposable worker without allocating them.

    `factory` returns an nn.Module. `sample` is one example without a batch dimension: a tensor, an
    array or a handle, a tuple for `model(*batch)`, or a dict for `model(**batch)`. Its `target` is
    given apart, or is the last item of a tuple that the model does not take whole.

    `loss` is `loss(outputs)`, `loss(outputs, targets)`, "cross-entropy", "mse" or "bce". By default
    it is the model's own, else one that suits the target, else the outputs' mean square.
    `optimizer` is a function of the parameters, "sgd", "adamw", or by default "adam". `precision`
    "bf16" or "fp16" turns on autocast. `step(model, batch, optimizer)` takes a whole step instead;
    with a `target`, its batch is `(inputs, targets)`. `train=False` sizes a forward pass in eval
    mode without autograd. `device` is as for `gpud.learner`.

    A model that cannot be traced is measured in a real step of that size. If the step does not fit
    in the free memory, this raises InvalidRequest.
    """
    from gpud._sizing import questions
    from gpud._sizing.plan import Plan

    plan = Plan(factory, sample, target, train, loss, optimizer, step, precision).checked()
    return questions.estimate(plan, count("batch_size", batch_size), device)


def max_batch_size(
    factory: Callable[[], object] | object,
    sample: object,
    memory: int | str | None = None,
    train: bool = True,
    *,
    at_most: int | None = None,
    target: object = None,
    loss: Function | str | None = None,
    optimizer: Function | str | None = None,
    step: Function | None = None,
    precision: str = "fp32",
    device: object = None,
) -> int:
    """The largest batch size, to within a few percent, that has really trained within `memory`.

    `memory` includes the context. It is bytes, a size such as "8GiB" or "50%", or by default what
    is free. No batch larger than `at_most` is tried. The rest is as for `gpud.estimate`.

    It raises InvalidRequest if no batch fits, or if the answer needs more than is free now.
    """
    from gpud._sizing import questions
    from gpud._sizing.plan import Plan

    plan = Plan(factory, sample, target, train, loss, optimizer, step, precision).checked()
    if memory is not None and not isinstance(memory, str):
        memory = count(
            "memory", memory, hint='give bytes as an int, or a size such as "8GiB" or "50%"'
        )
    at_most = None if at_most is None else count("at_most", at_most)
    return questions.largest_batch(plan, memory, at_most, device).batch_size
