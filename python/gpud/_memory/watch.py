"""Samples the worker's memory around every call. It must be cheap, and never raises."""

from __future__ import annotations

import contextlib
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpud._memory import gauges
from gpud._memory.growth import Growth
from gpud._system import errors, grant, out_of_memory

if TYPE_CHECKING:
    from gpud._memory.heap import Roots
    from gpud._runtime.caller import Caller

#: Every call is measured, until a run of short ones has used up this many readings. From then on
#: readings are spaced, so that they take a fiftieth of the time at most.
_BURST, _SPACING, _LEAST_SECONDS = 32, 50, 0.002
_MOST_SAMPLES = 512

#: This worker's `Watch`.
current: Watch | None = None


class Watch:
    def __init__(self, root: list[object], callers: Callable[[], list[Caller]]) -> None:
        global current
        current = self
        self._root, self._callers = root, callers
        self.cuda = gauges.Cuda() if grant.gpus() else None
        self.host = gauges.Host(has_peaks=self.cuda is None)
        #: Seconds, calls so far, bytes, and the peak since the sample before.
        self.history: list[tuple[float, int, int, int | None]] = []
        #: The last call's bytes before, at the peak and after, and how many calls these cover.
        self.last_call: tuple[int, int | None, int, int] | None = None
        #: Set by a call that only asks about memory, and so should not count as the last one.
        self.is_asking = False
        self._growth = [Growth(self.roots, each) for each in (self.cuda, self.host) if each]
        self._calls = self._measured_calls = self._level = 0
        self._began = self._sampled = self._due = time.monotonic()
        self._allowance, self._interval = float(_BURST), _LEAST_SECONDS

    def before_call(self) -> None:
        # Sample now, or the peak of earlier unmeasured calls would count toward this call.
        if self._calls != self._measured_calls and time.monotonic() >= self._due:
            self._sample()

    def after_call(self, is_inflated: bool = False) -> None:
        """`is_inflated` says that gpud itself holds more for a while, which is no leak."""
        if self.is_asking:
            self.is_asking = False
            self.start_afresh()
            return
        self._calls += 1
        if time.monotonic() >= self._due and (levels := self._sample()) and not is_inflated:
            self._look_for_growth(levels)

    def catch_up(self) -> None:
        if self._calls != self._measured_calls:
            self._sample()

    def start_afresh(self) -> int:
        """Forgets the peak of gpud's own work, and returns the bytes held."""
        with contextlib.suppress(Exception):
            self._level = self._read()[0].level
        return self._level

    def level(self, on_gpu: bool) -> int:
        """The bytes held now, read without resetting the running call's peak."""
        return self.cuda.level() if on_gpu and self.cuda else self.host.level()

    def roots(self, error: BaseException | None = None) -> Roots:
        from gpud._memory.heap import Roots

        held = (caller.operations.objects._held.values() for caller in self._callers())
        trace = None if error is None else error.__traceback__
        frames = [frame for frame, _ in traceback.walk_tb(trace)]
        return Roots(self._root, [value for each in held for value, _ in each], frames)

    def explain(self, error: BaseException) -> None:
        """Leaves the largest holders on an out-of-memory error, for the client to show."""
        if text := self.holders(error):
            vars(error)[out_of_memory.HOLDERS] = text

    def holders(self, error: BaseException) -> str | None:
        with contextlib.suppress(Exception):
            if (cause := out_of_memory.out_of_memory_in(error)) is not None:
                from gpud._memory import questions

                return questions.largest_holders(self, cause)
        return None

    def _read(self) -> list[gauges.Reading]:
        """Reads each gauge and resets its peak. The learner's device comes first."""
        return [gauge.take() for gauge in (self.cuda, self.host) if gauge]

    def _sample(self) -> list[int]:
        now, cost = time.monotonic(), time.thread_time()
        calls, self._measured_calls = self._calls - self._measured_calls, self._calls
        earned, self._sampled = (now - self._sampled) / self._interval, now
        self._allowance = max(min(self._allowance + earned, _BURST) - 1, 0)
        self._due = now if self._allowance >= 1 else now + self._interval
        try:
            readings = self._read()
        except Exception:
            return []
        self._interval = max(_LEAST_SECONDS, min(_SPACING * (time.thread_time() - cost), 0.05))
        level, peak = readings[0]
        self.last_call, self._level = (self._level, peak, level, calls), level
        self.history.append((now - self._began, self._calls, level, peak))
        if len(self.history) > _MOST_SAMPLES:
            self._thin()
        return [reading.level for reading in readings]

    def _thin(self) -> None:
        """Keeps one sample for each stretch of time, with the highest peak of that stretch."""
        width = self.history[-1][0] / (_MOST_SAMPLES // 2)
        kept: dict[int, tuple[float, int, int, int | None]] = {}
        for seconds, calls, level, peak in self.history:
            stretch = int(seconds / width)
            if peak is not None and stretch in kept:
                peak = max(peak, kept[stretch][3] or 0)
            kept[stretch] = (seconds, calls, level, peak)
        self.history = list(kept.values())

    def _look_for_growth(self, levels: list[int]) -> None:
        for growth, level in zip(self._growth, levels, strict=False):
            if growth.is_suspect(level):
                try:
                    if message := growth.investigate(self._calls):
                        self._growth = []
                        _warn_caller(message)
                        return
                except Exception:
                    # The heap is too large to walk in time, or memory is too short. Stop looking.
                    self._growth = []
                finally:
                    self.start_afresh()


def _warn_caller(message: str) -> None:
    """Warns without naming a line, and never raises, since no code of the user's is running."""
    try:
        warnings.warn_explicit(message, errors.Warning, "gpud", 0, "gpud")
    except errors.Warning:
        print(f"gpud: {message}", file=sys.stderr)
