"""Reads Linux's /proc: sizes, a process's status, and this process's mappings."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


def sizes(file: str, *names: str) -> list[int]:
    """In bytes, from a file of lines such as `VmRSS: 12 kB`. 0 for a name that it lacks."""
    # The worker reads its status around calls, and `open` would cost as much as the read.
    fd = os.open(f"/proc/{file}", os.O_RDONLY)
    try:
        text = "\n" + os.read(fd, 1 << 14).decode(errors="replace")
    finally:
        os.close(fd)
    # No regular expression, since every new worker would spend a millisecond compiling it.
    rests = (text.partition(f"\n{name}:")[2] for name in names)
    return [int(rest.split(maxsplit=1)[0]) << 10 if rest else 0 for rest in rests]


class Process(NamedTuple):
    name: str
    is_zombie: bool
    parent: int
    #: In clock ticks. With the pid, it tells this process from any later one.
    started: bytes


def process(pid: int) -> Process | None:
    try:
        head, _, rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
        fields = rest.split()
        name = os.fsdecode(head.partition(b"(")[2])
        return Process(name, fields[0] == b"Z", int(fields[1]), fields[19])
    except (OSError, IndexError):
        return None


class Usage(NamedTuple):
    cpu_seconds: float = 0
    #: Read and written, of files, pipes and terminals.
    io_bytes: int = 0


def usage(pid: int) -> Usage:
    """What a process and all below it have used."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        listings = Path(f"/proc/{pid}/task").glob("*/children")
        below = [usage(int(child)) for each in listings for child in each.read_text().split()]
    except OSError:
        return Usage()
    seconds, moved = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"), 0
    # Some kernels lack this file, and a set-uid program's cannot be read.
    with contextlib.suppress(OSError):
        moved = sum(map(int, Path(f"/proc/{pid}/io").read_text().split()[1:4:2]))
    return Usage(
        seconds + sum(u.cpu_seconds for u in below), moved + sum(u.io_bytes for u in below)
    )


class Mapping(NamedTuple):
    start: int
    end: int
    access: bytes
    offset: int
    #: 0 unless it maps a file.
    inode: int
    name: bytes


def mappings() -> Iterator[Mapping]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, offset, _, inode, *name = line.split(maxsplit=5)
        start, end = (int(each, 16) for each in span.split(b"-"))
        yield Mapping(start, end, access, int(offset, 16), int(inode), b"".join(name))
