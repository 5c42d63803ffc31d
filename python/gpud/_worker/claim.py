"""Claims the GPUs of an `on_demand` learner, just before one of its processes first uses them.

The daemon also counts a tree that it sees on a GPU as having claimed it, but by then that tree has
passed the queue.

Until then the learner sees the GPU that was best at its start, so seeds, `torch.device` and
`device_count()` work. torch claims just before it initialises CUDA, as for `.cuda()`,
`pin_memory()` or `get_device_name()`. A child process claims in the same way, if its Python has
gpud. `torch.empty(pin_memory=True)` goes round the claim.

A claim may get any of the learner's candidate GPUs. It waits for the one that it sees if there is a
child process, or if the driver has been initialised already, as a backward pass on the CPU does.
Where the driver hides processes, a learner that has only initialised it may be taken for one that
uses its GPU.

Assumed: `cuDriverGetVersion` answers without initialising the driver, and CUDA_VISIBLE_DEVICES is
read only at `cuInit`. This has not run on a GPU.

Assumed: JAX imports `jax_plugins.xla_cuda12` or `13` before it first uses a GPU. This has not run
on a GPU either.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from gpud._runtime import handles
from gpud._startup.sitecustomize import GPU_LIBRARIES
from gpud._system import datagrams, driver, grant, import_hooks
from gpud._system.errors import DaemonError, NotAdmitted
from gpud._wire import channel, waiting

_VISIBLE, _GRANT, _GPUS = b"CUDA_VISIBLE_DEVICES", b"GPUD_GRANT", b"GPUD_GPUS"
#: A claim asks so often, with this pause, for a daemon that is being restarted.
_MOST_SILENCES, _PAUSE_SECONDS = 120, 0.25
_WITHDRAW_SECONDS = 5

_adopting = threading.Lock()


def install() -> None:
    if grant.is_unclaimed() and _finder not in sys.meta_path:
        # After every other hook, since those go on to ask the rest.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)
        import_hooks.when_imported("torch", _install_in_torch)


def claim() -> None:
    """Returns once the learner has its GPUs. After an exception it may be called again."""
    ticket = (grant.first_environment or os.environb).get(grant.CLAIM)
    if ticket is None or not os.environb.get(_VISIBLE):
        return
    learner, _, address = os.fsdecode(ticket).partition(" ")
    silences = 0
    while (answer := _ask(address, learner)) is None:
        if (silences := silences + 1) > _MOST_SILENCES:
            raise DaemonError(
                "cannot claim a GPU, since the daemon does not answer",
                "`gpud status` in a terminal starts it again; then repeat this",
            )
        time.sleep(_PAUSE_SECONDS)
    if (fault := answer.get("Err")) is not None:
        kind = NotAdmitted if fault.get("reason") == "not admitted" else DaemonError
        raise kind(f"cannot claim a GPU: {fault['message']}", fault["hint"], fault.get("reason"))
    _adopt(answer["Ok"])


def _ask(address: str, learner: str) -> Any:
    """None if there is no daemon, or it has gone meanwhile."""
    # The last is from a daemon that hangs up before it has sent a channel.
    silence = ConnectionError, FileNotFoundError, TimeoutError, BlockingIOError, IndexError
    with contextlib.suppress(*silence), handles.connect(address) as sock:
        return _wait_for_grant(sock, learner)
    return None


def _wait_for_grant(sock: socket.socket, learner: str) -> Any:
    try:
        is_fixed = driver.is_initialised()
        channel.send(sock, {"op": "claim", "learner": learner, "is_fixed": is_fixed})
        sock.settimeout(None)
        datagrams.wake_for_signals(sock)
        return waiting.receive_answer(sock)[0]
    except BaseException:
        # The daemon may have granted it meanwhile, and other GPUs than this process sees.
        with contextlib.suppress(OSError, DaemonError):
            sock.shutdown(socket.SHUT_WR)
            sock.settimeout(_WITHDRAW_SECONDS)
            while (answer := channel.receive(sock)[0]) is not None:
                if "Ok" in answer:
                    _adopt(answer["Ok"])
        raise


def _adopt(variables: dict[str, str]) -> None:
    """Takes the grant in place of the offer. What the program has set for itself stays."""
    given = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    with _adopting:
        if not grant.is_unclaimed():
            return
        offer = dict(grant.first_environment or os.environb)
        if given[_GPUS] != offer[_GPUS] and driver.is_initialised():
            raise DaemonError(
                "cannot use the GPU that was claimed: meanwhile, CUDA was initialised for another",
                "park the learner, which then claims afresh",
            )
        moved = dict(zip(offer[_GRANT].split(b","), given[_GRANT].split(b","), strict=True))
        visible = b",".join(moved.get(each, each) for each in os.environb[_VISIBLE].split(b","))
        for name, value in given.items():
            if name.startswith(b"GPUD_") or os.environb.get(name) == offer.get(name):
                os.environb[name] = value
        # Last, since it is confined to the other variables' GPUs.
        os.environb[_VISIBLE] = visible
        os.environb.pop(grant.CLAIM, None)
        if grant.first_environment:
            grant.first_environment.update(given)
            del grant.first_environment[grant.CLAIM]


def _claiming(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def claiming(*arguments: Any, **keywords: Any) -> Any:
        claim()
        return function(*arguments, **keywords)

    return claiming


def _install_in_torch() -> None:
    torch: Any = sys.modules["torch"]
    if not torch.version.cuda:
        return
    count_with_driver = torch._C._cuda_getDeviceCount
    major = functools.cache(driver.cuda_major)

    @functools.wraps(count_with_driver)
    def count() -> Any:
        # `is_available()` would initialise the driver, and fix the learner to its offer.
        if grant.is_unclaimed() and (major() or 0) >= int(torch.version.cuda.partition(".")[0]):
            return len([each for each in os.environb[_VISIBLE].split(b",") if each])
        return count_with_driver()

    torch._C._cuda_getDeviceCount = count
    torch._C._cuda_init = _claiming(torch._C._cuda_init)
    # These make a context without the above.
    torch.Tensor.pin_memory = _claiming(torch.Tensor.pin_memory)
    torch.cuda.Stream.__new__ = _claiming(torch.cuda.Stream.__new__)


class _Finder:
    """Claims before another GPU library is loaded. Only looking for one claims nothing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in GPU_LIBRARIES or not grant.is_unclaimed():
            return None
        spec = PathFinder.find_spec(name, path)
        loader: Any = spec and spec.loader
        if hasattr(loader, "create_module"):

            def claim_then_create(spec: ModuleSpec) -> Any:
                claim()
                del loader.create_module
                return loader.create_module(spec)

            loader.create_module = claim_then_create
        return spec


_finder = _Finder()
