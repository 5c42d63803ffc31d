"""Defines the report that `gpud.memory` returns. A figure that is unknown is None."""

from __future__ import annotations

from dataclasses import dataclass

GROUPS = ("parameters", "gradients", "optimizer state", "graphs", "other")


@dataclass(frozen=True)
class TensorInfo:
    """One storage, however many tensors and arrays are views of it.

    Attributes:
        nbytes: The size of the storage.
        shape, dtype: Those of its largest view.
        device: `"cpu"`, or `"cuda:N"` as the worker numbers it.
        group: One of the keys of `MemoryReport.groups`.
        paths: The references that keep it alive, 16 at most.
        is_view: Whether even the largest view uses only a part of it.

    Paths:
        learner.history[412]: The learner's attributes, slots and containers.
        __main__.losses[0]: A global, such as a `%%gpud` cell's variable. Other modules and classes
            go by their names.
        learner.hook.<closure batch>: A closure.
        learner.batches.<local x of generate()>: A suspended generator, or a frame in a kept
            traceback.
        <load() in thread loader>.batch: A running thread.
        learner.loss.grad_fn.<graph: ReluBackward0 saved result>: An autograd graph.
        <proxy of Linear>.weight: A proxy in your process.
        <no reference: ...>: A cycle that awaits `gc.collect()`, or native code.
    """

    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    device: str
    group: str
    paths: list[str]
    is_view: bool


@dataclass(frozen=True)
class Holder:
    """An attribute or variable that holds memory. A storage counts toward its first path only.

    Attributes:
        path: Its name, such as `learner.history`.
        nbytes, tensor_count: The size and the number of the storages that it holds.
    """

    path: str
    nbytes: int
    tensor_count: int

    def __str__(self) -> str:
        return self.path + (f" ({self.tensor_count:,} tensors)" if self.tensor_count > 1 else "")


@dataclass(frozen=True)
class LastCall:
    """The last call's memory: torch's allocations on a GPU, or the worker's growth on `cpu`.

    Attributes:
        before_bytes, peak_bytes, after_bytes: The level before the call, at its peak and after it.
        calls: More than 1 if it ended a long run of calls that were each shorter than a few
            milliseconds. Those are measured together.
    """

    before_bytes: int
    peak_bytes: int | None
    after_bytes: int
    calls: int


@dataclass(frozen=True)
class Sample:
    """One point of a report's history.

    Attributes:
        seconds, calls: The time and the number of calls since the worker started.
        nbytes: The level then.
        peak_bytes: The peak since the sample before.
    """

    seconds: float
    calls: int
    nbytes: int
    peak_bytes: int | None


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """What holds a learner's memory. It prints as tables, and in a notebook also draws a plot.

    Peaks and history are of torch's allocations on a GPU, summed over the learner's GPUs, and of
    the worker's own resident memory on `cpu`. gpud resets the peak counters after each call, but
    `torch.cuda.max_memory_allocated()` and `resource.getrusage` answer as if it had not. Only
    `VmHWM` in `/proc/self/status` of a worker on `cpu` shows the reset.

    Attributes:
        learner, device: What the report is of.
        tensors: A `TensorInfo` for each live storage, largest first. numpy arrays, and `bytes` of
            256 KiB or more, are listed too.
        tensor_count: How many storages there are, listed or not.
        holders: The ten largest `Holder`s on the learner's device.
        groups: The bytes of the storages on that device, by their use: parameters, gradients,
            optimiser state, what only autograd graphs hold, and other.
        used_bytes: What the learner uses on its devices. It is the sum of the next four.
        tensor_bytes: Its storages there.
        cache_bytes: Freed memory that torch's allocator, or on `cpu` malloc, keeps for reuse.
        context_bytes: GPU memory outside torch's allocator: the context, kernels and other
            libraries. None if the driver gives no figure.
        rest_bytes: On a GPU, workspaces and rounding. On `cpu`, Python's objects and the libraries'
            own memory. On both, tensors that only C++ holds.
        uncharged_bytes: Storages that are no part of `used_bytes`. For a GPU, those on the host.
            For `cpu`, those that are mapped from handles or files, or have never been written.
        last_call: A `LastCall`.
        history: A `Sample` after each call, thinned to 512.
        notes: What this report could not find out.
    """

    learner: str
    device: str
    tensors: list[TensorInfo]
    tensor_count: int
    holders: list[Holder]
    groups: dict[str, int]
    used_bytes: int | None
    tensor_bytes: int
    cache_bytes: int
    context_bytes: int | None
    rest_bytes: int
    uncharged_bytes: int
    last_call: LastCall | None
    history: list[Sample]
    notes: list[str]

    @property
    def peak_bytes(self) -> int | None:
        """The peak of the last call. `a = f()` briefly needs room for the old and the new `a`."""
        return self.last_call.peak_bytes if self.last_call else None

    def text(self, top: int = 10) -> str:
        """Returns the report as it prints, listing `top` tensors."""
        from gpud._memory import views

        return views.text(self, top)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        from gpud._memory import views

        return views.page(self, 20)
