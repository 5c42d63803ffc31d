"""What a client keeps of its imports' answers takes bounded room, and shows nowhere."""

import socket
import sys
import tempfile
import types

import pytest
from gpud._mirror import first_answers

HEAD = b"HTTP/1.1 200 OK\r\n\r\n"


def exchange(path, pieces):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"GET /%s HTTP/1.1\r\n\r\n" % path)
        for piece in (HEAD, *pieces):
            theirs.sendall(piece)
            assert ours.recv(len(piece)) == piece


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setattr(first_answers, "_records", {})
    monkeypatch.setattr(first_answers, "_SMALL_BYTES", 100)
    monkeypatch.setattr(first_answers, "_MOST_BYTES", 5000)
    monkeypatch.setitem(sys.modules, "asker", found := types.ModuleType("asker"))
    return found


def test_an_answer_that_is_too_long_leaves_its_room_to_the_next(module, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    with first_answers.recording(module):
        exchange(b"small", [b"a"])
        exchange(b"long", [b"b" * 100] * 60)
        exchange(b"next", [b"c"] * 1000)
    small, large = first_answers.of("asker")
    assert small.data == HEAD + b"a"
    assert first_answers.data_of("asker", large.number, large.checksum) == HEAD + b"c" * 1000
    assert len(first_answers._records["asker"].exchanges[large.number].pieces) == 1
    assert tempfile.tempdir is None
    assert "recv" not in vars(socket.socket)
