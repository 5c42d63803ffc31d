"""Clients that misbehave in ways that no gRPC library allows."""

import contextlib
import socket
import struct

from support import PATIENCE

MIB = 1 << 20
DATA, HEADERS, SETTINGS = 0, 1, 4
END_STREAM, END_HEADERS = 1, 4
INITIAL_WINDOW_SIZE = 4


def dial(path):
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(str(path))
    sock.settimeout(PATIENCE)
    return sock


def is_hung_up(sock):
    """Reads to the end, which must come."""
    with contextlib.suppress(ConnectionResetError):
        while sock.recv(MIB):
            pass
    return True


def descriptor_channel(path):
    with dial(path) as sock:
        sock.send(b"F")
        channel = socket.socket(fileno=socket.recv_fds(sock, 1, 1)[1][0])
    channel.settimeout(PATIENCE)
    return channel


def _frame(kind, flags, stream, body):
    return len(body).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + body


class Raw:
    """An HTTP/2 connection that grants no window: headers arrive, and a reply's body waits."""

    def __init__(self, path):
        self.sock, self._stream = dial(path), -1
        settings = _frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, 0))
        self.sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings)
        self._reader = self.sock.makefile("rb")

    def call(self, method, times=1, claims=0):
        """Sends empty requests, or only the start of ones that claim a length."""
        fields = {":method": "POST", ":scheme": "http", ":path": f"/gpud.v1.Gpud/{method}"}
        headers = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items()).encode()
        frames, start = [], struct.pack(">BI", 0, claims)
        for _ in range(times):
            self._stream += 2
            frames.append(_frame(HEADERS, END_HEADERS, self._stream, headers))
            frames.append(_frame(DATA, 0 if claims else END_STREAM, self._stream, start))
        self.sock.sendall(b"".join(frames))
        return self

    def answers(self, count):
        """Waits for so many replies to begin, and returns how many of them were errors."""
        errors = 0
        while count:
            head = self._reader.read(9)
            assert head, "the daemon hung up"
            self._reader.read(int.from_bytes(head[:3], "big"))
            if head[3] == HEADERS:
                count, errors = count - 1, errors + (head[4] & END_STREAM)
        return errors

    def close(self):
        self._reader.close()
        self.sock.close()
