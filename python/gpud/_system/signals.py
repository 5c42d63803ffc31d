"""Puts off Ctrl-C for a step that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Also defers an alarm, whose handler mostly raises a timeout."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGALRM) if is_main else ()
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    arrived: dict[int, FrameType | None] = {}
    try:
        for number in handlers:
            signal.signal(number, arrived.setdefault)
        yield
    finally:
        # A handler that is back may raise, and the other must still come back.
        with contextlib.ExitStack() as stack:
            for number, handler in handlers.items():
                stack.callback(signal.signal, number, handler)
        for each, frame in arrived.items():
            handlers[signal.Signals(each)](each, frame)
