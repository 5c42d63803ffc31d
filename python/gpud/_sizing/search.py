"""Chooses which batch sizes to try. It does no I/O."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from gpud._sizing.curve import Curve

#: The first probe leaves this share of the room to fragmentation.
_FIRST_SHARE = 0.95
#: Later probes aim this far below the predicted limit, so that they are likely to fit.
_AIM = 0.985
#: Pairs of a count and a share: after that many probes, reaching that share of the limit will do.
_CONTENT = ((4, 0.9), (0, 0.965))


@dataclass(frozen=True)
class Probe:
    """Real steps at one batch size, in a fresh worker."""

    batch_size: int
    fits: bool
    #: What the steps needed, with the context. None if they ran out of memory.
    peak_bytes: int | None


class Search:
    def __init__(self, curve: Curve, context: int, budget: int, at_most: int) -> None:
        self._curve, self._context, self._budget, self._at_most = curve, context, budget, at_most
        self.probes: list[Probe] = []

    @property
    def best(self) -> int:
        """The largest size that has fitted, or 0."""
        return max((each.batch_size for each in self.probes if each.fits), default=0)

    def next(self) -> int | None:
        """The size to try, or None when the search is over."""
        if not self.probes:
            guess = self._curve.largest((self._budget - self._context) * _FIRST_SHARE)
            # Batch norm cannot train on one example, so 1 is a last resort.
            return min(max(guess, 2), self._at_most)
        best = self.best
        failures = [p.batch_size for p in self.probes if not p.fits and p.batch_size > best]
        top = min(failures, default=self._at_most + 1) - 1
        if top <= best:
            return None
        limit = self._predicted_limit(best, top)
        if not best:
            # The prediction has been wrong every time, so retreat further every time.
            retreat = int((top + 1) * (1 - min(0.75, 0.04 * 2 ** len(self.probes))))
            is_guided = len(self.probes) == 1 and limit < top
            guess = int(limit * _AIM) if is_guided else min(limit, retreat)
            # The heap's unused space can be so large that no batch seems to fit, so set a floor.
            return min(max(guess, (top + 1) // 4, 2), top)
        share = next(share for count, share in _CONTENT if len(self.probes) >= count)
        if best >= limit * share:
            return None
        if failures and (limit == top or len(self.probes) >= 4):
            return (best + top + 1) // 2
        return limit if limit == self._at_most else max(best + 1, int(limit * _AIM))

    def _predicted_limit(self, best: int, top: int) -> int:
        """The largest size up to `top` that should fit, by the curve as the probes correct it."""
        curve, context = self._curve, self._context
        seen = {p.batch_size: p.peak_bytes for p in self.probes if p.peak_bytes is not None}

        def judging_by(tried: int, size: int) -> float:
            ratio = (seen[tried] - context) / max(1, curve.at(tried))
            # Less use than predicted scales the curve. More is mostly the allocator's fixed cost.
            return seen[tried] + (curve.at(size) - curve.at(tried)) * min(1.0, max(ratio, 0.1))

        def need(size: int) -> float:
            if best in seen and top + 1 in seen:
                share = (size - best) / (top + 1 - best)
                return judging_by(best, size) * (1 - share) + judging_by(top + 1, size) * share
            tried = best if best in seen else top + 1
            return judging_by(tried, size) if tried in seen else context + curve.at(size)

        return best + bisect.bisect_right(range(best + 1, top + 1), float(self._budget), key=need)
