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
    """The memory that one step needs.

    The split into a fixed part and a part for each example holds near this batch size, because a
    small batch peaks in the optimiser and a large one in the backward pass.

    Attributes:
        batch_size: The size that was estimated.
        peak_bytes: The most that its tensors take at once:
            `fixed_bytes + batch_size * per_sample_bytes`.
        fixed_bytes: The part that does not depend on the batch, such as weights and optimiser
            state.
        per_sample_bytes: What one more example adds.
        parameter_bytes: The weights and buffers alone.
        context_bytes: What comes on top of the peak: the CUDA context and cuBLAS's workspaces, or a
            `cpu` worker's own memory.
        device: `"cpu"` or `"cuda:N"`.
        method: `"traced"` without allocating, or `"measured"` in a real step.
        reason: Why the model could not be traced.
    """

    batch_size: int
    peak_bytes: int
    fixed_bytes: int
    per_sample_bytes: int
    parameter_bytes: int
    context_bytes: int
    device: str
    method: Literal["traced", "measured"]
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
    """Estimates the memory that one training step needs, in a disposable worker.

        need = gpud.estimate(torchvision.models.resnet18, torch.zeros(3, 64, 64), batch_size=256)
        print(need.peak_bytes, need.context_bytes)

    The step is traced on tensors that have no memory, so the model may be larger than the machine.
    A factory that needs real values, as for timm's pretrained weights, runs with real tensors. A
    step that cannot be traced, because it calls `.item()` or has an LSTM for example, is really
    taken at that batch size, and measured.

    Args:
        factory: Returns an `nn.Module`. No option is passed on to it, so give it its own with
            `functools.partial`.
        sample: One example without a batch dimension: a tensor, an array or a handle, a tuple for
            `model(*batch)`, or a dict for `model(**batch)`, whose keys may have any name. Every
            example of the batch is a copy of it, so pass your longest.
        batch_size: The size to estimate.
        train: If False, it sizes a forward pass in eval mode without autograd. Otherwise the model
            is in training mode, except for parts that are frozen and in eval mode.
        target: The example's label. It can also be the last item of a tuple that the model does not
            take whole. If both the model and the loss could take that item, the call is refused.
        loss: `loss(outputs)`, `loss(outputs, targets)`, `"cross-entropy"`, `"mse"` or `"bce"`. The
            default is the model's own, else one that suits the target, else the outputs' mean
            square. A module goes to the model's device.
        optimizer: A function of the parameters, `"sgd"`, `"adamw"`, or the default `"adam"`.
        step: `step(model, batch, optimizer)` takes a whole step, in place of `loss` and
            `precision`. With a `target`, its batch is `(inputs, targets)`.
        precision: `"bf16"` or `"fp16"` turns on autocast.
        device: One device, as for `gpud.learner`.

    Returns:
        An `Estimate`.

    Raises:
        InvalidRequest: The step cannot be traced, and does not fit in the free memory. A smaller
            batch cannot stand in for it, since memory may grow with the square of the size.

    Limits:
        - It counts the step's tensors, and not data loaders or the allocator's fragmentation. For a
          size that must fit, use `gpud.max_batch_size`.
        - A traced estimate has the scratch space of convolutions, batch norm, `logsumexp` and the
          common losses. A measured one has all that goes through torch's allocator.
        - On `cpu`, glibc keeps freed tensors under 32 MiB in its heap, so real use is uneven in the
          batch size and can be far higher. `MALLOC_MMAP_THRESHOLD_=65536` prevents that, at a cost
          in speed.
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
    """Finds the largest batch size, to within a few percent, that really trains within `memory`.

        gpud.max_batch_size(torchvision.models.resnet18, torch.zeros(3, 64, 64), memory="1GiB")

    It starts from the estimate, and probes each size in a fresh worker, with two steps on `cpu` or
    three on a GPU.

    Args:
        factory, sample, train, target, loss, optimizer, step, precision, device: As for
            `gpud.estimate`.
        memory: The budget, context included: bytes, `"8GiB"` or `"50%"`. The default is what is
            free on a GPU, or 85% of that on `cpu`, less what other learners have reserved and not
            taken. An integrated GPU has both bounds. On a GPU it is at most the server's
            `default_memory`.
        at_most: The largest size to try, such as the length of your data.

    Returns:
        A size that has trained.

    Raises:
        InvalidRequest: No batch fits. Or `memory` is above its default, and a batch of `at_most`
            does not fit in that.

    How a probe is judged:
        - On a GPU it has the same cap as a learner whose `memory` is the budget. The room that the
          cap leaves for the context to grow counts as context.
        - On `cpu` its peak resident memory counts. Its allocations fail at 256 MiB or 10% above the
          budget, whichever is more, and always before free memory runs out. A crash counts as too
          large, with a warning, provided that a smaller batch has trained.
        - A probe that the daemon ends for your quota counts as too large. A short probe can outrun
          the quota's check, which is once a second, so under a quota pass `memory`.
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
