"""Private files that take a repeated import's writes, in place of the files that exist."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from gpud._system import logs

_MAP_FIXED = 0x10


class Drafts:
    def __init__(self, made: set[str]) -> None:
        """It adds its folder to `made`."""
        self._made = made
        #: By the real path.
        self.paths: dict[str, str] = {}
        #: Python's files that are open on a draft, with the names that they were asked for by.
        self.opened: list[tuple[Any, str | bytes]] = []
        self._folder: str | None = None

    def of(self, path: str, is_copy: bool = False) -> str:
        if path not in self.paths:
            self._folder = self._folder or os.path.realpath(tempfile.mkdtemp(prefix="drafts-"))
            self._made.add(self._folder)
            # Some writers choose their format by the name.
            draft = Path(tempfile.mkdtemp(dir=self._folder), os.path.basename(path))
            shutil.copyfile(path, draft) if is_copy else draft.touch()
            self.paths[path] = str(draft)
        return self.paths[path]

    def attach(self, private: dict[int, str]) -> list[str]:
        """Leads what is still open or mapped to the real files. Returns those where it cannot.

        `private` has, by address, the real files whose mappings are to become shared.
        """
        if not (self.paths or private):
            return []
        real = {draft: path for path, draft in self.paths.items()}
        files = [(file, name) for ref, name in self.opened if (file := ref()) is not None]
        for file, name in files:
            raw = getattr(file, "buffer", file)
            getattr(raw, "raw", raw).name = name
            with contextlib.suppress(OSError, ValueError):
                file.flush()
        failed = []
        for fd in os.listdir("/proc/self/fd"):
            if path := real.get(os.path.realpath(f"/proc/self/fd/{fd}")):
                try:
                    _reopen(int(fd), path, [file for file, _ in files])
                except OSError:
                    failed.append(path)
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            span, access, offset, *_, name = line.split(maxsplit=5)
            is_shared = name in real and access.endswith("s")
            if is_shared or private.get(int(span.partition("-")[0], 16)) == name:
                path = real.get(name, name)
                if not _remap(span, "w" in access, int(offset, 16), name, path):
                    failed.append(path)
        return failed

    def discard(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def lead_to(file: Any, path: str) -> None:
    """Has an open file go on in another."""
    file.flush()
    if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
        _reopen(file.fileno(), path, [file])


def _reopen(fd: int, path: str, files: list[Any]) -> None:
    flags, offset = fcntl.fcntl(fd, fcntl.F_GETFL), os.lseek(fd, 0, os.SEEK_CUR)
    is_at_end = offset == os.fstat(fd).st_size and flags & os.O_ACCMODE != os.O_RDONLY
    real = os.open(path, flags & (os.O_ACCMODE | os.O_APPEND))
    os.dup2(real, fd, os.get_inheritable(fd))
    os.close(real)
    os.lseek(fd, *((0, os.SEEK_END) if is_at_end else (offset, os.SEEK_SET)))
    for file in files:
        if is_at_end and not file.closed and file.fileno() == fd:
            file.seek(0, os.SEEK_END)
            logs.share(file)


def _remap(span: str, is_written: bool, offset: int, draft: str, path: str) -> bool:
    start, end = (int(each, 16) for each in span.split("-"))
    place = ctypes.CDLL(None).mmap
    place.restype, place.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 6
    with contextlib.suppress(OSError), open(path, "r+b" if is_written else "rb") as file:
        # To touch a page past the end of the file would end the process.
        if os.path.getsize(path) >= os.path.getsize(draft):
            access = mmap.PROT_READ | (mmap.PROT_WRITE if is_written else 0)
            flags = mmap.MAP_SHARED | _MAP_FIXED
            return bool(place(start, end - start, access, flags, file.fileno(), offset) == start)
    return False
