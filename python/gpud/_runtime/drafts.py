"""Private files that take a repeated import's writes, in place of the files that exist."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpud._system import grant, logs, proc, writes

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
#: Through these, libraries talk to drivers and to other processes.
_NOT_DATA = tuple(f"/dev/shm/{each}" for each in ("sem.", "torch_", "nccl", "cuda", "gpud"))


class Drafts:
    def __init__(self, made: set[str]) -> None:
        """It adds its folder to `made`."""
        self._made = made
        #: By the real path.
        self.paths: dict[str, str] = {}
        #: Python's files that are open on a draft, with the names that they were asked for by.
        self.opened: list[tuple[Any, str | bytes]] = []
        self._folder: str | None = None
        #: The shared mappings from before the run, which are private meanwhile.
        self._covered: list[proc.Mapping] | None = None
        self._had_threads = threading.active_count() > 1

    def of(self, path: str, is_copy: bool = False) -> str:
        if path not in self.paths:
            self._folder = self._folder or _new_folder()
            self._made.add(self._folder)
            # Some writers choose their format by the name.
            draft = Path(tempfile.mkdtemp(dir=self._folder), os.path.basename(path))
            shutil.copyfile(path, draft) if is_copy else draft.touch()
            self.paths[path] = str(draft)
        return self.paths[path]

    def cover_mappings(self, spares: Callable[[str], bool], is_anew: bool = False) -> None:
        """Keeps writes to what is mapped already, such as another module's memmap, in memory."""
        if self._covered is not None and not is_anew:
            return
        self._covered = self._covered or []
        for each in proc.mappings():
            path = os.fsdecode(each.name)
            if each.access == b"rw-s" and not path.startswith(_NOT_DATA) and os.path.isfile(path):
                flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
                if spares(path) and _map(each.start, each.end, True, each.offset, path, flags):
                    self._covered.append(each)

    def has_mappings(self) -> bool:
        """Whether a draft is mapped for writing, or a file has been covered."""
        shared = (os.fsdecode(each.name) for each in proc.mappings() if each.access == b"rw-s")
        return bool(self._covered) or not set(self.paths.values()).isdisjoint(shared)

    def lost_by_threads(self) -> list[str]:
        """The covered files that have been written to, if an older thread may have done that."""
        covered = self._covered or () if self._had_threads else ()
        written = (e for e in covered if not writes.is_as_mapped(e.start, e.end - e.start))
        return [os.fsdecode(each.name) for each in written]

    def attach(self, private: dict[int, str]) -> list[str]:
        """Leads what is still open or mapped to the real files. Returns those where it cannot.

        `private` has, by address, the real files whose mappings are to become shared.
        """
        private = private | {each.start: os.fsdecode(each.name) for each in self._covered or ()}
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
            with contextlib.suppress(OSError, KeyError):
                os.unlink(_entry_in_list(self._folder))


def _new_folder() -> str:
    """It is on the learner's list first, so that it is removed also if the worker is killed."""
    parent = os.path.realpath(tempfile.gettempdir())
    folder = os.path.join(parent, f"gpud-drafts-{os.urandom(8).hex()}")
    with contextlib.suppress(OSError, KeyError):
        os.makedirs(os.path.dirname(entry := _entry_in_list(folder)), 0o700, exist_ok=True)
        os.symlink(folder, entry)
    os.mkdir(folder, 0o700)
    return folder


def _entry_in_list(folder: str) -> str:
    """`wire/src/shared_memory.rs` reads the list."""
    listed = os.fsdecode(grant.first_environment[b"GPUD_SHARED_MEMORY"])
    return os.path.join(listed, os.path.basename(folder))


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
    with contextlib.suppress(OSError):
        # To touch a page past the end of the file would end the process.
        if os.path.getsize(path) >= os.path.getsize(draft):
            return _map(start, end, is_written, offset, path, mmap.MAP_SHARED)
    return False


def _map(start: int, end: int, is_written: bool, offset: int, path: str, flags: int) -> bool:
    """Maps a file in place of what is at these addresses."""
    place = ctypes.CDLL(None).mmap
    place.restype, place.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 6
    access = mmap.PROT_READ | (mmap.PROT_WRITE if is_written else 0)
    with contextlib.suppress(OSError), open(path, "r+b" if is_written else "rb") as file:
        found = place(start, end - start, access, flags | _MAP_FIXED, file.fileno(), offset)
        return bool(found == start)
    return False
