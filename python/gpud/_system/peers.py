"""Tells whether a socket leads to a server, rather than to a part of the program or the system.

The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import os
import re
import sys

_AF_UNIX, _AF_INET, _AF_INET6 = 1, 2, 10
_LISTENING, _DNS_PORT = "0A", "0035"
#: No port, as for a ping, then DNS, NTP, syslog, multicast DNS and LLMNR.
_SYSTEMS_PORTS = 0, 53, 123, 514, 5353, 5355
#: NSS, logs, drivers and desktops, and the helpers of `multiprocessing` and torch.
_SYSTEMS_PATHS = re.compile(
    r"/(run|var(?!/tmp/)|dev(?!/shm/))/|/tmp/(\.|nvidia|gpud)|.*/(pymp|torch-shm-dir)-"
)


def named_by(address: bytes) -> int | str | None:
    """The port or the path in a `sockaddr`."""
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == _AF_UNIX:
        return os.fsdecode(address[2:].partition(b"\0")[0])
    return int.from_bytes(address[2:4], "big") if family in (_AF_INET, _AF_INET6) else None


def is_server(process: int, peer: int | str | None) -> bool:
    """`peer` is a UDP port or a Unix socket's path, which is empty if its name is abstract."""
    if isinstance(peer, int):
        if peer in _SYSTEMS_PORTS:
            return False
        bound = {row[9] for row in _rows(process, "udp", "udp6") if int(row[1][-4:], 16) == peer}
    elif not peer or _SYSTEMS_PATHS.match(peer) or _is_configured(peer):
        return False
    else:
        # Either end may have named it by a relative path.
        name, rows = os.path.basename(peer), _rows(process, "unix")
        bound = {row[6] for row in rows if os.path.basename(row[-1]) == name}
    return not bound or all(bound.isdisjoint(_held(each)) for each in _family(process))


def _is_configured(path: str) -> bool:
    daemon, pipes = map(os.environ.get, ("GPUD_SOCKET", "CUDA_MPS_PIPE_DIRECTORY"))
    return path == daemon or bool(pipes and path.startswith(pipes))


def leads_to_a_server(process: int, socket: str) -> bool:
    """For a connected socket of TCP or UDP, as /proc names it."""
    rows = _rows(process, "tcp", "tcp6")
    # Each row has the local and the remote address, which end in a port, a state and an inode.
    listening = {row[1][-4:] for row in rows if row[3] == _LISTENING}
    for row in (each for each in rows if f"socket:[{each[9]}]" == socket):
        if row[1][-4:] in listening or row[2][-4:] == _DNS_PORT:
            return False
        held = _held(process)
        own = {each[1][-4:] for each in rows if each[9] in held}
        return row[2][-4:] not in own & listening or row[1][:-4] != row[2][:-4]
    rows = [each for each in _rows(process, "udp", "udp6") if f"socket:[{each[9]}]" == socket]
    return any(is_server(process, int(row[2][-4:], 16)) for row in rows)


def _rows(process: int, *tables: str) -> list[list[str]]:
    rows = []
    for path in filter(os.path.exists, (f"/proc/{process}/net/{each}" for each in tables)):
        with open(path, errors="surrogateescape") as table:
            rows += [line.split() for line in table][1:]
    return [row for row in rows if len(row) > 6]


def _held(process: int) -> set[str]:
    """The inodes of its sockets."""
    folder = f"/proc/{process}/fd"
    try:
        names = [os.path.basename(os.path.realpath(f"{folder}/{e}")) for e in os.listdir(folder)]
    except OSError:  # it has ended
        return set()
    return {each[8:-1] for each in names if each.startswith("socket:[")}


def _family(process: int) -> list[int]:
    """The process and its descendants."""
    found = [process]
    for each in found:
        try:
            for thread in os.listdir(f"/proc/{each}/task"):
                with open(f"/proc/{each}/task/{thread}/children") as children:
                    found += map(int, children.read().split())
        except OSError:  # it has ended
            pass
    return found
