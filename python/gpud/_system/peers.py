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
#: The Unix sockets of name services, logs, drivers and displays, and of the helpers of
#: `multiprocessing` and torch. An abstract name begins with `@`.
_SYSTEMS_PATHS = re.compile(
    r"(/var)?/run/(\.?nscd|nslcd|avahi-daemon|samba/winbindd|systemd/(userdb|resolve|journal))"
    r"|/var/lib/sss/pipes/|/dev/log$|@?((/var)?/run/|/tmp/)?(nvidia|cuda-)"
    r"|@?/tmp/\.(X11|ICE)-unix/|/run/user/\d+/wayland-|.*/(pymp|torch-shm-dir)-"
)


def named_by(address: bytes) -> int | str | None:
    """The port or the path in a `sockaddr`."""
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == _AF_UNIX:
        return path_of(address[2:])
    return int.from_bytes(address[2:4], "big") if family in (_AF_INET, _AF_INET6) else None


def path_of(name: str | bytes) -> str:
    """A Unix socket's name as /proc gives it, which is empty if it has none."""
    name = os.fsdecode(name)
    return name.replace("\0", "@") if name.startswith("\0") else name.partition("\0")[0]


def is_server(process: int, peer: int | str | None) -> bool:
    """`peer` is a UDP port or a Unix socket's path."""
    if isinstance(peer, int):
        if peer in _SYSTEMS_PORTS:
            return False
        bound = {row[9] for row in _rows(process, "udp", "udp6") if int(row[1][-4:], 16) == peer}
    elif not peer or _SYSTEMS_PATHS.match(peer) or _is_of_mps(peer) or is_daemon(peer):
        return False
    else:
        # Either end may have named it by a relative path.
        name, rows = os.path.basename(peer), _rows(process, "unix")
        bound = {row[6] for row in rows if os.path.basename(row[-1]) == name}
    return not bound or all(bound.isdisjoint(_held(each)) for each in family(process))


def _is_of_mps(path: str) -> bool:
    return bool((pipes := os.environ.get("CUDA_MPS_PIPE_DIRECTORY")) and path.startswith(pipes))


def is_daemon(path: str) -> bool:
    is_usual = "gpud-supervisor" in path or path.startswith("/tmp/gpud")
    return is_usual or path == os.environ.get("GPUD_SOCKET")


def is_bridge(process: int) -> bool:
    """Whether it is the program through which Python reaches gpud's daemon."""
    try:
        with open(f"/proc/{process}/cmdline", "rb") as line:
            return bool(re.match(rb"([^\0]*/)?gpud[^/\0]*\0bridge\0", line.read()))
    except OSError:  # it has ended
        return False


def is_unix(process: int, fd: int) -> bool:
    """Spares `leads_to_a_server` its tables, which take many milliseconds to read."""
    try:
        return os.getxattr(f"/proc/{process}/fd/{fd}", "system.sockprotoname").startswith(b"UNIX")
    except OSError:
        return False


def leads_to_a_server(process: int, socket: str, port: int | None) -> bool:
    """For a connected socket of TCP or UDP, as /proc names it. `port` is its peer's, if known."""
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
    # Some sandboxes list no sockets.
    ports: list[int | None] = [int(row[2][-4:], 16) for row in rows] or [port]
    return any(is_server(process, each) for each in ports)


def _rows(process: int, *tables: str) -> list[list[str]]:
    rows = []
    for path in filter(os.path.exists, (f"/proc/{process}/net/{each}" for each in tables)):
        with open(path, errors="surrogateescape") as table:
            rows += [line.split() for line in table][1:]
    return [row for row in rows if len(row) > 6]


def sockets(process: int) -> set[str]:
    """As /proc names them."""
    folder = f"/proc/{process}/fd"
    try:
        names = [os.path.basename(os.path.realpath(f"{folder}/{e}")) for e in os.listdir(folder)]
    except OSError:  # it has ended
        return set()
    return {each for each in names if each.startswith("socket:[")}


def _held(process: int) -> set[str]:
    """The inodes of its sockets."""
    return {each[8:-1] for each in sockets(process)}


def children(process: int, thread: int | None = None) -> list[int]:
    """Those of one thread, or of all."""
    found: list[int] = []
    try:
        for each in os.listdir(f"/proc/{process}/task") if thread is None else [str(thread)]:
            with open(f"/proc/{process}/task/{each}/children") as listed:
                found += map(int, listed.read().split())
    except OSError:  # it has ended
        pass
    return found


def family(process: int) -> list[int]:
    """The process and its descendants."""
    found = [process]
    for each in found:
        found += children(each)
    return found
