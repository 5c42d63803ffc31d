"""Tells from how its waits end whether a native late thread, or another process's, has been asked.

A thread that the worker has woken does the worker's work, until a wait of its own runs out. One
that a thread has woken which was not asked itself, has not been asked either. Only the tracer sees
how calls end. Python's own threads also wait for the GIL, so `late_work` speaks for those.

A client such as gRPC's also sends from its timers and as a server answers, on any of its threads.
So once the worker has woken a thread of a library, or made a connection for it, all of its threads
may send. That ends if a late thread of Python's calls the library, or wakes one of them.

The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence

if __package__:
    from gpud._system import system_calls, thread_owners, waits
else:
    import system_calls  # type: ignore[import-not-found,no-redef]
    import thread_owners  # type: ignore[import-not-found,no-redef]
    import waits  # type: ignore[import-not-found,no-redef]

_WRITES = ("write_bytes", "write_parts", "send_to", "send_message")
#: It sends only what it has been given. Its busy threads also take work with no call that shows it.
_GRPC = "/grpc/_cython/"
_POLLS = (*waits.POLLS, *waits.EPOLLS, *waits.SELECTS)


class Waking:
    """What is known of one thread."""

    def __init__(self, thread: int, addresses: dict[str, bytes]) -> None:
        self.thread, self._addresses, self.is_asked = thread, addresses, False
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
                self._take_order(waits.descriptors(self.thread, [number, *self._arguments]))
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
        names = {waits.channel(self.thread, each, self._addresses) for each in fds}
        if names & self._stirred_channels:
            self.is_asked = self._has_an_order = False
        elif names and "" not in names and not (self._is_stirred or self._was_stirred):
            self.is_asked = self._has_an_order = True

    def awaits(self, name: str) -> bool:
        """Whether its present call waits for this futex or channel."""
        if self._number == waits.FUTEX:
            return waits.futex(self._arguments[0]) == name
        if name.startswith("futex"):
            return False
        fds = waits.descriptors(self.thread, [self._number, *self._arguments])
        return any(waits.channel(self.thread, each, self._addresses) == name for each in fds)

    def hear(self, name: str | None) -> None:
        """An unasked thread wakes this futex or channel. None stands for whatever it waits for."""
        if name is None:
            self._is_stirred = True
        elif name.startswith("futex"):
            self._is_stirred |= self.awaits(name)
        else:
            self._stirred_channels.add(name)


class Libraries:
    """Knows which native libraries in the process work for the worker alone."""

    def __init__(self, process: int) -> None:
        self._process = process
        self._of_thread: dict[int, str] = {}
        self._asked: set[str] = set()
        self._stirred: set[str] = set()

    def of(self, thread: int) -> str:
        """Empty for a thread of Python's, or of another process."""
        if thread not in self._of_thread:
            is_near = os.path.exists(f"/proc/{self._process}/task/{thread}")
            self._of_thread[thread] = thread_owners.library_of(thread) if is_near else ""
        return self._of_thread[thread]

    def forget(self, thread: int) -> None:
        self._of_thread.pop(thread, None)

    def note_asked(self, thread: int) -> None:
        self._asked.add(self.of(thread))

    def note_stir(self, thread: int, name: str, others: Sequence[Waking]) -> None:
        if others and not self.of(thread):
            self._stirred.update(self.of(each.thread) for each in others if each.awaits(name))

    def may_send(self, thread: int, called: set[str]) -> bool:
        """`called` has the folders of the packages that Python's late threads have called."""
        library = self.of(thread)
        is_shared = library in self._stirred or library.startswith(tuple(called))
        return bool(library) and (library in self._asked or _GRPC in library) and not is_shared


def stir(
    thread: int,
    number: int,
    arguments: Sequence[int],
    addresses: dict[str, bytes],
    others: Sequence[Waking],
) -> str:
    """Takes note of a call by a thread that has not been asked. Returns what it wakes, if any."""
    name = ""
    if number == waits.FUTEX and arguments[1] & 0x7F not in system_calls.FUTEX_WAITS:
        name = waits.futex(arguments[0])
    elif others and system_calls.CALLS[number][0] in _WRITES:
        name = waits.channel(thread, arguments[0] & 0xFFFFFFFF, addresses)
    for each in others if name else ():
        each.hear(name)
    return name
