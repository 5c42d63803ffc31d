"""Reads the golden files, and moves snapshots into and out of a daemon's holder."""

import contextlib
import fcntl
import json
import lzma
import os
import pickle
import pickletools
import socket
import struct
import sys
from pathlib import Path

GOLDEN = Path(__file__).with_name("golden")
#: The Python whose bytecode the golden files hold.
PYTHON = (3, 11)
OTHER_PYTHON = f"the golden files hold bytecode for Python {PYTHON[0]}.{PYTHON[1]}"

#: The magic; then a snapshot's format and index length, or a value's length and buffer count.
_HEADER = struct.Struct("<8sQQ")
_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL


def read(name):
    return lzma.decompress((GOLDEN / f"{name}.xz").read_bytes())


def read_snapshot(name):
    """With this machine's import path, where the file has an empty one."""
    return edit_index(read(f"snapshot-{name}"), lambda i: set_import_path(i, sys.path))


def set_import_path(index, path):
    index["surroundings"]["changes"]["path"] = list(path)


def edit_index(snapshot, edit):
    """The snapshot after `edit` has changed its index, which holds only built-in types."""
    magic, version, length = _HEADER.unpack_from(snapshot)
    index, sizes = pickle.loads(snapshot[_HEADER.size :])
    edit(index)
    head = pickle.dumps((index, sizes), 5)
    return _HEADER.pack(magic, version, len(head)) + head + snapshot[_HEADER.size + length :]


def names_in(data):
    """Each "module name" of gpud's that a snapshot or a shared value refers to."""
    magic, first, second = _HEADER.unpack_from(data)
    if magic == b"gpudpark":
        stream = data[-pickle.loads(data[_HEADER.size :])[1][-1] :]
    else:
        stream = data[_HEADER.size + 16 * second :][:first]
    return {
        f"{module} {name}" for module, name in _globals(stream) if module.split(".")[0] == "gpud"
    }


def _globals(stream):
    pushed, memo = [], []
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif opcode.name != "FRAME":
            if opcode.name == "STACK_GLOBAL":
                yield pushed[-2:]
            elif isinstance(argument, bytes) and argument.startswith(b"\x80\x05"):
                yield from _globals(argument)
            pushed.append(memo[argument] if opcode.name.endswith("BINGET") else argument)


@contextlib.contextmanager
def _holder(daemon_socket):
    """Connects as the next daemon would. Yields the socket, and each snapshot's record by name."""
    records = {}
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock,
        contextlib.ExitStack() as held,
    ):
        sock.connect(f"{daemon_socket}.hold")
        while True:
            data, fds, _, _ = socket.recv_fds(sock, 1 << 16, 16)
            for fd in fds:
                held.callback(os.close, fd)
            # A long message comes in the last descriptor.
            message = json.loads(_content(fds[-1]) if data == b"*" else data)
            if message["op"] == "done":
                break
            if message["record"]["kind"] == "snapshot":
                records[message["record"]["learner"]["name"]] = data, fds
        yield sock, records


def _content(fd):
    return os.pread(fd, os.fstat(fd).st_size, 0)


def take_snapshots(daemon_socket):
    """Those of the parked learners, by name. The daemon must have been ended with SIGTERM."""
    with _holder(daemon_socket) as (_, records):
        return {name: _content(fds[0]) for name, (_, fds) in records.items()}


def replace_snapshots(daemon_socket, snapshots):
    """Gives parked learners other snapshots, by name, which the next daemon then restores."""
    with _holder(daemon_socket) as (sock, records):
        for name, snapshot in snapshots.items():
            data, fds = records[name]
            with open(os.memfd_create(name, os.MFD_ALLOW_SEALING), "wb") as memfd:
                memfd.write(snapshot)
                memfd.flush()
                fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, _SEALS)
                socket.send_fds(sock, [data], [memfd.fileno(), *fds[1:]])
