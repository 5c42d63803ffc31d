"""Installs the seccomp filter that has `listener` asked about a process's system calls."""

from __future__ import annotations

import ctypes
import os
import re
import socket
import struct
from typing import Any

from gpud._system import system_calls

#: A `sendmsg` with just these flags passes, since the listener gets its descriptor by one.
UNFILTERED = int(socket.MSG_EOR | socket.MSG_DONTROUTE | socket.MSG_NOSIGNAL)

_SECCOMP, _ARCHITECTURE = (277, 0xC00000B7) if system_calls.IS_ARM else (317, 0xC000003E)
_SET_FILTER, _PR_SET_NO_NEW_PRIVS = 1, 38
#: For every thread, with a listener, and without the slow defences against speculation.
_FLAGS, _WAIT_THROUGH_SIGNALS = 0b11101, 32
#: From this version on, the listener can replace a descriptor.
_OLDEST_LINUX = [5, 9]
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
#: A code, how many steps to skip if its test holds and if it fails, and a value.
Step = tuple[int, int, int, int]
_ASK, _PASS = (_RETURN, 0, 0, 0x7FC00000), (_RETURN, 0, 0, 0x7FFF0000)


def is_available() -> bool:
    version = list(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return system_calls.IS_SUPPORTED and version >= _OLDEST_LINUX


def install() -> int:
    """Returns the listener's descriptor. The filter stays, also in all that the process starts."""
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), _PASS, (_LOAD, 0, 0, 0)]
    for number, (method, *places) in system_calls.CALLS.items():
        body = _steps(method, places)
        steps += [(_IF_EQUAL, 0, len(body), number), *body]
    code = b"".join(struct.pack("HBBI", *each) for each in (*steps, _PASS))
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(steps) + 1, ctypes.addressof(buffer))
    # It keeps the GIL, so that no other thread comes to wait for the listener with that.
    libc = ctypes.PyDLL(None, use_errno=True)
    for _ in range(2):
        for flags in _FLAGS | _WAIT_THROUGH_SIGNALS, _FLAGS:
            arguments = map(ctypes.c_long, (_SECCOMP, _SET_FILTER, flags))
            if (listener := libc.syscall(*arguments, program)) >= 0:
                return int(listener)
        if not isinstance(error := OSError(ctypes.get_errno(), "seccomp"), PermissionError):
            break
        libc.prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    raise error


def _steps(method: object, places: list[Any]) -> list[Step]:
    """Asks about as few calls as it can, since each then takes a turn of another process."""

    def unless(at: int, test: int, value: int, holds: bool = True) -> list[Step]:
        return [(_LOAD, 0, 0, 16 + 8 * at), (test, holds, not holds, value), _PASS]

    if method in ("futex", "wait"):
        return [_PASS]
    if method == "open":
        return [*unless(places[1] + 1, _IF_ANY_BIT, system_calls.OPENS_TO_WRITE), _ASK]
    if method == "map":
        is_shared = unless(3, _IF_ANY_BIT, system_calls.MAP_SHARED)
        is_of_a_file = unless(3, _IF_ANY_BIT, system_calls.MAP_ANONYMOUS, holds=False)
        return [*is_shared, *is_of_a_file, *unless(2, _IF_ANY_BIT, system_calls.PROT_WRITE), _ASK]
    if method == "close":
        # No real descriptor has the highest bit of the words.
        return [*unless(0, _IF_ANY_BIT, 1 << 30), _ASK]
    if method == "send_message":
        return [*unless(2, _IF_EQUAL, UNFILTERED, holds=False), _ASK]
    return [_ASK]
