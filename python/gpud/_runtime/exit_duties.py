"""Keeps the finalisers and the Ctrl-C handler that a repeated import leaves from running twice.

The caller has them too, and it has each change to their objects. So only the caller's run. A
finaliser with a connection or an open file is for this process's own, and runs here as well.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import cloudpickle

from gpud._pickling import finalisers
from gpud._runtime import cleanup, hand_offs
from gpud._runtime.second_run import Run, as_part_of, frames
from gpud._system import origins

#: The repeated modules that define a `__del__`. Without one, no search of the heap is needed.
_files: set[str] = set()


@contextlib.contextmanager
def left_to_the_caller(file: str, names: set[str], is_outermost: bool) -> Iterator[None]:
    """Runs around a module's code, which has these names."""
    older = {id(each): each for each in _finalised()} if is_outermost else None
    handler = signal.getsignal(signal.SIGINT)
    if "__del__" in names:
        _files.add(file)
    try:
        yield
    finally:
        if older is not None:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and handler is not None and signal.getsignal(signal.SIGINT) != handler:
                signal.signal(signal.SIGINT, handler)
            for each in _finalised():
                if id(each) not in older and _is_only_data(each):
                    finalisers.disarm(each)


def _finalised() -> list[Any]:
    return cleanup.instances(lambda kind: finalisers.source_of(kind) in _files) if _files else []


def _is_only_data(obj: object) -> bool:
    try:
        with hand_offs.unwatched():
            as_part_of(None, cloudpickle.dumps, obj, 5, lambda buffer: None)
    except Exception:
        return False
    return True


def _finalize(run: Run, call: Any, made: Any, obj: Any, /, *given: Any, **named: Any) -> None:
    """It still runs if the worker calls it."""
    call(made, obj, *given, **named)
    maker = next(e for e in frames() if not e.f_code.co_filename.startswith(origins.PACKAGE))
    is_users = origins.is_users(maker.f_globals) or origins.is_users_function(given[0])
    if run.module is not None and is_users and _is_only_data((given, named)):
        made.atexit = False
        made._registry[made].weakref = weakref.ref(obj)


GATES = {"weakref": {"finalize.__init__": _finalize}}
