"""Cleans up after calls: joins threads, runs exit hooks, and reports shared memory to remove."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker

from gpud._runtime import notices

_PATIENCE_SECONDS = 30
_hooks_at_start = 0
#: What to do at the end of every call, as at the end of a cell.
after_call: list[Callable[[], None]] = []


def install() -> None:
    global _hooks_at_start
    _hooks_at_start = atexit._ncallbacks()
    # Tell the client of shared memory, since the tracker that would remove it dies with the worker.
    for name in ("register", "unregister"):
        setattr(
            resource_tracker,
            name,
            functools.partial(_report, getattr(resource_tracker, name), name),
        )


def _report(track: Callable[[str, str], None], what: str, name: str, kind: str) -> None:
    track(name, kind)
    notices.send("resource", (what == "register", name, kind))


def finish_background_work() -> None:
    """Waits for an isolated function's threads, such as a checkpoint's, and runs its hooks."""

    def threads() -> list[threading.Thread]:
        return [
            t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()
        ]

    def finish() -> None:
        # These end the idle threads of executors, which would otherwise wait for ever.
        for hook in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
            hook()
        for thread in threads():
            thread.join()

    if threads():
        helper = threading.Thread(target=finish, daemon=True)
        helper.start()
        helper.join(_PATIENCE_SECONDS)
    if names := ", ".join(thread.name for thread in threads()):
        print(
            f"gpud: after {_PATIENCE_SECONDS} s these threads are ended unfinished: {names}",
            file=sys.stderr,
        )
    # Run these before the exit hooks, one of which closes matplotlib's figures.
    while after_call:
        after_call.pop()()
    if atexit._ncallbacks() != _hooks_at_start:
        atexit._run_exitfuncs()
