"""Finds a snapshot's files again without their descriptors, as after a reboot.

The index describes each file in built-in types. One with no lasting path is inside the snapshot.
"""

from __future__ import annotations

import contextlib
import os
import stat
import zlib
from collections.abc import Iterable
from typing import Any

from gpud._system import filling, memfds
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError

#: A file up to this size is known by all of its bytes, and a larger one by its time and its ends.
SMALL_BYTES = 16 << 20

_END_BYTES = 64 << 10
_SECOND = 10**9

Described = dict[str, Any]


def describe(fd: Fd) -> Described:
    status = os.fstat(fd.fileno())
    is_device = stat.S_ISCHR(status.st_mode)
    return {
        "path": _lasting_path(fd, status),
        "identity": (status.st_dev, status.st_ino),
        "is_device": is_device,
        "size": status.st_size,
        "time": status.st_mtime_ns,
        "mode": stat.S_IMODE(status.st_mode),
        "sum": None if is_device else _checksum(fd, status.st_size),
    }


def is_same(fd: Fd, was: Described) -> bool:
    status = os.fstat(fd.fileno())
    return bool((status.st_dev, status.st_ino) == was["identity"])


def _lasting_path(fd: Fd, status: os.stat_result) -> str | None:
    path = os.readlink(_link(fd))
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(path), status) and not path.startswith("/dev/shm/"):
            return path
    return None


def _link(fd: Fd) -> str:
    return f"/proc/self/fd/{fd.fileno()}"


def _checksum(fd: Fd, size: int) -> int | None:
    """Of the first `size` bytes. None if the file may only be written."""
    parts = [(size, 0)]
    if size > SMALL_BYTES:
        parts = [(_END_BYTES, 0), (_END_BYTES, size - _END_BYTES)]
    with contextlib.suppress(OSError), open(_link(fd), "rb", buffering=0) as file:
        return zlib.crc32(b"".join(os.pread(file.fileno(), *each) for each in parts))
    return None


def find(was: Described, contents: Iterable[tuple[int, memoryview]] | None) -> Fd:
    """The file as it was. `contents` are its parts in the snapshot, each with its offset."""
    path = was["path"]
    if path is None and contents is None:
        message = "the learner had a handle or a deleted file open, which its snapshot lacks"
        raise DaemonError(message, "only the snapshot of a kept learner outlasts those")
    # With a copy to go back to, the learner must neither read nor overwrite what came later.
    may_grow = contents is None or was["is_log"]
    try:
        if path is not None and _is_unchanged(fd := Fd(os.open(path, os.O_PATH)), was, may_grow):
            return fd
        problem = "is no longer what it was"
    except OSError as error:
        problem = "is missing" if isinstance(error, FileNotFoundError) else f"is {error.strerror}"
    hint = "nothing is lost; put it back as it was, and try again"
    if contents is not None:
        if path is None or not was["is_written"]:
            return _fill(memfds.create("gpud-file"), was, contents)
        if problem == "is missing":
            return _write_again(path, was, contents)
        hint = "nothing is lost; move it aside and try again, and it is written as it was"
    elif was["size"] > SMALL_BYTES:
        hint += " (a copy must keep its time, as with `cp -p`)"
    raise DaemonError(f"the learner had {path} open, and that file {problem}", hint)


def _is_unchanged(fd: Fd, was: Described, may_grow: bool) -> bool:
    now = os.fstat(fd.fileno())
    if was["is_device"] or not stat.S_ISREG(now.st_mode):
        return bool(was["is_device"]) and stat.S_ISCHR(now.st_mode)
    # Some ways of copying keep only whole seconds.
    is_as_old = now.st_mtime_ns in (was["time"], was["time"] - was["time"] % _SECOND)
    is_longer_log = was["is_log"] and now.st_size > was["size"]
    if was["size"] > SMALL_BYTES and not (is_as_old or is_longer_log):
        return False
    has_its_size = now.st_size >= was["size"] if may_grow else now.st_size == was["size"]
    return bool(has_its_size and _checksum(fd, was["size"]) == was["sum"])


def _write_again(path: str, was: Described, contents: Iterable[tuple[int, memoryview]]) -> Fd:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = Fd(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, was["mode"]))
        try:
            return _fill(fd, was, contents)
        except BaseException:
            os.unlink(path)
            raise
    except OSError as error:
        message = f"the learner was writing to {path}, which cannot be made: {error.strerror}"
        raise DaemonError(message, "nothing is lost; make its folder, and try again") from None


def _fill(fd: Fd, was: Described, contents: Iterable[tuple[int, memoryview]]) -> Fd:
    os.ftruncate(fd.fileno(), was["size"])
    for at, data in contents:
        filling.write_at(fd, data, at)
    return fd
