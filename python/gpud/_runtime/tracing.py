"""Has `_system.tracer` follow this process, while native code might change existing files."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import sys
import threading
from collections.abc import Iterator

from gpud._system import memfds, origins, tracer

_PR_SET_PTRACER = 0x59616D61
_PROGRAM = (
    f"import sys; sys.path.append({os.path.dirname(tracer.__file__)!r}); "
    "import tracer; tracer.main()"
)


class Tracing:
    def __init__(self, made: set[str]) -> None:
        """`made` has the paths that this process has made, and goes on to make."""
        self._made, self._told = made, set[str]()
        self._news, self._report = (memfds.create(each).detach() for each in ("news", "report"))
        self._read = 0
        #: A thread that begins meanwhile is followed from the start.
        self._paused = {threading.get_ident()}
        self._pid: int | None = None
        #: By their addresses, the files that have been mapped privately, in place of shared.
        self.mapped: dict[int, str] = {}
        #: An import may go on in a thread, after the one that started it has ended.
        self._is_over = False
        #: False where the system forbids tracing, or a debugger is attached.
        self.is_on = False
        try:
            with contextlib.suppress(OSError):
                self._start()
        except BaseException:
            self.end()
            raise

    def _start(self) -> None:
        # A library may hand a write to its pool of threads. Python's have work of their own.
        pythons = {each.native_id for each in threading.enumerate()} | {threading.get_native_id()}
        others = set(map(int, os.listdir("/proc/self/task"))) - pythons
        threads = " ".join(map(str, [threading.get_native_id(), *others]))
        command = [sys.executable, "-ISc", _PROGRAM, str(os.getpid()), threads, *_free()]
        (wait, go), (ready, answer) = os.pipe(), os.pipe()
        places = {0: wait, 1: answer, 3: self._news, 4: self._report}
        given = {at: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 5) for at, fd in places.items()}
        actions = [(os.POSIX_SPAWN_DUP2, fd, at) for at, fd in given.items()]
        with open(ready, "rb", 0) as answers:
            try:
                # An interrupt is for the worker. conda's Pythons have no `setsid` here.
                self._pid = os.posix_spawn(
                    command[0], command, os.environ, file_actions=actions, setpgroup=0
                )
                ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(self._pid), 0, 0, 0)
            finally:
                list(map(os.close, (wait, go, answer, *given.values())))
            self.is_on = bool(answers.read(1))

    @contextlib.contextmanager
    def following(self, is_followed: bool) -> Iterator[None]:
        """Whether this thread's calls are followed in the block, and the programs it starts."""
        was_followed = threading.get_ident() not in self._paused
        self._follow(is_followed)
        try:
            yield
        finally:
            self._follow(was_followed)

    def _follow(self, is_followed: bool) -> None:
        thread = threading.get_ident()
        if not self.is_on or is_followed == (thread not in self._paused):
            return
        self._paused ^= {thread}
        if not is_followed:
            return _say(tracer.PAUSE)
        self.tell()
        signal.pthread_kill(thread, tracer.RESUME)

    def tell(self) -> None:
        """Passes on what has been added to `made`."""
        if self.is_on:
            fresh = self._made - self._told
            os.write(self._news, b"".join(os.fsencode(each) + b"\0" for each in fresh))
            self._told |= fresh

    def stopped(self) -> list[tuple[str, str]]:
        """What the tracer has stopped since this was last asked: how, and the path."""
        if self._is_over:
            return []
        report = os.pread(self._report, os.fstat(self._report).st_size - self._read, self._read)
        self._read += len(report)
        found = [(each[0], each[1:]) for each in os.fsdecode(report).split("\0")[:-1]]
        for address, path in (rest.split(" ", 1) for how, rest in found if how == tracer.MAPPED):
            self.mapped[int(address)] = path
        return [each for each in found if each[0] != tracer.MAPPED]

    def end(self) -> None:
        self._follow(True)
        # A child that could not start a tracer of its own must not end its parent's.
        if self.is_on:
            _say(tracer.END)
        self.is_on = False
        if self._pid is not None:
            # The user's code may have reaped it.
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        self.stopped()
        self._is_over = True
        os.close(self._news)
        os.close(self._report)


def _say(word: int) -> None:
    with contextlib.suppress(OSError):
        os.close(word)


def _free() -> list[str]:
    """How the paths begin that libraries and drivers keep for themselves."""
    home, here = os.path.expanduser("~"), os.path.realpath("/proc/self/cwd") + os.sep
    folders = [
        *("/proc", "/sys", "/dev", *filter(origins.is_library, sys.path)),
        *(os.path.join(home, each) for each in (".cache", ".nv", ".triton", ".cupy")),
        *(path for name, path in os.environ.items() if "CACHE" in name and os.path.isabs(path)),
    ]
    found = [os.path.join(os.path.realpath(each), "") for each in folders]
    compiled = os.path.join(os.path.realpath(os.environ.get("TMPDIR", "/tmp")), "torchinductor_")
    return [each for each in (*found, compiled) if not here.startswith(each)]
