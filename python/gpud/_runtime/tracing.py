"""Has `_system.tracer` follow this process, or `_system.listener` where ptrace is forbidden."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator

from gpud._system import datagrams, memfds, origins, system_calls, thread_states
from gpud._system.datagrams import Fd
from gpud._system.memory import libc

_PR_SET_PTRACER = 0x59616D61
_FIND_PROGRAMS = f"import sys; sys.path.append({os.path.dirname(system_calls.__file__)!r})"
#: The connection to this process's listener, once it has one.
_listeners: list[Fd] = []
_lock = threading.Lock()
_tracings: weakref.WeakSet[Tracing] = weakref.WeakSet()


class Tracing:
    def __init__(self, made: set[str], outlets: set[str]) -> None:
        """`made` has the paths that this process has made, and goes on to make.

        It may not write to `outlets`, unless they are added to `made`.
        """
        self._made, self._told = made, set[str]()
        self._news, self._report = (memfds.create(each).detach() for each in ("news", "report"))
        self._read = 0
        os.write(self._news, "".join(f"{system_calls.OUTLET}{e}\0" for e in outlets).encode())
        #: A thread that begins meanwhile is followed from the start.
        self._paused = {threading.get_ident()}
        #: The tracer.
        self.pid: int | None = None
        #: By their addresses, the files that have been mapped privately, in place of shared.
        self.mapped: dict[int, str] = {}
        #: An import may go on in a thread, after the one that started it has ended.
        self._is_over = False
        #: What ends the listener's watch, if that follows the process.
        self._ending: int | None = None
        #: False where the system allows neither program.
        self.is_on = False
        #: Whether the run is over, and the program has stayed for its late threads.
        self.is_late = False
        _tracings.add(self)
        try:
            with contextlib.suppress(OSError):
                self._start()
        except BaseException:
            self.end()
            raise

    @property
    def is_listening(self) -> bool:
        return self._ending is not None

    def _start(self) -> None:
        # A library may hand a write to its pool of threads. `hand_offs` sees to Python's.
        threads = " ".join(map(str, [threading.get_native_id(), *thread_states.native()]))
        arguments = [str(os.getpid()), threads, *_free()]
        if system_calls.IS_SUPPORTED and not _listeners:
            self._start_tracer(arguments)
        if not self.is_on:
            self._start_watch(arguments)

    def _start_tracer(self, arguments: list[str]) -> None:
        (wait, go), (ready, answer) = os.pipe(), os.pipe()
        with open(ready, "rb", 0) as answers:
            try:
                places = {0: wait, 1: answer, 3: self._news, 4: self._report}
                self.pid = _spawn("tracer", arguments, places)
                ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(self.pid), 0, 0, 0)
            finally:
                list(map(os.close, (wait, go, answer)))
            self.is_on = bool(answers.read(1))

    def _start_watch(self, arguments: list[str]) -> None:
        with _lock:
            if not _listeners:
                _start_listener()
        for listener in _listeners:
            memory = Fd(os.open("/proc/self/mem", os.O_RDONLY))
            (ending, self._ending), (ready, answer) = os.pipe(), os.pipe()
            with open(ready, "rb", 0) as answers, Fd(os.dup(listener.fileno())).into_socket() as to:
                try:
                    fds = [memory.fileno(), self._news, self._report, ending, answer]
                    socket.send_fds(to, [b"\0".join(map(os.fsencode, arguments))], fds)
                finally:
                    list(map(os.close, (ending, answer)))
                self.is_on = bool(answers.read(1))

    def follows(self) -> bool:
        return self.is_on and threading.get_ident() not in self._paused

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
            return _say(system_calls.PAUSE)
        self.tell()
        self.resume()

    def resume(self) -> None:
        """Has this thread followed again."""
        if self.is_listening:
            return _say(system_calls.FOLLOW)
        signal.pthread_kill(threading.get_ident(), system_calls.RESUME)

    def let_go(self) -> None:
        """For a late thread."""
        _say(system_calls.LET_GO)

    def stay(self, foreign: Iterable[int], resting: Iterable[int]) -> None:
        """In place of `end`. It goes on to follow all but these threads."""
        self.tell()
        items = [f"{system_calls.FOREIGN}{each}\0" for each in foreign]
        items += [f"{system_calls.RESTING}{each}\0" for each in resting]
        items += [f"{system_calls.PYTHONS}{e.native_id or 0}\0" for e in threading.enumerate()]
        os.write(self._news, "".join(items).encode())
        self._follow(True)
        self.is_on, self.is_late = False, True
        _say(system_calls.STAY)

    def tell(self) -> None:
        """Passes on what has been added to `made`, and where the sockets lead."""
        if self.is_on:
            fresh = (self._made | set(_connections())) - self._told
            os.write(self._news, b"".join(os.fsencode(each) + b"\0" for each in fresh))
            self._told |= fresh

    def tell_of_database(self, socket: str, doubtful: frozenset[str]) -> None:
        if self.is_on:
            os.write(self._news, f"{system_calls.DATABASE}{socket} {' '.join(doubtful)}\0".encode())

    def tell_of_call(self, folder: str) -> None:
        """A late thread is about to call the package in this folder."""
        os.write(self._news, os.fsencode(f"{system_calls.CALLED}{folder}\0"))

    def stopped(self) -> list[tuple[str, str]]:
        """What the tracer has stopped since this was last asked: how, and the path."""
        if self._is_over:
            return []
        if not (size := os.fstat(self._report).st_size - self._read):
            return []
        report = os.pread(self._report, size, self._read)
        self._read += len(report)
        mapped = system_calls.MAPPED
        found = [(each[0], each[1:]) for each in os.fsdecode(report).split("\0")[:-1]]
        for address, path in (rest.split(" ", 1) for how, rest in found if how == mapped):
            self.mapped[int(address)] = path
        return [each for each in found if each[0] != mapped]

    def exit_status(self) -> int | None:
        """That of a tracer which has stayed, once it has ended."""
        if self.is_listening or self.pid is None:
            return None
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # the user's code has reaped it
            pid, status = self.pid, 0
        self.pid = None if pid else self.pid
        return status if pid else None

    def end(self) -> None:
        if self._ending is not None:
            with contextlib.suppress(OSError), open(self._ending, "wb", 0) as ending:
                ending.write(b"!")
        # A child that could not start a tracer of its own must not end its parent's.
        elif self.is_on:
            self._follow(True)
            _say(system_calls.END)
        self.is_on = False
        if self.pid is not None:
            # The user's code may have reaped it.
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        self.stopped()
        self._is_over = True
        os.close(self._news)
        os.close(self._report)


def _spawn(program: str, arguments: list[str], places: dict[int, int]) -> int:
    code = f"{_FIND_PROGRAMS}; import {program} as gpud_{program}; gpud_{program}.main()"
    given = {at: Fd(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 5)) for at, fd in places.items()}
    actions = [(os.POSIX_SPAWN_DUP2, fd.fileno(), at) for at, fd in given.items()]
    command = [sys.executable, "-ISc", code, *arguments]
    # An interrupt is for the worker. conda's Pythons have no `setsid` here.
    return os.posix_spawn(command[0], command, os.environ, file_actions=actions, setpgroup=0)


def _start_listener() -> None:
    from gpud._system import call_filter

    if not call_filter.is_available():
        return
    ours, theirs = datagrams.pair()
    with ours, open(os.devnull, "wb") as nothing:
        pid = _spawn("listener", [], {0: theirs.fileno(), 1: nothing.fileno(), 2: nothing.fileno()})
        theirs.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
        if ours.recv(1):
            # Nothing can be written from here on until the listener has this.
            questions = Fd(call_filter.install())
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", questions.fileno())
            ours.sendmsg([b"!"], [rights], call_filter.UNFILTERED)
            _listeners.append(Fd(ours.detach()))
            os.register_at_fork(after_in_child=_show_memory)


def _show_memory() -> None:
    """Lets the listener read the paths and requests of a child that an import has forked."""
    from gpud._system import call_filter

    with contextlib.suppress(OSError):
        if any(each.is_listening and each.follows() for each in _tracings):
            memory = Fd(os.open("/proc/self/mem", os.O_RDONLY))
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", memory.fileno())
            with Fd(os.dup(_listeners[0].fileno())).into_socket() as to:
                to.sendmsg([b"%d" % os.getpid()], [rights], call_filter.UNFILTERED)


def _connections() -> Iterator[str]:
    """News of each connected socket, since /proc does not show the peer of a Unix socket."""
    return (f"{system_calls.CONNECTED}{name} {peer.hex()}" for name, peer in addresses().items())


def addresses() -> dict[str, bytes]:
    """By each connected socket's name in /proc, the `sockaddr` of its peer."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        if (peer := peer_address(fd)) is not None:
            with contextlib.suppress(OSError):
                found[f"socket:[{os.fstat(fd).st_ino}]"] = peer
    return found


def peer_address(fd: int) -> bytes | None:
    """The `sockaddr`, if it is a connected socket."""
    address, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    is_connected = libc.getpeername(fd, address, ctypes.byref(size)) == 0
    return address.raw[: size.value] if is_connected else None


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
