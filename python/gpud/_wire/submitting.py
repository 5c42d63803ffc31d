"""Defines how a client queues calls in a worker.

The queue is the call socket itself, so a call in it runs even if the client exits. Each call is
some PART frames and then a SUBMIT, all with its number. A run of calls with no pause is a chain.
The worker reports what a chain has changed in the client's objects only at its end, and until then
the client pickles each call as if the ones before had been loaded.

After each call the worker sends ENDED, and only then looks for the next. So a client that has sent
a call, and has not yet had the ENDED of an earlier one, knows that the call will run. Otherwise it
waits for BEGUN, or for STALE: the chain has ended, and the call must be pickled again.
"""

from __future__ import annotations

from typing import NamedTuple

#: The flag of a PART: a change to apply first, the call itself, or the memfd of a handle.
AHEAD, CALL, HANDLE = 0, 1, 2
#: The flag of a PROGRESS frame. With ENDED comes how much output the learner has written.
BEGUN, ENDED, STALE = 0, 1, 2
#: The flags of an OUTCOME. LAST ends the chain.
RAISED, CANCELLED, FATAL, LAST = 1, 2, 4, 8
#: Added to a call's number on the interrupt pipe, to cancel that call and no other.
CANCEL = 1 << 63


class Submission(NamedTuple):
    """The body of a SUBMIT."""

    title: str
    #: In nanoseconds of the monotonic clock.
    time: int
    #: Whether it was pickled while earlier calls were unfinished.
    is_chained: bool
    #: The names of the client's globals.
    names: list[str]
    #: By module: see `_mirror.first_summaries`.
    summaries: dict[str, bytes]
    #: See `_mirror.log_files`.
    log_files: dict[str, list[tuple[str, bytes]]]


def call_id(token: bytes | None, number: int) -> str:
    return f"{(token or b'').hex()}-{number}"
