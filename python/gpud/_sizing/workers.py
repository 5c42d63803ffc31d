"""Runs each sizing task in a fresh worker, and adds what the worker's receipt shows."""

from __future__ import annotations

import contextlib
import importlib
import signal
import sys
from dataclasses import dataclass, replace
from typing import Any

from gpud._client import api, session
from gpud._client.isolated import isolated
from gpud._client.status import Device, LearnerInfo, Status, parse_status
from gpud._links.client_side import Sharing
from gpud._sizing.curve import Curve
from gpud._sizing.plan import Plan
from gpud._sizing.search import Probe
from gpud._system.errors import DaemonError, InvalidRequest, MemoryLimitExceeded, WorkerDied
from gpud._system.out_of_memory import means_too_large
from gpud._worker.cap import Context

_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS


@dataclass(frozen=True)
class Footprint:
    """What a worker holds as its task ends."""

    #: The libraries' lasting workspaces on a GPU, and the worker's private memory on `cpu`.
    workspaces: int = 0
    #: What torch's CUDA allocator has taken from the driver.
    reserved: int = 0
    #: The GPU's free memory.
    free: int = 0
    #: The GPU's context before any kernel had run.
    context: Context | None = None


@dataclass(frozen=True)
class Study:
    """What a trace, or a measurement of real steps, has found."""

    curve: Curve | None
    parameter_bytes: int = 0
    #: Why the model could not be traced.
    reason: str | None = None
    context_bytes: int = 0
    #: False if it was the factory that could not be traced.
    is_built: bool = True


@dataclass(frozen=True)
class Trial:
    """What real steps have found. The figures are None if they failed."""

    #: The peak of the memory that the steps needed.
    needed: int | None = None
    #: The peak of the memory that they held, with the allocator's cache.
    held: int | None = None
    #: Whether they failed because batch norm needs a second example.
    is_too_small: bool = False


def sizing(task: str, *args: object) -> Any:
    """Runs in the worker, which alone imports torch."""
    try:
        tasks = importlib.import_module("gpud._sizing.tasks")
    except ModuleNotFoundError as error:
        message = f"sizing a model needs PyTorch: {error}"
        raise InvalidRequest(message, "install torch, or use an interpreter that has it") from None
    return getattr(tasks, task)(*args)


class Workers:
    """Runs tasks on one device: whichever the first worker gets."""

    def __init__(self, device: object) -> None:
        if isinstance(device, list | tuple) or "," in str(device):
            raise InvalidRequest("a batch is sized for one device", "name one of them")
        self._device = device
        #: The device's name, as the caller numbers it.
        self.name = ""
        #: The part of a GPU's context that lies outside torch's allocator.
        self._outside = 0
        self._context: Context | None = None
        #: The last crash that was taken for a lack of memory.
        self.crash: WorkerDied | None = None

    def locate(self) -> tuple[int, int]:
        """The bytes that are 100% of the device, and those that a probe may use."""
        (on_host, limits), _ = self._run("bounds")
        answer = session.current().ask("status")
        status = parse_status(answer)
        device = self._device_in(status)
        total, free, is_the_hosts = device.total_bytes, device.free_bytes, self.name == "cpu"
        if total is None or free is None:
            if is_the_hosts:
                message = "the daemon does not know how much memory the host has"
                raise DaemonError(message, "check `gpud status`, or choose another device")
            # NVML has no figures for an integrated GPU, whose memory is the host's.
            (free, total), is_the_hosts = self._run("gpu_bytes")[0], True
        free = min(free, on_host) if is_the_hosts else free
        room = max(0, free - _promised_bytes(device, status.learners))
        # As for a learner's `memory`, 100% leaves out what a display uses.
        whole = answer["devices"][status.devices.index(device)].get("whole_bytes")
        return whole if whole and self.name != "cpu" else total, min([room, *limits])

    def study(self, plan: Plan, batch_size: int, budget: int | None = None) -> Study:
        """Finds the curve near `batch_size`, or near the largest size within `budget`."""
        study: Study
        study, footprint = self._run("trace", plan, batch_size, budget, True)
        context = self._withheld(budget) + footprint.workspaces
        if not study.is_built:
            # In a fresh worker, since a library may have kept fake tensors from the first try.
            second = self._attempt("trace", plan, batch_size, budget, False)
            study = second if second and second.is_built else study
        if (reason := study.reason) is not None:
            measured = self._attempt(
                "measure", plan, batch_size if budget is None else None, budget
            )
            study = replace(measured or Study(None), reason=reason)
        return replace(study, context_bytes=context)

    def probe(self, plan: Plan, batch_size: int, budget: int) -> Probe:
        trial: Trial = self._attempt("probe", plan, batch_size, budget) or Trial()
        if trial.is_too_small:
            raise TooSmall
        if trial.needed is None or trial.held is None:
            return Probe(batch_size, False, None)
        fits = trial.held + self._outside <= budget
        return Probe(batch_size, fits, trial.needed + self._withheld(budget))

    def _withheld(self, budget: int | None) -> int:
        """The part of the budget that torch's CUDA allocator cannot have."""
        if budget is None or self._context is None:
            return self._outside
        return max(self._outside, budget - self._context.allocator_bytes(budget))

    def _attempt(self, task: str, *args: object) -> Any:
        """Runs a task. None if the worker died for lack of memory, as some libraries make it do."""
        try:
            return self._run(task, *args)[0]
        except MemoryLimitExceeded:
            return None
        except WorkerDied as error:
            if error.out_of_memory or means_too_large(f"{error.cause}\n{error.stderr}"):
                return None
            # oneDNN does not check every allocation. Only a smaller batch can tell that from a bug.
            if task == "probe" and self.name == "cpu" and error.signal in _CRASHES:
                self.crash = error
                return None
            raise

    def _run(self, task: str, *args: object) -> tuple[Any, Footprint]:
        # With a seed of its own, a worker leaves the caller's random stream alone.
        function = isolated(sizing, device=self._device, seed=0)
        # Its trial steps must not train the caller's model.
        function._sharing = Sharing.NONE
        # The worker would inherit the caller's inference mode, in which no step can be trained.
        torch = sys.modules.get("torch")
        with torch.inference_mode(False) if torch else contextlib.nullcontext():
            result, footprint = function(task, *args)
        assert function.last_receipt is not None
        receipt = function.last_receipt.devices[0]
        self._device, self.name = receipt.id, receipt.device
        self._context = footprint.context or self._context
        if footprint.reserved:
            # In a container the driver may hide processes, and then only the whole device shows.
            held = receipt.freed_bytes or (
                (self._device_in(api.status()).free_bytes or 0) - footprint.free
            )
            # An integrated GPU may have neither figure.
            least = footprint.context.nbytes if footprint.context and held <= 0 else 0
            self._outside = max(least, held - footprint.reserved)
        return result, footprint

    def _device_in(self, status: Status) -> Device:
        return next(each for each in status.devices if each.id == self._device)


def _promised_bytes(device: Device, learners: list[LearnerInfo]) -> int:
    """What learners have reserved on the device and not yet taken."""
    taken = 0
    for each in learners:
        if each.limit_bytes and device.name in each.devices and each.state in ("ready", "busy"):
            # Only its total use is known, so assume that it has filled its other devices first.
            here = (each.used_bytes or 0) - each.limit_bytes * (len(each.devices) - 1)
            taken += min(max(here, 0), each.limit_bytes)
    return max(0, device.reserved_bytes - taken)


class TooSmall(Exception):
    """The model cannot train on a batch of one."""
