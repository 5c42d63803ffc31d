"""Finds what goes on in a notebook between its cells, which a parking would end."""

from __future__ import annotations

import asyncio
import sys
import types
from collections.abc import Iterator
from typing import Any

from gpud._runtime import cleanup, wishes
from gpud._snapshot import background
from gpud._system import origins

_OF_THE_KERNEL = ("ipykernel.", "tornado.", "zmq.", "asyncio.", "gpud.", "IPython.")


def every(kernel: Any) -> list[str]:
    learners = (f"the learner {name!r}" for name in wishes.named_learners())
    return [*on_the_main_thread(kernel), *elsewhere(kernel), *learners]


def on_the_main_thread(kernel: Any) -> Iterator[str]:
    """The work that the kernel's event loop will run. It may use any tensor."""
    loop = kernel.io_loop.asyncio_loop
    for task in asyncio.all_tasks(loop):
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame is None or not _is_the_kernels(frame.f_globals.get("__name__")):
            names = [name for name, each in origins.main().items() if each is task]
            yield f"the asyncio task {names[0] if names else task.get_name()!r}"
    for timer in getattr(loop, "_scheduled", ()):
        callback = timer._callback
        if isinstance(callback, types.FunctionType) and not _is_the_kernels(callback.__module__):
            yield f"the timer that will call {callback.__name__}"
    if kernel.eventloop is not None:
        yield f"the windows of {kernel.shell.active_eventloop}"


def elsewhere(kernel: Any) -> Iterator[str]:
    if getattr(getattr(kernel, "debugger", None), "is_started", False):
        yield "the debugger's session"
    scripts = kernel.shell.magics_manager.registry.get("ScriptMagics")
    if hasattr(scripts, "stop_event_loop") and all(
        each.returncode is not None for each in scripts.bg_processes
    ):
        # `%%bash` leaves a thread, and starts another when it needs one.
        scripts.bg_processes.clear()
        scripts.stop_event_loop()
    iterators = []
    if "torch" in sys.modules:
        from gpud._snapshot import loaders

        iterators = loaders.running()
    # A learner would wait for its work to finish. A notebook's may be meant to go on.
    yield from background.for_good(iterators) or cleanup.unfinished_work()


def _is_the_kernels(module: object) -> bool:
    return f"{module}.".startswith(_OF_THE_KERNEL)
