"""Runs, to no effect, what every worker does before it reaches the user's code.

In a fork server that fills caches once for all workers. In a worker that is waiting to be needed,
it takes the page faults that would otherwise delay the first reply.
"""

from __future__ import annotations

import contextlib
import pickle
import re
import select
import socket
import warnings
from collections.abc import Iterator

from gpud import _adapters
from gpud._wire import pickling, randomness
from gpud._wire.objects import Objects
from gpud._wire.operations import Operations


def _steps() -> Iterator[None]:
    """Yields wherever it may stop."""
    yield
    for adapter in _adapters.active():
        adapter.apply_settings(pickle.loads(pickling.dumps(adapter.settings())))
        yield
    for generator in randomness.generators().values():
        generator.draw()
        generator.set(generator.get())
        generator.mark()
        yield
    # The caller's warning filters are mostly these, and arrive as patterns to be compiled.
    patterns = [part for each in warnings.filters for part in each if isinstance(part, re.Pattern)]
    pickle.loads(pickle.dumps(patterns))
    yield
    peer = Objects([])
    Operations([], peer).create(lambda: peer, (), {})


def rehearse(unless_called: socket.socket | None = None) -> None:
    """Stops as soon as there is a message on the socket."""
    calling = select.poll()
    if unless_called is not None:
        calling.register(unless_called, select.POLLIN)
    # It only saves time. What fails here fails again in a call, which reports it.
    with contextlib.suppress(Exception):
        for _ in _steps():
            if calling.poll(0):
                return
