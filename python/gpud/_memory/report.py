"""Defines the report that `gpud.memory` returns. A figure that is unknown is None."""

from __future__ import annotations

from dataclasses import dataclass

GROUPS = ("parameters", "gradients", "optimizer state", "graphs", "other")


@dataclass(frozen=True)
class TensorInfo:
    """One storage, however many tensors and arrays are views of it."""

    nbytes: int
    #: The shape and dtype are those of the largest view.
    shape: tuple[int, ...]
    dtype: str
    #: "cpu", or "cuda:N" as the worker numbers it.
    device: str
    #: One of the keys of `MemoryReport.groups`.
    group: str
    #: The references that keep it alive, 16 at most.
    paths: list[str]
    #: Whether even the largest view uses only a part of it.
    is_view: bool


@dataclass(frozen=True)
class Holder:
    """An attribute or variable. Each storage counts toward the first of its paths only."""

    path: str
    nbytes: int
    tensor_count: int

    def __str__(self) -> str:
        return self.path + (f" ({self.tensor_count:,} tensors)" if self.tensor_count > 1 else "")


@dataclass(frozen=True)
class LastCall:
    """On a GPU, what torch had allocated. On `cpu`, the worker's growth since it started."""

    before_bytes: int
    peak_bytes: int | None
    after_bytes: int
    #: More than 1 if it ended a long run of short calls, which are measured together.
    calls: int


@dataclass(frozen=True)
class Sample:
    #: Since the worker started.
    seconds: float
    calls: int
    nbytes: int
    #: Since the sample before.
    peak_bytes: int | None


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """What holds a learner's memory. `used_bytes` is the sum of the four figures after it."""

    learner: str
    device: str
    #: The live storages, largest first.
    tensors: list[TensorInfo]
    #: How many storages there are, listed or not.
    tensor_count: int
    #: The largest holders on the learner's device.
    holders: list[Holder]
    #: The bytes of the storages on the learner's device, by what they are for.
    groups: dict[str, int]
    used_bytes: int | None
    tensor_bytes: int
    #: Freed, and kept by the allocator for reuse.
    cache_bytes: int
    #: All that is outside torch's allocator on a GPU: the context, kernels, and other libraries.
    context_bytes: int | None
    #: On a GPU, workspaces and rounding. On `cpu`, Python's objects and the libraries' own memory.
    rest_bytes: int
    #: Tensors that are no part of `used_bytes`. For a GPU, those on the host. For `cpu`, those
    #: that are mapped from handles or files, or have never been written.
    uncharged_bytes: int
    last_call: LastCall | None
    history: list[Sample]
    #: What this report could not find out.
    notes: list[str]

    @property
    def peak_bytes(self) -> int | None:
        """The peak of the last call."""
        return self.last_call.peak_bytes if self.last_call else None

    def text(self, top: int = 10) -> str:
        """The report as it prints, listing `top` tensors."""
        from gpud._memory import views

        return views.text(self, top)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        from gpud._memory import views

        return views.page(self, 20)
