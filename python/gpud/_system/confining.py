"""Starts a program that the kernel forbids to change files or to connect, with Landlock."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REMOVE_DIR, _REMOVE_FILE = 1 << 1, 1 << 4, 1 << 5
_MAKE_FILE, _TRUNCATE = 1 << 8, 1 << 14
_CONNECT_TCP = 1 << 1
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38


def run(start: Callable[[], Any]) -> Any:
    """A thread stays confined for life, and so do its children. So this has one of its own."""
    with ThreadPoolExecutor(1, initializer=_confine) as thread:
        return thread.submit(start).result()


def _confine() -> None:
    libc = ctypes.CDLL(None)

    def call(function: Any, *arguments: Any) -> Any:
        return function(*(ctypes.c_long(x) if isinstance(x, int) else x for x in arguments))

    if (version := call(libc.syscall, _CREATE_RULESET, None, 0, _ASK_VERSION)) < 1:
        return
    # If it could make files, `git status` would leave a lock that it cannot remove.
    banned = _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_FILE | _TRUNCATE * (version >= 3)
    # Nothing shows what a command would ask of a server. Older kernels take a zero here.
    handled = struct.pack("QQ", banned, _CONNECT_TCP * (version >= 4))
    if (rules := call(libc.syscall, _CREATE_RULESET, handled, len(handled), 0)) < 0:
        return
    devices = os.open("/dev", os.O_PATH)
    call(libc.syscall, _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", _WRITE_FILE, devices), 0)
    call(libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call(libc.syscall, _RESTRICT_SELF, rules, 0)
    os.close(devices)
    os.close(rules)
