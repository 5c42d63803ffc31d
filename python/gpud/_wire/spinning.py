"""Waits for the next frame without sleeping, while calls come back to back and a core is free.

A process that sleeps must be woken, and by then its core's caches hold another's data. For a
short call that costs more than all else.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import time
from pathlib import Path

#: The longest spin. Beside a longer wait, a wake-up matters little.
_MOST_SECONDS = 0.005
#: It spins once this many waits in a row have been that short.
_SHORT_WAITS = 4
#: While no core is free it tries ever more seldom, up to once in this many waits.
_LONGEST_REST = 64

Events = list[tuple[int, int]]


class Spinner:
    """Call `begin` before each wait, and `end` after it."""

    def __init__(self, poll: select.poll) -> None:
        self._poll = poll
        self._until = 0.0
        #: How many short waits must pass before the next spin, and after one that finds no core.
        self._left, self._rest = _SHORT_WAITS, 0

    def begin(self) -> Events:
        """The events, or none if it is time to sleep."""
        self._until = time.monotonic() + _MOST_SECONDS
        if self._left:
            self._left -= 1
            return []
        if (events := self._poll.poll(0) or self._spin()) is None:
            self._left, self._rest = self._rest, min(2 * self._rest + 1, _LONGEST_REST)
        return events or []

    def end(self) -> None:
        if time.monotonic() > self._until:
            self._left = max(self._left, _SHORT_WAITS)

    def _spin(self) -> Events | None:
        """None if another process needs the core."""
        cores = _cores()
        try:
            load = os.open("/proc/loadavg", os.O_RDONLY)
        except OSError:
            return None
        try:
            while 0 < _running(load) <= cores:
                # The other side may have been woken on this very core.
                os.sched_yield()
                if (events := self._poll.poll(0)) or time.monotonic() > self._until:
                    self._rest = 0
                    return events
            return None
        finally:
            os.close(load)


def _running(load: int) -> int:
    """How many of the machine's threads run or wait for a core. Some sandboxes say 0."""
    try:
        return int(os.pread(load, 64, 0).split()[3].partition(b"/")[0])
    except (OSError, IndexError, ValueError):
        return 0


@functools.cache
def _cores() -> float:
    """How many this process may use. Spinning past a cgroup's quota would stall the work itself."""
    found: list[float] = [len(os.sched_getaffinity(0))]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups = (Path("/sys/fs/cgroup", controllers, e) for e in (own, *own.parents))
                found += filter(None, map(quota_of, groups))
    return min(found)


def quota_of(group: Path) -> float | None:
    """The cores' worth of time that a cgroup of either version allows."""
    for files in ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((group / each).read_text() for each in files).split()
            return int(quota) / int(period) if int(quota) > 0 else None
    return None
