"""Tells the daemon how much of a worker's host memory gpud's own work has taken.

Looking at an object writes to its reference count. So a report or a snapshot copies the pages that
the worker shared with its fork server, and they stay copied. That must not count against a limit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gpud._system import proc
from gpud._system.memory import libc

#: In the activity page: a byte that is set during such work, and the word with its total.
_AT_WORK, _TOTAL = 3, 2

#: The worker's activity page.
page: memoryview | None = None


def trim() -> None:
    """Has glibc give its free memory back."""
    with contextlib.suppress(AttributeError):
        libc.malloc_trim(0)


def _private_bytes() -> int:
    trim()
    try:
        return proc.sizes("self/smaps_rollup", "Private_Dirty")[0]
    except OSError:  # some sandboxes lack the file
        return proc.sizes("self/status", "VmRSS")[0]


@contextlib.contextmanager
def uncharged() -> Iterator[None]:
    if page is None or page[_AT_WORK]:
        yield
        return
    page[_AT_WORK], before = 1, _private_bytes()
    try:
        yield
    finally:
        words = page.cast("Q")
        words[_TOTAL] = max(0, words[_TOTAL] + _private_bytes() - before)
        page[_AT_WORK] = 0
