"""Defines a client's first message to a worker: who the client is, and its version of the calls."""

from __future__ import annotations

import contextlib
import os
import pickle
from typing import NamedTuple

from gpud._system import proc
from gpud._system.errors import UPGRADED

#: Raise it when a client and a worker of different releases could misread each other, as they do
#: after a rename of anything that a call's pickle names. It is the number of the HELLO frame, and
#: the body of each answer to SYNC. The first release has 0 and no body.
VERSION = 3
ANSWER = str(VERSION).encode()

#: A process's pid namespace, its id there, and when it started.
Identity = tuple[int, int, bytes]


class Greeting(NamedTuple):
    #: The same for each socket of one client to one learner.
    token: bytes
    process: Identity | None
    #: On reconnecting: how many references the client still has to each of the worker's objects.
    leases: dict[int, int] | None


def identify(pid: int) -> Identity | None:
    with contextlib.suppress(OSError):
        if found := proc.process(pid):
            return os.stat("/proc/self/ns/pid").st_ino, pid, found.started
    return None


def has_exited(process: Identity | None) -> bool:
    """Whether the process has exited. False if it is unknown or in another pid namespace."""
    own = identify(os.getpid())
    if process is None or own is None or own[0] != process[0]:
        return False
    return identify(process[1]) != process


def refusal() -> bytes:
    """A pickle that raises when loaded. It names nothing private, so any release can load it."""
    source = f"import gpud; raise gpud.DaemonError{UPGRADED!r}"
    return pickle.dumps(_Raising(source))


class _Raising(str):
    def __reduce__(self) -> tuple[object, ...]:
        return exec, (str(self), {})
