"""Turns a client's Ctrl-C into a KeyboardInterrupt in the call that it was meant for, and no other.

The client writes the call's number to a pipe, and the kernel raises SIGIO. That needs no thread in
the worker, which would make its forks unsafe, and does not depend on the daemon.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
from pathlib import Path
from types import FrameType

from gpud._pickling import definitions
from gpud._system.datagrams import Fd
from gpud._wire.frames import CALL_NUMBER


class InterruptPipe:
    """The pipe on which one client writes the number of a call to interrupt."""

    def __init__(self, pipe: Fd) -> None:
        self._pipe = pipe
        #: The latest call that the client has asked to interrupt.
        self.wanted = -1
        #: The count of rings when it was last read. One may have come before it could raise SIGIO.
        self.rings_seen = -1
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def wants(self, number: int) -> bool:
        with contextlib.suppress(BlockingIOError):
            if rung := os.read(self._pipe.fileno(), 512 * CALL_NUMBER.size):
                (self.wanted,) = CALL_NUMBER.unpack(rung[-CALL_NUMBER.size :])
        return self.wanted >= number


class Interrupts:
    def __init__(self) -> None:
        #: The call that may be interrupted now. Outside the user's code it is None.
        self.call: tuple[InterruptPipe, int] | None = None
        self.delivered = False
        self._rings = 0
        signal.signal(signal.SIGIO, self._on_ring)
        signal.signal(signal.SIGINT, self._on_interrupt)
        os.register_at_fork(after_in_child=self._forget)

    def begin(self, interrupt_pipe: InterruptPipe, number: int) -> None:
        self.delivered = False
        self.call = (interrupt_pipe, number)
        if interrupt_pipe.rings_seen != self._rings:
            interrupt_pipe.rings_seen = self._rings
            interrupt_pipe.wants(number)
        # Several of a client's calls may have been withdrawn while they waited.
        if interrupt_pipe.wanted >= number:
            raise KeyboardInterrupt

    def _on_ring(self, number: int, frame: FrameType | None) -> None:
        self._rings += 1
        if self.call is not None and not self.delivered and self.call[0].wants(self.call[1]):
            self.delivered = True
            _interrupt_children()
            # As SIGINT, so that a handler of the user's or a framework's sees it.
            signal.raise_signal(signal.SIGINT)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.call is not None:
            raise KeyboardInterrupt

    def _forget(self) -> None:
        self.call = None
        if signal.getsignal(signal.SIGINT) == self._on_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _interrupt_children() -> None:
    """Sends children SIGINT as a terminal would, but spares loaders and pools for later calls."""
    spared = {child.pid for child in definitions.children() if child.daemon}
    for listing in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for pid in map(int, listing.read_text().split()):
                if pid not in spared and os.getpgid(pid) == os.getpgrp():
                    os.kill(pid, signal.SIGINT)
