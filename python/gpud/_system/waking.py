"""Tells from how its waits end whether a native late thread, or another process's, has been asked.

A thread that the worker has woken does the worker's work, until a wait of its own runs out. One
that a thread has woken which was not asked itself, has not been asked either. Only the tracer sees
how calls end. Python's own threads also wait for the GIL, so `late_work` speaks for those.

The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import errno
from collections.abc import Sequence

if __package__:
    from gpud._system import system_calls, waits
else:
    import system_calls  # type: ignore[import-not-found,no-redef]
    import waits  # type: ignore[import-not-found,no-redef]

_WRITES = ("write_bytes", "write_parts", "send_to", "send_message")
_POLLS = (*waits.POLLS, *waits.EPOLLS, *waits.SELECTS)


class Waking:
    """What is known of one thread."""

    def __init__(self, thread: int, addresses: dict[str, bytes]) -> None:
        self._thread, self._addresses, self.is_asked = thread, addresses, False
        #: The call that it is in.
        self._number = -1
        self._arguments: tuple[int, ...] = (0,) * 6
        #: Whether an unasked thread has woken it, or may have: since its last wait, and in that.
        self._is_stirred = self._was_stirred = False
        #: Those to which an unasked thread has written. What comes through them is no order.
        self._stirred_channels: set[str] = set()
        #: Whether its work has come through a pipe or the like, and so may include a pause.
        self._has_an_order = False

    def enter(self, number: int, arguments: Sequence[int]) -> None:
        # A restart goes on with the call before it.
        if system_calls.CALLS.get(number) != ("wait",):
            self._number, self._arguments = number, tuple(arguments)

    def leave(self, result: int) -> None:
        number, (place, operation, *_) = self._number, self._arguments
        if number == waits.FUTEX and operation & 0x7F in system_calls.FUTEX_WAITS:
            is_mutex = waits.is_for_a_mutex(self._arguments)
            if result == -errno.ETIMEDOUT or (result in (0, -errno.EAGAIN) and not is_mutex):
                self._end_wait(has_run_out := result == -errno.ETIMEDOUT)
                self.is_asked |= not (has_run_out or self._was_stirred)
        elif number in waits.SLEEPS and result == 0:
            self.is_asked &= self._has_an_order
        elif number in _POLLS and result >= 0:
            is_pause = number in waits.SELECTS and not place
            # A look that does not wait says nothing.
            if result or not ((is_pause and self._has_an_order) or self._is_a_glance()):
                self._end_wait(result == 0)
            if result:
                self._take_order(waits.descriptors(self._thread, [number, *self._arguments]))
        elif number in waits.READS and result > 0:
            self._take_order([place])

    def _is_a_glance(self) -> bool:
        at, is_address = (waits.POLLS | waits.EPOLLS).get(self._number, (0, True))
        return not is_address and not self._arguments[at] & 0xFFFFFFFF

    def _end_wait(self, has_run_out: bool) -> None:
        self._was_stirred, self._is_stirred = self._is_stirred, False
        if has_run_out or self._was_stirred:
            self.is_asked = self._has_an_order = False

    def _take_order(self, fds: list[int]) -> None:
        if self._has_an_order and not self._stirred_channels:
            return
        names = {waits.channel(self._thread, each, self._addresses) for each in fds}
        if names & self._stirred_channels:
            self.is_asked = self._has_an_order = False
        elif names and "" not in names and not (self._is_stirred or self._was_stirred):
            self.is_asked = self._has_an_order = True

    def hear(self, name: str | None) -> None:
        """An unasked thread wakes this futex or channel. None stands for whatever it waits for."""
        if name is None:
            self._is_stirred = True
        elif name.startswith("futex"):
            is_waiting = self._number == waits.FUTEX and waits.futex(self._arguments[0]) == name
            self._is_stirred |= is_waiting
        else:
            self._stirred_channels.add(name)


def stir(
    thread: int,
    number: int,
    arguments: Sequence[int],
    addresses: dict[str, bytes],
    others: Sequence[Waking],
) -> None:
    """Takes note of a call by a thread that has not been asked."""
    if number == waits.FUTEX and arguments[1] & 0x7F not in system_calls.FUTEX_WAITS:
        for each in others:
            each.hear(waits.futex(arguments[0]))
    elif others and system_calls.CALLS[number][0] in _WRITES:
        name = waits.channel(thread, arguments[0] & 0xFFFFFFFF, addresses)
        for each in others if name else ():
            each.hear(name)
