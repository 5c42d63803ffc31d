"""Packs a pickle with its large buffers: as bytes if it is short, else in a sealed memfd.

The memfd holds a header, the place of each buffer, the pickle, and the buffers. Handles are stored
in this form and outlive a release, so a change to it needs a new magic, with this one still read.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from gpud._system import grant, memfds, memory, writes
from gpud._system.datagrams import INLINE_BYTES, Fd, garbled
from gpud._system.errors import TransferError
from gpud._system.memfds import Bytes

Payload: TypeAlias = bytes | Fd

#: In a call, smaller buffers are copied out, so that they are ordinary memory and pin no mapping.
MAPPED_IN_CALLS = 1 << 20

#: A worker keeps the descriptor of a handle this large, so that a snapshot need not copy it.
_KEPT_BYTES = 16 << 20
#: In a call, a buffer this large is mapped twice, so that it can be compared with what arrived.
_COMPARED_BYTES = 32 << 20

MAGIC = b"gpudpy1\n"
_HEADER = struct.Struct("<8sQQ")
_PLACE = struct.Struct("<QQ")
#: What torch's own allocator guarantees.
_ALIGNMENT = 64


def pack(stream: Sequence[Bytes], buffers: Sequence[memoryview]) -> Payload:
    if not buffers and sum(map(len, stream)) <= INLINE_BYTES:
        return b"".join(stream)
    return write(stream, buffers)


def write(stream: Sequence[Bytes], buffers: Sequence[memoryview]) -> Fd:
    stream_bytes = sum(map(len, stream))
    end = _HEADER.size + _PLACE.size * len(buffers) + stream_bytes
    head = [_HEADER.pack(MAGIC, stream_bytes, len(buffers))]
    tail: list[Bytes] = []
    for buffer in buffers:
        gap = -end % _ALIGNMENT
        head.append(_PLACE.pack(end + gap, len(buffer)))
        tail += bytes(gap), buffer
        end += gap + len(buffer)
    return memfds.write_with_threads([b"".join(head), *stream, *tail], end)


def unpack(payload: Payload, mapped_from: int) -> tuple[Bytes, Iterator[Bytes] | None]:
    """The pickle and its buffers. Those of at least `mapped_from` bytes are not copied."""
    if isinstance(payload, bytes):
        return payload, None
    nbytes = os.fstat(payload.fileno()).st_size
    if nbytes < _HEADER.size or os.pread(payload.fileno(), len(MAGIC), 0) != MAGIC:
        raise TransferError("this handle does not hold a Python value", "make it with gpud.share")
    is_kept = grant.first_environment and not mapped_from and nbytes >= _KEPT_BYTES
    originals: list[memoryview] = []
    kept = Fd(os.dup(payload.fileno())) if is_kept else originals
    whole = memory.map_file(payload.fileno(), nbytes, keeps=kept)
    _, stream_bytes, count = _HEADER.unpack_from(whole)
    start = _HEADER.size + _PLACE.size * count
    if start + stream_bytes > len(whole):
        raise garbled("its pickle is cut short")
    places = list(_PLACE.iter_unpack(whole[_HEADER.size : start]))
    # An empty buffer at the end has a place beyond the last byte.
    if any(size and at + size > len(whole) for at, size in places):
        raise garbled("a buffer is cut short")
    views = (whole[at : at + size] for at, size in places)
    # A buffer that is kept pins the whole memfd, so in a call, copy any under a quarter of it.
    mapped_from = mapped_from and max(mapped_from, len(whole) // 4)
    for at, size in places if mapped_from else ():
        if size >= max(mapped_from, _COMPARED_BYTES):
            originals.append(memory.map_file(payload.fileno(), at + size)[at:])
            writes.originals[memory.address(whole) + at] = originals[-1]
    buffers = (view if len(view) >= mapped_from else bytearray(view) for view in views)
    return whole[start : start + stream_bytes], buffers
