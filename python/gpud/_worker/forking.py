"""Runs the fork server: imports heavy modules once, then forks a keeper and a worker on request."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import socket
from collections.abc import Iterator
from typing import NoReturn

from gpud import _adapters
from gpud._runtime import cleanup
from gpud._system.datagrams import Fd
from gpud._system.memory import libc
from gpud._wire import channel
from gpud._worker import fork_safety, huge_pages, page_faults, warmup
from gpud._worker.fork_safety import Inheritance

_PR_SET_CHILD_SUBREAPER = 36
#: Lets an import ask whether there is a GPU without initialising CUDA.
_HARMLESS_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
#: New objects between two of the collector's passes, while the server imports.
_SELDOM = 250_001


def serve(control: socket.socket) -> tuple[socket.socket, Inheritance]:
    """Returns only in a new worker, with that worker's own channel."""
    order, _ = channel.receive(control)
    with _few_collections():
        inheritance = _preload(control, order["modules"] if order else [])
    # Keepers report to the daemon, so the kernel may reap them.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        order, fds = channel.receive(control)
        if order is None:
            os._exit(0)
        page_faults.learn()
        if os.fork() == 0:
            control.close()
            return _split(*fds), inheritance
        del fds


@contextlib.contextmanager
def _few_collections() -> Iterator[None]:
    """Imports leave little garbage, and looking for it takes a fifth of their time."""
    usual = gc.get_threshold()
    gc.set_threshold(_SELDOM)
    yield
    # An import may have chosen its own.
    if gc.get_threshold()[0] == _SELDOM:
        gc.set_threshold(usual[0])


def _preload(control: socket.socket, modules: list[str]) -> Inheritance:
    def give_up(reason: str) -> NoReturn:
        channel.send(control, {"op": "failed", "reason": reason})
        os._exit(1)

    os.environ.setdefault(_HARMLESS_CHECK, "1")
    before = dict(os.environ)
    with fork_safety.environment_reads() as reads:
        module = ""
        try:
            for module in modules:
                # Submodules may fail: they only save time, and some cannot be imported by name.
                with contextlib.suppress(*[Exception] * ("." in module)):
                    importlib.import_module(module)
            for adapter in _adapters.active():
                adapter.preload()
        except BaseException as error:
            give_up(f"importing {module} failed: {error!r}")
        warmup.warm_up()
    if modules:
        warmup.prepare_parking(modules)
    cleanup.disarm_finalizers()
    if hazard := fork_safety.fork_hazard():
        give_up(hazard)
    inheritance = Inheritance(dict(os.environ.items() - before.items()))
    # A collection in a worker would otherwise write to, and so copy, every page of these objects.
    gc.collect()
    gc.freeze()
    huge_pages.collapse()
    page_faults.prepare()
    channel.send(control, {"op": "ready", "reads": sorted(reads), "exported": inheritance.exported})
    return inheritance


def _split(keepers: Fd, workers: Fd, gpud: Fd) -> socket.socket:
    """Forks the worker, and turns this process into its keeper."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Set before the fork, so that the keeper adopts every orphan. The setting survives exec.
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (worker := os.fork()) != 0:
        try:
            os.dup2(keepers.fileno(), 0)
            os.execve(gpud.fileno(), ["gpud", "keeper", str(worker)], {})
        finally:
            os._exit(1)
    keepers.close()
    gpud.close()
    os.setsid()
    for adapter in _adapters.active():
        adapter.reseed()
    control = workers.into_socket()
    if page_faults.are_known():
        page_faults.take(unless_called=control)
    else:
        warmup.warm_up(unless_called=control)
    return control
