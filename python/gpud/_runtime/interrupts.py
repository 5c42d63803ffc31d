"""Turns a client's Ctrl-C into a KeyboardInterrupt in the call that it was meant for, and no other.

The client writes the call's number to a pipe, and the kernel raises SIGIO. That needs no thread in
the worker, which would make its forks unsafe, and does not depend on the daemon.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import posix
import signal
import subprocess
import sys
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from gpud._pickling import definitions
from gpud._runtime import loops
from gpud._system.datagrams import Fd
from gpud._wire.frames import CALL_NUMBER, WHICH_LOOPS
from gpud._wire.submitting import CANCEL

#: How long an interrupted `os.system` waits for its shell, as `subprocess.run` does.
_SECONDS_TO_STOP = 0.25


class Interruptible(Protocol):
    is_asked: bool

    def wants(self, number: int) -> bool:
        """Whether this call is to be interrupted."""


class InterruptPipe:
    """The pipe on which one client writes the number of a call to interrupt."""

    def __init__(self, pipe: Fd) -> None:
        self._pipe = pipe
        #: The latest call that the client has asked to interrupt.
        self.wanted = -1
        #: The count of rings when it was last read. One may have come before it could raise SIGIO.
        self.rings_seen = -1
        #: Whether the client has asked which names the call's loops use.
        self.is_asked = False
        #: The submitted calls that it has cancelled.
        self._cancelled: set[int] = set()
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def wants(self, number: int) -> bool:
        self._read()
        return self.wanted >= number

    def has_cancelled(self, number: int) -> bool:
        self._read()
        self._cancelled = {each for each in self._cancelled if each >= number}
        return number in self._cancelled

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if rung := os.read(self._pipe.fileno(), 1 << 16):
                numbers = [each for (each,) in CALL_NUMBER.iter_unpack(rung)]
                self._cancelled.update(each - CANCEL for each in numbers if each >= CANCEL)
                self.wanted = max([self.wanted, *(each for each in numbers if each < CANCEL)])
                self.is_asked = WHICH_LOOPS in numbers


class Interrupts:
    def __init__(self) -> None:
        #: The call that may be interrupted now. Outside the user's code it is None.
        self.call: tuple[Interruptible, int] | None = None
        self.delivered = False
        self._rings = 0
        signal.signal(signal.SIGIO, self._on_ring)
        signal.signal(signal.SIGINT, self._on_interrupt)
        os.register_at_fork(after_in_child=self._forget)
        os.system = posix.system = system

    def begin(self, interrupt_pipe: InterruptPipe, number: int) -> None:
        self.delivered = False
        self.call = (interrupt_pipe, number)
        if interrupt_pipe.rings_seen != self._rings:
            interrupt_pipe.rings_seen = self._rings
            interrupt_pipe.wants(number)
        # Several of a client's calls may have been withdrawn while they waited.
        if interrupt_pipe.wanted >= number:
            raise KeyboardInterrupt

    def begin_submitted(self, call: Interruptible, number: int) -> None:
        self.delivered = False
        self.call = (call, number)
        if call.wants(number):
            self.delivered = True
            raise KeyboardInterrupt

    def _on_ring(self, number: int, frame: FrameType | None) -> None:
        self._rings += 1
        if self.call is not None and not self.delivered and self.call[0].wants(self.call[1]):
            self.delivered = True
            _interrupt_children()
            # As SIGINT, so that a handler of the user's or a framework's sees it.
            signal.raise_signal(signal.SIGINT)
        elif self.call is not None and self.call[0].is_asked:
            self.call[0].is_asked = False
            loops.tell(frame)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.call is not None:
            raise KeyboardInterrupt

    def _forget(self) -> None:
        self.call = None
        if signal.getsignal(signal.SIGINT) == self._on_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def system(command: Any) -> int:
    """Replaces `os.system`, during which no Python signal handler runs."""
    sys.audit("os.system", command := os.fsencode(command))
    # No environment is given to `execv`, so the shell also gets what `putenv` has set.
    shell = subprocess.Popen([b"/bin/sh", b"-c", command], close_fds=False)
    try:
        status = os.waitpid(shell.pid, 0)[1]
    except BaseException:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(_SECONDS_TO_STOP)
        raise
    shell.returncode = os.waitstatus_to_exitcode(status)
    return status


def _interrupt_children() -> None:
    """Sends descendants SIGINT as a terminal would, but spares loaders and pools for reuse."""
    spared = {child.pid for child in definitions.children() if child.daemon}
    found = [os.getpid()]
    for parent in found:
        with contextlib.suppress(OSError):
            for listing in Path(f"/proc/{parent}/task").glob("*/children"):
                with contextlib.suppress(OSError):
                    found += {*map(int, listing.read_text().split())} - spared
    for pid in found[1:]:
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == os.getpgrp():
                os.kill(pid, signal.SIGINT)
