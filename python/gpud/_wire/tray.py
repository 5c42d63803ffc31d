"""Carries a call's small arrays in memory that a client and its worker both keep mapped.

A new memfd for each call would cost more than the rest of the call: its pages must be allocated,
mapped and freed. The client fills the tray only when the worker has answered the call before.
"""

from __future__ import annotations

import ctypes
import os

from gpud._system import memfds, memory
from gpud._system.datagrams import Fd

#: Only the pages that calls have used take memory.
CAPACITY = 4 << 20

_compare = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", memory.libc)
)


class Tray:
    def __init__(self, memfd: Fd) -> None:
        self._mapping = memory.map_file(memfd.fileno(), CAPACITY, is_shared=True)
        self._start = memory.address(self._mapping)
        #: In a client: the descriptor, which goes with each call until the worker has mapped it.
        self.unsent: list[Fd] = []

    @classmethod
    def create(cls) -> Tray:
        memfd = memfds.create("gpud-tray")
        os.ftruncate(memfd.fileno(), CAPACITY)
        tray = cls(memfd)
        tray.unsent.append(memfd)
        return tray

    def put(self, place: int, address: int, nbytes: int) -> None:
        ctypes.memmove(self._start + place, address, nbytes)

    def take(self, place: int, address: int, nbytes: int) -> None:
        ctypes.memmove(address, self._start + place, nbytes)

    def has(self, place: int, address: int, nbytes: int) -> bool:
        """Whether the bytes at `address` are still those that crossed."""
        return not _compare(self._start + place, address, nbytes)
