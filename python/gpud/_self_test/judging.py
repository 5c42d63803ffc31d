"""Judges a receipt by the driver's own figures, which are read here and not by the daemon."""

from __future__ import annotations

import time
from dataclasses import dataclass

from gpud._system import driver
from gpud._system.receipt import Receipt
from gpud._system.units import format_bytes

#: How long the driver may take to answer, and its total to fall.
_PATIENCE_SECONDS = 5


class Failed(Exception):
    """What gpud promises does not hold."""


class Unchecked(Exception):
    """This machine cannot show whether it holds."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    #: Whether others use it, and so move its total.
    is_shared: bool
    #: Whether the driver gives its total. Otherwise nothing can be reserved on it.
    is_metered: bool

    def free_bytes(self) -> int | None:
        gpus = driver.ask_nvml(driver.Nvml.gpus, _PATIENCE_SECONDS) or []
        return next((it.free_bytes for it in gpus if it.uuid == self.uuid and it.total_bytes), None)

    def check_return(self, receipt: Receipt, nbytes: int, free_before: int | None) -> str:
        """Raises unless `nbytes` have come back. Returns the evidence."""
        # A receipt's own text also speaks of the caller's context.
        said = receipt.outcome + (f" ({receipt.reason})" if receipt.reason else "")
        if receipt.outcome not in ("verified", "unknown"):
            raise Failed(f"the receipt says {said}")
        if receipt.verified and receipt.freed_bytes is not None and receipt.freed_bytes < nbytes:
            held, freed = format_bytes(nbytes), format_bytes(receipt.freed_bytes)
            raise Failed(f"the worker held {held}, but its receipt shows {freed}")
        if (rise := self._rise(free_before, nbytes)) is None:
            raise Unchecked(f"the driver gives no total, and the receipt says {said}")
        seen = f"the GPU's free memory rose by {format_bytes(rise)}, and the receipt says {said}"
        if rise >= nbytes or (self.is_shared and receipt.verified):
            return seen
        # Where the driver listed the worker, the daemon has waited, and knows why it cannot tell.
        is_excused = not receipt.verified and any(each.processes for each in receipt.devices)
        raise (Unchecked if self.is_shared or is_excused else Failed)(seen)

    def _rise(self, before: int | None, expected: int) -> int | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while before is not None and (now := self.free_bytes()) is not None:
            if now - before >= expected or time.monotonic() > deadline:
                return max(0, now - before)
            time.sleep(0.1)
        return None
