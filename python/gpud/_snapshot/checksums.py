"""Checksums the blocks of a snapshot in threads, beside the work of writing or loading it."""

from __future__ import annotations

import os
import struct
import threading
import zlib
from concurrent.futures import Future
from concurrent.futures.thread import ThreadPoolExecutor

from gpud._system.datagrams import Fd

#: A part of the format.
BLOCK_BYTES = 4 << 20
SUM = struct.Struct("<I")

_MOST_THREADS = 6
_BUFFER_BYTES = 1 << 20


def blocks(start: int, end: int) -> range:
    """The numbers of the blocks that have these bytes."""
    return range(start // BLOCK_BYTES, -(-end // BLOCK_BYTES))


def threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "gpud")


class Sums:
    """Those of the first `length` bytes of a file."""

    def __init__(self, fd: Fd, length: int) -> None:
        self._fd, self._length = fd, length
        self._pool = threads()
        self._own = threading.local()
        self._begun: dict[int, Future[int]] = {}

    def begin(self, numbers: range) -> None:
        for number in numbers:
            if number not in self._begun:
                self._begun[number] = self._pool.submit(self._compute, number)

    def of(self, number: int) -> int:
        self.begin(range(number, number + 1))
        return self._begun[number].result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _compute(self, number: int) -> int:
        at = number * BLOCK_BYTES
        end, total = min(at + BLOCK_BYTES, self._length), 0
        # A new buffer for each block would cost more in page faults than the sum does.
        if (buffer := getattr(self._own, "buffer", None)) is None:
            buffer = self._own.buffer = memoryview(bytearray(_BUFFER_BYTES))
        while at < end and (count := os.preadv(self._fd.fileno(), [buffer[: end - at]], at)):
            at, total = at + count, zlib.crc32(buffer[:count], total)
        return total
