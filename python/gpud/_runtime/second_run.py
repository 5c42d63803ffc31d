"""Defines one repeated run of the user's code, and knows which files it must leave as they are."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from gpud._runtime import remains
from gpud._runtime.commands import Commands
from gpud._runtime.drafts import Drafts
from gpud._runtime.leftovers import Leftovers
from gpud._runtime.tracing import Tracing
from gpud._system import origins, system_calls
from gpud._system.errors import TransferError

#: A file that is opened to be updated is copied up to this size. A larger one is usually a data
#: set that is only read, as by `np.memmap` in its default mode.
_COPIED_BYTES = 64 << 20
HINT = 'move that line into a function, or under `if __name__ == "__main__":`'


class Stopped(BaseException):
    """Ends an import that would repeat a request. No `except Exception` tries that again."""


class Run:
    def __init__(self) -> None:
        #: The paths that it has made itself, and may do as it likes with.
        self.made: set[str] = set()
        self.pid, self.drafts = os.getpid(), Drafts(self.made)
        #: The thread that it has begun in, and those that it has started.
        self.threads = {threading.current_thread()}
        self.tracing: Tracing | None = None
        #: The commands, statements and calls that were kept from changing anything.
        self.hindered: list[str] = []
        #: The file of the user's module that is running. A restore may import only libraries.
        self.module: str | None = None
        #: Whether Python has encrypted in memory, as asyncio does, and will send the result.
        self.encrypts = False
        #: By connection, what has been sent on it.
        self.conversations: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.leftovers = Leftovers()
        #: Whether a library has started a program, whose failure it may hide.
        self.has_librarys_command = False
        self.commands = Commands()
        #: How to name what it would have handed to an older thread.
        self.handed: str | None = None
        #: By their names in /proc, the pipes and sockets that lead to older children.
        self.outlets: set[str] = set()
        #: Why a module has been refused. The one that imports it may catch that.
        self.refusal: TransferError | None = None
        self.is_over = False

    def traced(self) -> Tracing:
        """Raises if the system has no way to follow it."""
        if self.tracing is None:
            self.tracing = as_part_of(None, Tracing, self.made, self.outlets)
            self.leftovers.older = as_part_of(None, remains.everything)
        self.leftovers.module = self.leftovers.module or self.module
        if not self.tracing.is_on:
            raise refusal("cannot be watched, since ptrace and seccomp are forbidden", self.module)
        return self.tracing

    def spares(self, path: str) -> bool:
        if not os.path.lexists(path):
            self.made.add(path)
            return False
        if _is_disposable(path):
            return False
        while path not in self.made and path != os.sep:
            path = os.path.dirname(path)
        return path == os.sep

    def maps_a_file(self) -> bool:
        """Whether a write to memory will reach one of the user's files once the run is over."""
        return bool(self.tracing and self.tracing.mapped) or self.drafts.has_mappings()

    def refuse(self, path: str) -> TransferError:
        self.hindered.append(f"opening {path}")
        return refusal(f"would empty {path}")

    def place(self, name: Any, flags: int, folder: int | None = None) -> Any:
        """What to open in place of `name`."""
        is_read = not flags & (os.O_ACCMODE | os.O_TRUNC)
        if not isinstance(name, str | bytes | os.PathLike) or (is_read and not self.drafts.paths):
            return name
        path = os.path.realpath(entry(name, folder))
        if is_read or path in self.drafts.paths:
            return self.drafts.paths.get(path, name)
        if not self.spares(path) or not os.path.isfile(path):
            return name
        is_copy = not flags & os.O_TRUNC and os.path.getsize(path) <= _COPIED_BYTES
        is_drafted = is_copy or flags & (os.O_TRUNC | os.O_APPEND)
        return self.drafts.of(path, is_copy) if is_drafted else name


def entry(name: Any, folder: int | None = None) -> str:
    """The full path of a folder's entry, which may be a link."""
    base = "" if folder is None else f"/proc/self/fd/{folder}"
    parent, last = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _is_disposable(path: str) -> bool:
    """Libraries need their locks and caches to be real."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    is_cache = path.startswith(os.path.join(cache, "")) or origins.is_library(path)
    is_kernels = path.startswith(("/proc/", "/sys/"))
    return is_kernels or ((is_cache or system_calls.is_lock(path)) and not is_users_call())


def frames() -> Iterator[FrameType]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        yield frame


def is_users_call() -> bool:
    """Whether the user's code has asked for this, with only the standard library in between."""
    for each in (frame.f_globals for frame in frames()):
        package = str(each.get("__name__")).partition(".")[0]
        if origins.is_users(each):
            return True
        if package not in sys.stdlib_module_names and package != "gpud":
            break
    return False


def refusal(what: str, module: object = None, hint: str = HINT) -> TransferError:
    users = (e.f_globals["__file__"] for e in frames() if origins.is_users(e.f_globals))
    return TransferError(f"importing {module or next(users, 'a module')} again {what}", hint)


runs: weakref.WeakKeyDictionary[threading.Thread, Run | None] = weakref.WeakKeyDictionary()
#: The runs in progress.
active: list[Run] = []


def current() -> Run | None:
    run = runs.get(threading.current_thread()) if active else None
    return run if run and not run.is_over and run.pid == os.getpid() else None


def as_part_of(run: Run | None, call: Any, /, *given: Any, **named: Any) -> Any:
    thread = threading.current_thread()
    before, runs[thread] = runs.get(thread), run
    try:
        return call(*given, **named)
    finally:
        runs[thread] = before
