"""Shows the daemon whether this worker is busy, in the page of memory that they share.

`_runtime.board` and `_system.overhead` write other parts of the page.
"""

from __future__ import annotations

import mmap
import time

from gpud._runtime import board
from gpud._system import overhead
from gpud._system.datagrams import Fd

#: Bytes of the page. The daemon writes `_COMMITTED`.
_DOING, _COMMITTED, _CAPPED, _FINALISERS = 0, 1, 2, 7
#: The page's second eight bytes hold the time when the last call ended.
_LAST_CALL = 1
_IDLE, _CALLING, _PARKING, _FINISHING = 0, 1, 2, 3


class Activity:
    def __init__(self, memfd: Fd) -> None:
        self._page = overhead.page = memoryview(mmap.mmap(memfd.fileno(), 0))
        memfd.close()
        self._times = self._page.cast("Q")
        board.install(self._page)
        self.mark_idle()

    def mark_busy(self) -> None:
        board.begin()
        self._page[_DOING] = _CALLING

    def mark_idle(self, was_used: bool = True) -> None:
        if was_used:
            self._times[_LAST_CALL] = time.monotonic_ns()
        self._page[_DOING] = _IDLE

    def mark_parking(self) -> None:
        self._page[_DOING] = _PARKING

    def mark_finishing(self) -> None:
        self._page[_DOING] = _FINISHING

    def idle_seconds(self) -> float:
        return (time.monotonic_ns() - self._times[_LAST_CALL]) / 1e9

    def is_parking_final(self) -> bool:
        return bool(self._page[_COMMITTED])

    def show_cap(self) -> None:
        """Says that torch's allocator is capped."""
        self._page[_CAPPED] = 1

    def show_finalisers(self, bits: int) -> None:
        """For a parking: whether the learner has finalisers, and some that complete files."""
        self._page[_FINALISERS] = bits
