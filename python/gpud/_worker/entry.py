"""Starts a fork server or a cold worker. Each has its channel to the daemon as standard input."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
from typing import NoReturn

from gpud._runtime import cleanup, handles, shared_memory, streams
from gpud._startup import sitecustomize
from gpud._system import grant
from gpud._system.datagrams import Fd
from gpud._wire import channel
from gpud._worker import claim, forking, own_code, page_faults, ranks
from gpud._worker.fork_safety import Inheritance
from gpud._worker.loop import Worker

#: Slurm's `--signal` sends these to every process of a job, so that its script can save a learner.
_WARNINGS = signal.SIGUSR1, signal.SIGUSR2


def cold_worker() -> NoReturn:
    _work(_take_channel(), None)


def fork_server() -> NoReturn:
    _work(*forking.serve(_take_channel()))


def _take_channel() -> socket.socket:
    control = Fd(os.dup(0)).into_socket()
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    for warning in _WARNINGS:
        signal.signal(warning, signal.SIG_IGN)
    own_code.remember()
    # Before any import can keep a reference to the interpreter's own streams.
    streams.install()
    return control


def _work(control: socket.socket, inheritance: Inheritance | None) -> NoReturn:
    order, fds = channel.receive(control)
    if order is None:
        os._exit(0)
    stdout, stderr, keeper, activity = fds
    streams.attach(stdout, stderr, keeper.into_socket())
    # It holds Jupyter's key, and the notebook's own learners are no kernels.
    front = order["env"].pop("GPUD_KERNEL_FRONT", None)
    refusal = _enter(order["cwd"], order["path"], order["env"], inheritance)
    if not order["env"].get("GPUD_SOCKET", "").startswith("@"):
        for warning in _WARNINGS:
            if signal.getsignal(warning) is signal.SIG_IGN:
                signal.signal(warning, signal.SIG_DFL)
    handles.address = order.get("daemon", "")
    if folder := order.get("shared_memory"):
        shared_memory.install(folder)
    sitecustomize.pass_to_children()
    if os.environ.get("GPUD_GRANT"):
        os.environ[grant.IN_LEARNER] = "1"
    sitecustomize.install()
    grant.first_environment.update(os.environb)
    ranks.install()
    claim.install()
    if not page_faults.are_known():
        cleanup.after_call.append(page_faults.note)
    if front is None:
        worker = Worker(control, activity)
    else:
        from gpud._worker.kernel.worker import KernelWorker

        worker = KernelWorker(control, activity, json.loads(front))
    channel.send(control, refusal or {"op": "ready"})
    if refusal is None:
        worker.serve()
    else:
        # Wait for the daemon to end this process, or it might see the exit before the refusal.
        channel.receive(control)
    os._exit(0)


def _enter(
    cwd: str, path: list[str], env: dict[str, str], inheritance: Inheritance | None
) -> dict[str, object] | None:
    """Takes on the caller's directory, path and variables, or says why this worker cannot."""
    try:
        os.chdir(cwd)
    except OSError as error:
        return {"op": "failed", "reason": f"cannot enter the working directory: {error}"}
    if inheritance is not None:
        if reason := inheritance.staleness():
            return {"op": "unfit", "reason": reason, "stale": True}
        if reason := inheritance.shadowing(path):
            return {"op": "unfit", "reason": reason, "stale": False}
        # What the server's imports set must not replace the grant.
        own = map(os.fsdecode, grant.OWN_VARIABLES)
        env = env | inheritance.exported | {name: env[name] for name in own if name in env}
    present = dict(os.environ)
    for name in present.keys() - env.keys():
        del os.environ[name]
    # Set the grant first: a client inside a learner passes on `sitecustomize`, which reads it. A
    # system daemon may be older than this package, and then gives only the GPUs' UUIDs.
    granted = dict.fromkeys(("GPUD_GRANT", "GPUD_GPUS"), env.get("CUDA_VISIBLE_DEVICES", ""))
    os.environ.update({k: v for k, v in (granted | env).items() if present.get(k) != v})
    sys.path[:] = path or sys.path
    return None
