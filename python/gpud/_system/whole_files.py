"""Writes a file so that it is whole or absent, and an older one survives any failure."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import stat
from collections.abc import Callable, Iterable, Iterator

from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError
from gpud._system.memfds import Bytes
from gpud._system.memory import libc

_SYNC_FILE_RANGE_WRITE = 2
#: A Python that was built against an old C library lacks the name.
_O_TMPFILE = getattr(os, "O_TMPFILE", 0o20000000 | os.O_DIRECTORY)


def fill(
    file: Fd,
    parts: Iterable[Bytes],
    check: Callable[[], None],
    copy: Callable[[Fd, memoryview, int], None],
) -> Fd:
    """Makes these parts the file's contents, and returns a duplicate of it."""
    os.ftruncate(file.fileno(), at := 0)
    for part in parts:
        check()
        copy(file, memoryview(part), at)
        if part:
            # The disk begins now, so the final `fsync` has little left to wait for.
            place = ctypes.c_int64(at), ctypes.c_int64(len(part))
            libc.sync_file_range(file.fileno(), *place, _SYNC_FILE_RANGE_WRITE)
        at += len(part)
    return Fd(os.dup(file.fileno()))


class Draft(contextlib.AbstractContextManager["Draft"]):
    """A file that takes its path only once it is whole and on the disk."""

    def __init__(self, path: str) -> None:
        #: A link stays, and what it leads to is replaced.
        self.path = os.path.realpath(path)
        folder, self._name = os.path.split(self.path)
        #: Where it is meanwhile. Its lock tells it from one that a killed process has left.
        self._prefix = f".{self._name[:40]}.gpud-draft-"
        self._temporary = self._prefix + os.urandom(6).hex()
        self._is_named = False
        with self.explaining():
            old = _file_to_replace(path)
            self._folder = Fd(os.open(folder, os.O_PATH | os.O_DIRECTORY))
            self._remove_abandoned()
            self.fd = self._create(0o666 if old is None else 0o600)
            with contextlib.suppress(OSError):
                fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if old is not None:
                # The mode's bits for a group were meant for this one.
                with contextlib.suppress(OSError):
                    os.fchown(self.fd.fileno(), -1, old.st_gid)
                with contextlib.suppress(OSError):
                    os.fchmod(self.fd.fileno(), stat.S_IMODE(old.st_mode))

    def _create(self, mode: int) -> Fd:
        folder = self._folder.fileno()
        try:
            # With no name, even a kill leaves nothing behind.
            return Fd(os.open(".", _O_TMPFILE | os.O_RDWR, mode, dir_fd=folder))
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                raise
        self._is_named = True
        return Fd(os.open(self._temporary, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode, dir_fd=folder))

    def _remove_abandoned(self) -> None:
        pattern = glob.escape(os.path.join(os.path.dirname(self.path), self._prefix)) + "*"
        for path in glob.glob(pattern):
            with contextlib.suppress(OSError):
                draft = Fd(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK))
                fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)

    def commit(self) -> int:
        """Returns its size."""
        folder = self._folder.fileno()
        with self.explaining():
            os.fsync(self.fd.fileno())
            if not self._is_named:
                own = f"/proc/self/fd/{self.fd.fileno()}"
                os.link(own, self._temporary, dst_dir_fd=folder, follow_symlinks=True)
                self._is_named = True
            os.rename(self._temporary, self._name, src_dir_fd=folder, dst_dir_fd=folder)
            self._is_named = False
        # Some file systems cannot sync a folder, and some folders may only be written.
        with contextlib.suppress(OSError):
            listing = Fd(os.open(".", os.O_RDONLY, dir_fd=folder))
            os.fsync(listing.fileno())
        return os.fstat(self.fd.fileno()).st_size

    def __exit__(self, *_: object) -> None:
        if self._is_named:
            with contextlib.suppress(OSError):
                os.unlink(self._temporary, dir_fd=self._folder.fileno())
        self.fd.close()
        self._folder.close()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise DaemonError(
                f"cannot write {self.path}: {error.strerror}",
                "the learner is as it was, and so is any older file there; "
                + ("make room, or choose another disk" if is_full else "check the path"),
            ) from None


def _file_to_replace(path: str) -> os.stat_result | None:
    """Refuses what must not be written, since renaming would replace that too."""
    if path.endswith("/"):
        raise OSError(errno.EISDIR, "it names a folder")
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EEXIST, "it is not a regular file")
    # `access` lets root write anything.
    if not (old.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "it is read-only")
    return old
