"""Warms up the code that every worker runs before the user's, by running it to no effect.

In a fork server, this fills caches once for all workers. In a spare worker, it takes many of the
page faults that would otherwise delay the first reply, until `page_faults` knows them all.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import re
import select
import socket
import warnings
from collections.abc import Iterator

from gpud import _adapters
from gpud._mirror import randomness, sights
from gpud._pickling import pickling
from gpud._remote.objects import Objects
from gpud._remote.operations import Operations
from gpud._runtime import sparing, surroundings
from gpud._system import origins


def _steps(is_spare: bool) -> Iterator[None]:
    """Runs the warm-up, and yields at each point where it may be stopped."""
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
    yield
    # Most learners are of a class in one of the user's modules, whose import is repeated.
    origins.is_library(os.devnull)
    with sparing.files(compile("class Sample: pass", "", "exec")):
        sights.Look([Objects, _steps], __name__)
    # A fork server would note these as variables that it depends on.
    if is_spare:
        yield
        with surroundings.unchanged():
            os.environ.update(os.environ)


def warm_up(unless_called: socket.socket | None = None) -> None:
    """Runs the warm-up, but stops as soon as a message arrives on `unless_called`."""
    calling = select.poll()
    if unless_called is not None:
        calling.register(unless_called, select.POLLIN)
    # Warming up only saves time. What fails here fails again in a call, which reports it.
    with contextlib.suppress(Exception):
        for _ in _steps(unless_called is not None):
            if calling.poll(0):
                return


def prepare_parking(preloaded: list[str]) -> None:
    """In a fork server: does once what every parking of its workers would otherwise repeat."""
    with contextlib.suppress(Exception):
        for name in ("jobs", "trial_worker"):
            importlib.import_module(f"gpud._snapshot.{name}")
        from gpud._snapshot import baseline, paths

        paths.constants()
        baseline.make(preloaded)
    # That has filled a cache with every class. A worker that emptied it would copy all their pages.
    warm_up()
