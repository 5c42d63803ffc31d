"""Tells the daemon how much of a worker's host memory gpud's own work has taken.

Looking at an object writes to its reference count. So a report or a snapshot copies the pages that
the worker shared with its fork server, and they stay copied. That must not count against a limit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gpud._system import grant, proc
from gpud._system.memory import libc

#: In the activity page: a byte that is set during such work, and the word with its total.
_AT_WORK, _TOTAL = 3, 2

#: The worker's activity page.
page: memoryview | None = None
#: During such work: what the learner itself held when it began. None for one that has a GPU.
charged_bytes: int | None = None
#: After a restore: that figure from its snapshot. What it has grown by since is gpud's doing.
was_charged: int | None = None


def trim() -> None:
    """Has glibc give its free memory back."""
    with contextlib.suppress(AttributeError):
        libc.malloc_trim(0)


def _private_bytes() -> int:
    trim()
    try:
        dirty, anonymous = proc.sizes("self/smaps_rollup", "Private_Dirty", "Pss_Anon")
        return min(dirty, anonymous or dirty)
    except OSError:  # some sandboxes lack the file
        return proc.sizes("self/status", "VmRSS")[0]


@contextlib.contextmanager
def uncharged() -> Iterator[None]:
    global charged_bytes
    if page is None or page[_AT_WORK]:
        yield
        return
    page[_AT_WORK], words = 1, page.cast("Q")
    charged = _private_bytes() - words[_TOTAL]
    charged_bytes = None if grant.gpus() else charged
    try:
        yield
    finally:
        words[_TOTAL] = max(0, _private_bytes() - charged)
        page[_AT_WORK] = 0


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Values that were one object may come back as many, which is not the learner's doing."""
    assert page is not None
    page[_AT_WORK] = 1
    try:
        yield
    finally:
        if was_charged is not None:
            page.cast("Q")[_TOTAL] = max(0, _private_bytes() - was_charged)
        page[_AT_WORK] = 0
