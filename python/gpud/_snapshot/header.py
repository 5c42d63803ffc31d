"""Reads and writes the start of a snapshot, which says what it is without any pickle.

A snapshot is the header, its facts in JSON, the index, the pieces, and perhaps the checksums.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import struct
import zlib
from typing import Any, NamedTuple

from gpud._snapshot import checksums
from gpud._system.datagrams import Fd
from gpud._system.errors import InvalidRequest
from gpud._system.units import format_bytes

FORMAT = 3

_MAGIC = b"gpudpark"
#: The magic, the format and the length of the index. Formats 1 and 2 have no more.
_START = struct.Struct("<8sQQ")
#: The length of the facts, where the pieces end, and how many checksums follow them.
_REST = struct.Struct("<QQQ")
#: With a checksum of both. Later formats must keep it, or they would pass for damage.
_BYTES = _START.size + _REST.size + checksums.SUM.size


class Header(NamedTuple):
    format: int
    index_at: int
    index_bytes: int
    #: Where the pieces end.
    end: int
    #: How many checksums follow. A snapshot that never leaves memory has none.
    sums: int


def size(facts: bytes) -> int:
    return _BYTES + len(facts)


def pack(facts: bytes, index_bytes: int, end: int, sums: int) -> bytes:
    fields = _START.pack(_MAGIC, FORMAT, index_bytes) + _REST.pack(len(facts), end, sums)
    return fields + checksums.SUM.pack(zlib.crc32(fields)) + facts


def read(fd: int, name: str) -> Header:
    """Refuses what is not a whole snapshot that this release can read."""
    status = os.fstat(fd)
    data = os.pread(fd, _BYTES, 0) if stat.S_ISREG(status.st_mode) else b""
    if not data or not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise InvalidRequest(
            f"{name} is not a checkpoint of gpud's",
            "give a file that `gpud checkpoint` or gpud.checkpoint wrote; "
            "weights are loaded into a learner that you create",
        )
    if len(data) < _BYTES:
        raise damaged(name, "it ends within its header")
    _, format, index_bytes = _START.unpack_from(data)
    facts_bytes, end, sums = _REST.unpack_from(data, _START.size)
    # The index of an older format follows at once, and begins as every pickle does.
    if format in (1, 2) and data[_START.size :].startswith(b"\x80\x05"):
        return Header(format, _START.size, index_bytes, status.st_size, 0)
    if data[-checksums.SUM.size :] != checksums.SUM.pack(zlib.crc32(data[: -checksums.SUM.size])):
        raise damaged(name, "its header fails its checksum")
    if format != FORMAT:
        raise InvalidRequest(
            f"{name} has format {format}, and this release reads formats 1 to {FORMAT}",
            "install the release of gpud that wrote it, or a later one",
        )
    if status.st_size < (whole := end + sums * checksums.SUM.size):
        lack = format_bytes(whole - status.st_size)
        raise damaged(name, f"it is cut short, by {lack} of {format_bytes(whole)}")
    return Header(format, _BYTES + facts_bytes, index_bytes, end, sums)


def facts(fd: Fd, header: Header, name: str) -> dict[str, Any]:
    if header.format < 3:
        return {}
    with contextlib.closing(checksums.Sums(fd, header.end)) as sums:
        verify(fd, header, name, sums, checksums.blocks(0, header.index_at))
    found: dict[str, Any] = json.loads(os.pread(fd.fileno(), header.index_at - _BYTES, _BYTES))
    return found


def verify(fd: Fd, header: Header, name: str, sums: checksums.Sums, blocks: range) -> None:
    if not header.sums:
        return
    size = checksums.SUM.size
    sums.begin(blocks)
    for number in blocks:
        stored = os.pread(fd.fileno(), size, header.end + number * size)
        if checksums.SUM.pack(sums.of(number)) != stored:
            at = number * checksums.BLOCK_BYTES
            raise damaged(name, f"the block at byte {at} fails its checksum")


def damaged(name: str, how: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is damaged: {how}", "copy it again, or use an earlier one")
