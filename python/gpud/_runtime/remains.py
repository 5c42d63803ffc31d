"""Finds the threads that a repeated run has left, in any process, and tells which of them rest."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time

from gpud._runtime.tracing import Tracing, addresses
from gpud._system import peers, thread_owners, waits
from gpud._system.memory import libc

#: How the names begin of the driver's files, and of the threads that it and jemalloc keep for
#: themselves. One that neither gives away is followed, which only slows its system calls.
_DRIVERS, _HOUSEKEEPERS = ("libcuda.", "libnvidia-"), ("cuda", "jemalloc")
_SPIN_SECONDS, _POLL_SECONDS = 2, 0.002


def everything() -> set[int]:
    """The threads of the worker and of its descendants, also those that the keeper has adopted."""
    found: set[int] = set()
    for process in {os.getpid(), *peers.family(os.getpid()), *_orphans()}:
        with contextlib.suppress(OSError):
            found.update(map(int, os.listdir(f"/proc/{process}/task")))
    return found


def _orphans() -> list[int]:
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/cmdline", "rb") as line:
        if line.read().split(b"\0")[1:2] == [b"keeper"]:
            return peers.family(os.getppid())[1:]
    return []


def is_left(thread: int, tracing: Tracing) -> bool:
    """Whether a new thread is the run's. A library's import may start a process of its own."""
    try:
        with open(f"/proc/{thread}/status", errors="replace") as status:
            fields = {k: v.strip() for k, _, v in (line.partition(":") for line in status)}
    except OSError:
        return False
    is_followed = tracing.is_listening or fields["TracerPid"] == str(tracing.pid)
    if not is_followed or fields["State"].startswith(("Z", "X")) or peers.is_bridge(thread):
        return False
    return fields["Tgid"] == str(thread) or not _is_a_helper(thread, fields["Name"])


def _is_a_helper(thread: int, name: str) -> bool:
    if name.startswith(_HOUSEKEEPERS):
        return True
    # Reading a thread's stack takes a few milliseconds, and a pool may have hundreds that rest.
    if rests(thread) or not waits.call_of(thread):
        return False
    return os.path.basename(thread_owners.library_of(thread)).startswith(_DRIVERS)


def left_by(tracing: Tracing, older: set[int], own: list[threading.Thread]) -> dict[int, bool]:
    """A run's threads, each with whether it rests. `own` has those that are Python's."""
    others = {each.native_id for each in threading.enumerate() if each not in own}
    deadline, waking = time.monotonic() + _SPIN_SECONDS, set[int]()
    before: dict[int, set[str]] = {}
    while new := [each for each in everything() - older - others if is_left(each, tracing)]:
        # A pool's threads spin for a while before they rest, and any may wait for the GIL.
        calls = {each: waits.call_of(each) for each in new}
        unsettled = {key for key, call in calls.items() if _is_unsettled(call)}
        known, waking = addresses(), waking | _held_up(own)
        now = {each: set[str]() if each in unsettled else waits.wakers(each, known) for each in new}
        waking |= {e for e in new if not now[e] and calls[e] == waits.call_of(e)} - unsettled
        now |= {each: set() for each in waking.intersection(new)}
        # One may wake another that has been looked at already.
        is_calm = now == before and all(each or key in waking for key, each in now.items())
        if is_calm or (before and time.monotonic() > deadline):
            return {key: bool(now[key]) and now[key] == before.get(key) for key in now}
        time.sleep(_POLL_SECONDS if before else 0)
        before = now
    return {}


def rests(thread: int) -> bool:
    call = waits.call_of(thread)
    is_resting = not _is_unsettled(call) and bool(waits.wakers(thread, {}))
    return is_resting and call == waits.call_of(thread)


def _is_unsettled(call: list[int]) -> bool:
    """Whether a thread that is in this call runs, or is about to."""
    if not call:
        # Some sandboxes show no thread's call.
        return os.path.exists("/proc/self/syscall")
    return call[0] == waits.FUTEX and (_is_the_gils(call[1]) or waits.is_for_a_mutex(call[1:]))


def _is_the_gils(address: int) -> bool:
    # The third field of a `Dl_info` names the symbol that the address lies in.
    about = (ctypes.c_char_p * 4)()
    return bool(libc.dladdr(ctypes.c_void_p(address), about)) and about[2] == b"_PyRuntime"


def _held_up(threads: list[threading.Thread]) -> set[int]:
    """Those that seem to rest, but go on once the import that has started them is over."""
    tops = sys._current_frames() if threads else {}
    found = ((each, tops.get(each.ident or 0)) for each in threads)
    return {
        thread.native_id or 0
        for thread, top in found
        if top is not None and top.f_code.co_filename.startswith("<frozen importlib")
    }
