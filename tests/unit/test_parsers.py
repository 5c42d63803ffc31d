"""Seeded properties of Python's readers of frames, payloads and channel messages."""

import contextlib
import os
import random
import socket

import gpud
import pytest
from gpud._system import datagrams
from gpud._system.datagrams import INLINE_BYTES, Fd
from gpud._wire import channel, frames, payload

LENGTHS = (0, 1, 9, 10, 63, 64, 65, 4096, INLINE_BYTES - 1, INLINE_BYTES, INLINE_BYTES + 1)


@pytest.fixture
def noise():
    return random.Random(8)


@pytest.fixture
def ends():
    """Also checks that no descriptor is leaked, whatever was sent."""
    before = set(os.listdir("/proc/self/fd"))
    sender, reader = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with sender, reader:
        yield sender, reader
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def memfd(data):
    fd = Fd(os.memfd_create("test"))
    os.write(fd.fileno(), data)
    return fd


def contents(fd):
    return os.pread(fd.fileno(), 1 << 24, 0)


def damage(noise, data, within):
    data = bytearray(data)
    for _ in range(noise.randint(1, 3)):
        at = noise.randrange(min(within, len(data)) + 1)
        data[at : at + noise.choice((0, 1, 1, 1, 2))] = noise.randbytes(1)
    return bytes(data[: noise.choice((len(data), len(data), noise.randint(1, len(data))))])


def pieces(noise):
    return [noise.randbytes(noise.choice(LENGTHS)) for _ in range(noise.randrange(4))]


def opened(body, mapped_from=0):
    stream, buffers = payload.unpack(body, mapped_from)
    return bytes(stream), [bytes(buffer) for buffer in buffers or ()]


def test_a_frame_arrives_whole_with_its_payload_and_descriptors(ends, noise):
    for _ in range(500):
        stream, buffers, files = pieces(noise), pieces(noise), pieces(noise)
        head = noise.randint(frames.HELLO, 255), noise.randrange(128), noise.getrandbits(64)
        body = payload.pack(stream, [*map(memoryview, buffers)])
        frames.send(ends[0], head[0], head[2], body, head[1], [*map(memfd, files)])
        frame = frames.receive(ends[1])
        assert (frame.kind, frame.flags & 127, frame.number) == head
        assert opened(frame.body, noise.choice(LENGTHS)) == (b"".join(stream), buffers)
        assert [*map(contents, frame.fds)] == files


def test_any_datagram_is_a_frame_or_an_error_and_the_next_is_read(ends, noise):
    for number in range(2000):
        data = noise.randbytes(noise.choice((*LENGTHS[1:], 2 * INLINE_BYTES)))
        datagrams.send(ends[0], data, [memfd(b"") for _ in range(noise.randrange(3))])
        frames.send(ends[0], frames.SYNC, number)
        with contextlib.suppress(gpud.TransferError):
            frame = frames.receive(ends[1])
            assert frame.kind == data[0]
            # Nothing is cut off in silence.
            assert isinstance(frame.body, Fd) or frame.body in (data[1:], data[10:])
        frame = frames.receive(ends[1])
        assert (frame.kind, frame.number, frame.body, frame.fds) == (frames.SYNC, number, b"", [])


def test_a_damaged_payload_is_refused_or_has_the_sizes_that_it_states(noise):
    outcomes = set()
    for _ in range(2000):
        good = contents(payload.write(pieces(noise), [*map(memoryview, pieces(noise))]))
        data = damage(noise, good, within=72)
        try:
            stream, buffers = opened(memfd(data))
        except gpud.TransferError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        numbers = [int.from_bytes(data[at : at + 8], "little") for at in range(8, 999, 8)]
        assert (len(stream), len(buffers)) == (numbers[0], numbers[1])
        assert [*map(len, buffers)] == numbers[3::2][: len(buffers)]
    assert outcomes == {"read", "refused"}


def some_json(noise, depth=3):
    kind = noise.randrange(7 if depth else 5)
    if kind < 5:
        text = "".join(noise.choices('a*"\\\0\n\u00e9\U0001f40d', k=noise.choice(LENGTHS)))
        return (None, True, noise.getrandbits(64), noise.uniform(-1, 1) ** 99, text)[kind]
    items = [some_json(noise, depth - 1) for _ in range(noise.randrange(4))]
    return items if kind == 5 else {str(key): item for key, item in enumerate(items)}


def test_a_message_of_any_length_arrives_with_its_descriptors(ends, noise):
    for _ in range(300):
        message, files = [some_json(noise)], pieces(noise)
        channel.send(ends[0], message, [*map(memfd, files)])
        received, fds = channel.receive(ends[1])
        assert (received, [*map(contents, fds)]) == (message, files)


def test_a_damaged_message_is_read_or_refused_and_the_next_is_read(ends, noise):
    for number in range(2000):
        data = damage(noise, b'{"op": "flushed", "ticket": [1.5, null, "\\u00e9"]}', within=99)
        is_spilled = noise.random() < 0.3
        datagrams.send(ends[0], *((b"*", [memfd(data)]) if is_spilled else (data,)))
        channel.send(ends[0], number)
        with contextlib.suppress(ValueError):
            channel.receive(ends[1])
        assert channel.receive(ends[1]) == (number, [])
    ends[0].send(b"*")
    with pytest.raises(ValueError, match="memfd"):
        channel.receive(ends[1])
