"""Detects memory that grows from call to call, and decides when to warn of it.

A gauge alone cannot tell a leak from an allocator that is warming up. So rises only prompt a
census, and a warning needs the same holder to have grown at a steady rate across three of them.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpud._memory import gauges
from gpud._system.units import format_bytes

if TYPE_CHECKING:
    from gpud._memory.census import Census
    from gpud._memory.heap import Roots

#: How many rises lead to the first census, and to each further one.
_FIRST_RISES, _FURTHER_RISES = 8, 5
#: Less growth than this is not looked into.
_LEAST_BYTES = 2 << 20
#: Growth by this many bytes prompts a census after only this many rises.
_URGENT_BYTES, _URGENT_RISES = 1 << 30, 3
#: For growth that no object of the user's explains: how much between censuses makes the search
#: include libraries, and how much in all is reported without naming a holder.
_SEARCHED_BYTES, _UNNAMED_BYTES = 4 << 20, 128 << 20
_PATIENCE_SECONDS = 20
#: After the first few censuses, they are spaced to take a fiftieth of the time at most.
_FREE_CENSUSES, _SPACING = 8, 50


class Growth:
    def __init__(self, roots: Callable[[], Roots], gauge: gauges.Host | gauges.Cuda) -> None:
        self._roots, self._gauge = roots, gauge
        self._on_gpu = isinstance(gauge, gauges.Cuda)
        self._previous = self._lowest = self._rises = 0
        #: Multiplies the thresholds. It doubles with each false alarm, so those become rare.
        self._backoff = 1
        self._libraries = False
        self._censuses, self._due = 0, 0.0
        #: For each recent census: the number of calls so far, the gauge's level, and the census.
        self._seen: list[tuple[int, int, Census]] = []

    def is_suspect(self, level: int) -> bool:
        self._rises += level > self._previous
        self._previous = level
        self._lowest = min(self._lowest, level)
        if self._due and time.monotonic() < self._due:
            return False
        grown = level - self._lowest
        rises = _FURTHER_RISES if self._seen else _FIRST_RISES
        return (grown >= _LEAST_BYTES * self._backoff and self._rises >= rises * self._backoff) or (
            grown >= _URGENT_BYTES and self._rises >= _URGENT_RISES * self._backoff
        )

    def investigate(self, calls: int) -> str | None:
        """Takes a census, and returns the warning if it is time for one."""
        from gpud._memory import census, survey

        count = functools.partial(census.take, on_gpu=self._on_gpu, capacity=self._gauge.capacity())
        began = time.monotonic()
        taken = survey.look(self._roots(), count, self._libraries, _PATIENCE_SECONDS, weighs=True)
        level = self._previous = self._lowest = self._gauge.level()
        self._rises, self._censuses = 0, self._censuses + 1
        if self._censuses >= _FREE_CENSUSES:
            self._due = began + _SPACING * (time.monotonic() - began)
        self._seen = [*self._seen[-2:], (calls, level, taken)]
        if len(self._seen) < 2:
            return None
        times, levels, censuses = zip(*self._seen, strict=True)
        span = times[-1] - times[0]
        loose = [level - each.bounded for level, each in zip(levels, censuses, strict=True)]
        unexplained = loose[-1] - loose[0] if census.is_steady(times, loose) else 0
        is_complete = len(self._seen) == 3
        if is_complete and (growing := census.growing(times, censuses)):
            return self._warning(census.describe(growing, span, taken))
        if census.growing(times[-2:], censuses[-2:]):
            self._backoff = 1
        elif not is_complete and unexplained >= _SEARCHED_BYTES:
            pass  # the third census will tell whether it is steady
        elif not self._libraries and unexplained >= 2 * _SEARCHED_BYTES:
            self._libraries, self._seen, self._backoff = True, [], 1
        elif unexplained >= _UNNAMED_BYTES:
            return self._warning(
                f"about {format_bytes(unexplained // span)} a call, and no Python container "
                "accounts for it, so native code is the likely cause"
            )
        else:
            self._backoff *= 2
        return None

    def _warning(self, finding: str) -> str:
        where = "GPU" if self._on_gpu else "host"
        return (
            f"this learner's {where} memory grows from call to call: {finding}\n"
            "hint: gpud.memory(learn), or `gpud memory NAME`, shows what holds each tensor"
        )
