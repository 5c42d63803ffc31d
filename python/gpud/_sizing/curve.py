"""Models a step's peak memory as a function of the batch size.

The bytes in use at any one moment of a step are linear in the batch. The peak is not: it lies in
the optimiser's step for a small batch, and in the backward pass for a large one. So each moment
gets a line, and the peak is the highest of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

#: No search goes beyond this.
LARGEST = (1 << 31) - 1


class Moment(NamedTuple):
    operator: str
    #: Goes up by one when a backward pass begins, and again when it ends.
    phase: int
    nbytes: int


@dataclass
class Timeline:
    """The tensors' bytes during each operator of one step."""

    batch_size: int
    moments: list[Moment] = field(default_factory=list)

    @property
    def peak(self) -> int:
        return max((each.nbytes for each in self.moments), default=0)

    def raised_to(self, peak: int) -> Timeline:
        """This timeline, with its highest moment no lower than `peak`."""
        highest = self.peak
        moments = [
            each._replace(nbytes=max(peak, highest)) if each.nbytes == highest else each
            for each in self.moments
        ]
        return Timeline(self.batch_size, moments)

    def phase_peaks(self) -> list[int]:
        peaks: dict[int, int] = {}
        for each in self.moments:
            peaks[each.phase] = max(peaks.get(each.phase, 0), each.nbytes)
        return list(peaks.values())


class Line(NamedTuple):
    fixed: int
    per_sample: int

    def at(self, batch_size: int) -> int:
        return self.fixed + self.per_sample * batch_size


@dataclass(frozen=True)
class Curve:
    lines: tuple[Line, ...]

    @staticmethod
    def through(one: Timeline, other: Timeline) -> Curve:
        """The curve through two timelines. It is exact at the batch size of `one`."""
        lines = set()
        for here, there in _matched(one, other):
            slope = max(0, round((there - here) / (other.batch_size - one.batch_size)))
            slope = min(slope, here // one.batch_size)
            lines.add(Line(here - slope * one.batch_size, slope))
        kept: list[Line] = []
        for line in sorted(lines, reverse=True):
            if not kept or line.per_sample > kept[-1].per_sample:
                kept.append(line)
        return Curve(tuple(kept))

    def line_at(self, batch_size: int) -> Line:
        return max(self.lines, key=lambda line: line.at(batch_size))

    def at(self, batch_size: int) -> int:
        return self.line_at(batch_size).at(batch_size)

    def largest(self, room: float) -> int:
        """The largest batch whose peak is within `room`, or 0."""
        if self.at(1) > room:
            return 0
        sizes = (int((room - fixed) // slope) for fixed, slope in self.lines if slope)
        return min([LARGEST, *sizes])


def _matched(one: Timeline, other: Timeline) -> Iterable[tuple[int, int]]:
    """The bytes at the same moments of two steps, as finely as they can be matched."""
    if [each.operator for each in one.moments] == [each.operator for each in other.moments]:
        return [(a.nbytes, b.nbytes) for a, b in zip(one.moments, other.moments, strict=True)]
    if len(here := one.phase_peaks()) == len(there := other.phase_peaks()):
        return zip(here, there, strict=True)
    return [(one.peak, other.peak)]
