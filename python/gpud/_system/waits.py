"""Tells whether a thread rests: it sleeps until another part of the program wakes it.

Any other thread can wake by itself: after a time, on a change to a file, or on a server's message.
The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Sequence

if __package__:
    from gpud._system import peers
else:
    import peers  # type: ignore[import-not-found,no-redef]

_IS_ARM = os.uname().machine == "aarch64"
FUTEX = 98 if _IS_ARM else 202
#: By the number of a call that waits for descriptors, which argument is its time limit, and whether
#: that is an address.
POLLS = {73: (2, True)} if _IS_ARM else {7: (2, False), 271: (2, True)}
EPOLLS = {441: (3, True)} | dict.fromkeys((22,) if _IS_ARM else (232, 281), (3, False))
SLEEPS = (101, 115) if _IS_ARM else (35, 230)
#: `select`, which is also how Python 3.10 sleeps.
SELECTS = (72,) if _IS_ARM else (23, 270)
#: `read`, `readv`, `recvfrom`, `recvmsg`, `accept` and `accept4`.
READS = (63, 65, 207, 212, 202, 242) if _IS_ARM else (0, 19, 45, 47, 43, 288)
_MOST_POLLED = 1024
_EVENTFD = "anon_inode:[eventfd]"
#: Nothing shows where a socket's other end is, so all have this one name.
SOCKETS = "sockets"
#: The sockets that are known to lead to a server.
_far: set[str] = set()


def call_of(thread: int) -> list[int]:
    """The number and the arguments of the call in which it sleeps. Empty if that is not known."""
    try:
        with open(f"/proc/{thread}/task/{thread}/stat", "rb") as status:
            is_asleep = status.read().rpartition(b")")[2].split()[0] == b"S"
        with open(f"/proc/{thread}/task/{thread}/syscall") as call:
            words = call.read().split()
        return [int(each, 0) for each in words[:7]] if is_asleep and len(words) >= 7 else []
    except (OSError, IndexError):
        return []


def descriptors(thread: int, call: list[int]) -> list[int]:
    """Those that the call waits for."""
    number, place, count, *_ = call or (-1, 0, 0)
    try:
        if number in EPOLLS:
            with open(f"/proc/{thread}/fdinfo/{place}") as about:
                return list(map(int, re.findall(r"tfd: *(\d+)", about.read())))
        if number in POLLS:
            with open(f"/proc/{thread}/mem", "rb", 0) as memory:
                entries = os.pread(memory.fileno(), 8 * min(count, _MOST_POLLED), place)
            return [fd for fd, _ in struct.iter_unpack("ii", entries) if fd >= 0]
    except (OSError, struct.error):
        return []
    return [place] if number in READS else []


def wakers(thread: int, addresses: dict[str, bytes]) -> set[str]:
    """What a thread that rests waits for, by `futex` and `channel`. Empty for any other thread.

    `addresses` has the `sockaddr` of each socket's peer, which /proc does not show for Unix's.
    """
    if not (call := call_of(thread)):
        return set()
    number, *arguments = call
    if number == FUTEX:
        return set() if arguments[3] or is_for_a_mutex(arguments) else {futex(arguments[0])}
    if limit := (POLLS | EPOLLS).get(number):
        at, is_address = limit
        if arguments[at] if is_address else not arguments[at] & 1 << 31:
            return set()
    found = {channel(thread, each, addresses) for each in descriptors(thread, call)}
    return set() if "" in found else found


def is_for_a_mutex(arguments: Sequence[int]) -> bool:
    """Whether glibc makes this `futex` call for one. To get a mutex is not to get work."""
    return (arguments[1] & 0x7F, arguments[2] & 0xFFFFFFFF, arguments[3]) == (0, 2, 0)


def futex(address: int) -> str:
    """A condition variable takes turns between two neighbouring words."""
    return f"futex {address & ~7}"


def channel(thread: int, fd: int, addresses: dict[str, bytes]) -> str:
    """A name for a descriptor that leads to a part of the program. Empty for any other."""
    try:
        name = os.readlink(f"/proc/{thread}/fd/{fd}")
        if name.startswith("socket:"):
            if isinstance(peer := peers.named_by(addresses.get(name, b"")), str):
                return "" if peers.is_server(thread, peer) else SOCKETS
            return SOCKETS if peers.is_unix(thread, fd) or not _is_far(thread, name, peer) else ""
    except OSError:
        return ""
    return name if name.startswith("pipe:") else f"eventfd {fd}" if name == _EVENTFD else ""


def _is_far(thread: int, socket: str, port: int | None) -> bool:
    if socket not in _far and peers.leads_to_a_server(thread, socket, port):
        _far.add(socket)
    return socket in _far
