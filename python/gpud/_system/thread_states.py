"""Reads from /proc what the threads of this process, or its children, are waiting for."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import NamedTuple

from gpud._system import proc, waits


class State(NamedTuple):
    is_running: bool
    #: The system call that it is in, if that is known, and its arguments.
    call: int = -1
    arguments: tuple[int, ...] = (0,) * 6

    @property
    def waits_for_a_lock(self) -> bool:
        """With no time limit. A wait for the GIL has one."""
        return self.call == waits.FUTEX and not self.arguments[3]

    @property
    def is_sleeping(self) -> bool:
        """Whether it waits for time to pass, rather than for a peer or a lock."""
        is_pause = self.call in waits.SELECTS and not self.arguments[0]
        is_timed = is_pause or self.call in (-1, waits.FUTEX, *waits.SLEEPS, *waits.EPOLLS)
        return is_timed and not (self.is_running or self.waits_for_a_lock)


def of(thread: int | None) -> State:
    state = State(False)
    with contextlib.suppress(OSError, ValueError):
        status = Path(f"/proc/{thread}/task/{thread}/stat").read_bytes()
        state = State(status.rpartition(b")")[2].split()[0] != b"S")
        # Some sandboxes lack this file.
        words = Path(f"/proc/{thread}/task/{thread}/syscall").read_text().split()
        if len(words) < 7 or state.is_running:
            return State(True)
        state = State(False, int(words[0]), tuple(int(each, 16) for each in words[1:7]))
    return state


def is_busy(process: int) -> bool:
    """Whether a child runs or lets time pass, rather than waiting for work."""
    if (found := proc.process(process)) is None or found.is_zombie:
        return False
    state = of(process)
    return state.is_running or state.is_sleeping


def native() -> set[int]:
    """The threads that Python has not started."""
    pythons = {each.native_id for each in threading.enumerate()} | {threading.get_native_id()}
    return set(map(int, os.listdir("/proc/self/task"))) - pythons


def polled_by(thread: int) -> list[int]:
    """The descriptors that it polls."""
    call = waits.call_of(thread)
    return [] if call and call[0] in waits.READS else waits.descriptors(thread, call)
