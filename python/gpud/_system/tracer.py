"""A program that follows a process's system calls, and stops those that change files or servers.

It uses ptrace, since Landlock and seccomp would bind the process and its threads for good. It is a
process of its own, since native code may hold the GIL, and it imports little, to start quickly.

Binding only a thread of the import's own would break what the import ties to its thread, such as an
SQLite connection.
"""

from __future__ import annotations

import ctypes
import os
import sys

#: A thread closes these descriptors to be let go for a while, and to end the tracing.
PAUSE, END = 0x7FFFFF01, 0x7FFFFF02
#: It sends itself SIGURG to be followed, which does nothing if there is no tracer.
RESUME = 23
#: A report's records are one of these, and a path. An address and a space precede a mapped one.
#: A request has its description in place of a path.
WRITTEN, REMOVED, MAPPED, SENT = "w", "r", "m", "s"

_CONT, _SYSCALL, _SETOPTIONS, _GETREGSET, _SETREGSET = 7, 24, 0x4200, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _LISTEN = 0x4206, 0x4207, 0x4208
_THREADS, _THREADS_AND_CHILDREN = 0b1001, 0b1111
_ALL, _EVENT_STOP, _SIGTRAP, _AT_FDCWD = 0x40000000, 128, 5, -100
_PROT_WRITE, _MAP_SHARED, _MAP_PRIVATE, _MAP_ANONYMOUS, _MAP_NORESERVE = 2, 1, 2, 0x20, 0x4000
_IS_ARM = os.uname().machine == "aarch64"
#: Which registers hold a call's arguments, its number and its result.
_ARGUMENTS, _NUMBER, _RESULT = (range(6), 8, 0) if _IS_ARM else ((14, 13, 12, 7, 9, 8), 15, 10)
_WRITE, _WRITEV, _SHUTDOWN = (64, 66, 210) if _IS_ARM else (1, 20, 48)
_SHUT_RDWR, _EPIPE, _ARM_SYSTEM_CALL = 2, 32, 0x404
_PAGE, _MOST_PARTS = 4096, 1024
# fmt: off
#: A call's numbers on x86-64 and ARM, what it does, and the arguments that say to what. A path has
#: two: its folder's descriptor, if any, and its name.
_TABLE = (
    (2, None, "open", None, 0), (257, 56, "open", 0, 1), (437, 437, "open_how", 0, 1),
    (85, None, "empty", None, 0), (76, 45, "empty", None, 0),
    (87, None, "remove", None, 0), (84, None, "remove", None, 0), (263, 35, "remove", 0, 1),
    (82, None, "rename", None, 0, None, 1), (264, 38, "rename", 0, 1, 2, 3),
    (316, 276, "rename", 0, 1, 2, 3),
    (83, None, "make", None, 0), (258, 34, "make", 0, 1), (86, None, "make", None, 1),
    (265, 37, "make", 2, 3), (88, None, "make", None, 1), (266, 36, "make", 1, 2),
    (1, 64, "write", 0), (18, 68, "write", 0), (20, 66, "write", 0), (296, 70, "write", 0),
    (328, 287, "write", 0), (77, 46, "write", 0), (285, 47, "write", 0), (40, 71, "write", 0),
    (326, 285, "write", 2), (275, 76, "write", 2), (9, 222, "map"), (3, 57, "close"),
    (44, 206, "send_to"), (46, 211, "send_message"), (307, 269, "send_message"),
    (42, 203, "connect"),
)
# fmt: on
_CALLS = {each[_IS_ARM]: each[2:] for each in _TABLE}
_ptrace = ctypes.CDLL(None).ptrace
_ptrace.argtypes = [ctypes.c_long] * 4


def is_lock(path: str) -> bool:
    """Whether processes use the file to take turns, as SQLite and LMDB do theirs."""
    return path.endswith((".lock", "-lock", "/lock", "-shm", "/lock.mdb"))


class _Files:
    """Knows which files are to be spared, and what has been learnt of sockets."""

    def __init__(self, news: int, free: list[str]) -> None:
        self._news, self._read, self._free = news, 0, tuple(free)
        #: Also the sockets that need no more judging.
        self.made: set[str] = set()
        self.opened: set[str] = set()
        #: The sockets whose protocol has shown.
        self.known: set[str] = set()
        #: By socket, the `sockaddr` that it has been connected to.
        self.addresses: dict[str, bytes] = {}
        #: The threads that ran before, and the sockets that were open. Their traffic is their own.
        self.old_threads: set[int] = set()
        self.old_sockets: set[str] = set()

    def take_news(self) -> None:
        """Learns what the process has made while it was not followed."""
        news = os.pread(self._news, os.fstat(self._news).st_size - self._read, self._read)
        self._read += len(news)
        self.made.update(os.fsdecode(news).split("\0")[:-1])

    def spares(self, path: str) -> bool:
        # SQLite's changes count once they are in these.
        if path.endswith(("-wal", "-journal")) and os.path.isfile(path.rpartition("-")[0]):
            path = path.rpartition("-")[0]
        if path.startswith(self._free) or is_lock(path) or "/__pycache__/" in path:
            return False
        if not path.startswith("/") or not os.path.lexists(path):
            return False
        while path not in self.made and path != "/":
            path = os.path.dirname(path)
        return path == "/"


class _Thread:
    """A thread that is followed. The methods that `_TABLE` names judge the call that it is at."""

    def __init__(self, number: int, process: int, files: _Files, report: int) -> None:
        self.number, self._process, self._files, self._report = number, process, files, report
        self.is_followed = True
        self._registers = (ctypes.c_long * 34)()
        self._vector = (ctypes.c_long * 2)(ctypes.addressof(self._registers), 34 * 8)
        #: The register that was changed for this call, with its value. The file that it maps.
        self._changed: tuple[int, int] | None = None
        self._mapped: str | None = None
        self._is_hanging_up = False

    def follow(self, is_followed: bool) -> None:
        self.is_followed = is_followed
        _ptrace(_SETOPTIONS, self.number, 0, _THREADS_AND_CHILDREN if is_followed else _THREADS)

    def at_call(self) -> None:
        registers = self._registers
        _ptrace(_GETREGSET, self.number, 1, ctypes.addressof(self._vector))
        if self._changed is not None:
            if self._mapped is not None:
                self._tell(MAPPED, f"{registers[_RESULT]} {self._mapped}")
            if self._changed[0] != _RESULT:
                self._set(*self._changed)
            if self._is_hanging_up:
                self._set(_RESULT, -_EPIPE)
            self._changed, self._mapped, self._is_hanging_up = None, None, False
        elif call := _CALLS.get(registers[_NUMBER]):
            is_entry = registers[7] == 0 if _IS_ARM else registers[_RESULT] == -38
            try:  # noqa: SIM105, since contextlib is slow to import
                is_entry and getattr(self, str(call[0]))(*call[1:])
            except (OSError, OverflowError, TypeError, ValueError):  # the call will fail by itself
                pass

    def close(self) -> None:
        if self._integer(0) == END:
            os._exit(0)
        if self._integer(0) == PAUSE:
            self.follow(False)

    def open(self, folder: int | None, name: int, flags: int | None = None) -> None:
        flags = self._integer(name + 1) if flags is None else flags
        if flags & (os.O_ACCMODE | os.O_TRUNC | os.O_CREAT):
            self._files.opened.add(path := os.path.realpath(self._path(folder, name)))
            if not os.path.lexists(path):
                self._files.made.add(path)
            elif flags & os.O_TRUNC and not flags & os.O_EXCL and self._has_content(path):
                self._stop(name, WRITTEN, path)

    def open_how(self, folder: int, name: int) -> None:
        self.open(folder, name, int.from_bytes(self._memory(name + 1)[:8], "little"))

    def empty(self, folder: None, name: int) -> None:
        self.open(folder, name, os.O_TRUNC)

    def make(self, folder: int | None, name: int) -> None:
        if not os.path.lexists(path := self._path(folder, name)):
            self._files.made.add(path)

    def remove(self, folder: int | None, name: int) -> bool:
        path = self._path(folder, name)
        is_spared = os.path.lexists(path) and path not in self._files.made
        if is_spared := is_spared and self._files.spares(path):
            self._stop(name, REMOVED, path)
        return is_spared

    def rename(self, folder: int | None, name: int, new_folder: int | None, new: int) -> None:
        if not (self.remove(folder, name) or self.remove(new_folder, new)):
            self.make(new_folder, new)

    def write(self, at: int) -> None:
        path = self._file(at)
        if path.startswith("socket:") and self._registers[_NUMBER] == _WRITE:
            self.send()
        elif path.startswith("socket:") and self._registers[_NUMBER] == _WRITEV:
            self._send_parts(self._registers[_ARGUMENTS[1]], self._integer(2))
        elif self._has_content(path):
            with open(f"/proc/{self.number}/fdinfo/{self._integer(at)}") as about:
                flags = int(about.read().split()[3], 8)
            # Each process adds to a log that it has open.
            is_log = flags & os.O_APPEND or self._integer(at) in (1, 2)
            if path in self._files.opened or not is_log:
                self._stop(at, WRITTEN, path)

    def connect(self) -> None:
        self._files.addresses[self._file(0)] = self._memory(1)[: self._integer(2)]

    def send(self, to: bytes = b"") -> None:
        if (size := self._integer(2)) > 0:
            self._judge(self._memory(1)[:size], size, to)

    def send_to(self) -> None:
        self.send(self._memory(4)[: self._integer(5)] if self._registers[_ARGUMENTS[4]] else b"")

    def send_message(self) -> None:
        to, size, parts, count = memoryview(self._memory(1)[:32]).cast("Q")
        # Only the lower half of `size` is set.
        self._send_parts(parts, count, self._read(to, size & 0xFF) if to else b"")

    def _send_parts(self, address: int, count: int, to: bytes = b"") -> None:
        words = memoryview(self._read(address, 16 * min(count, _MOST_PARTS))).cast("Q")
        start = b""
        for at, size in zip(words[::2], words[1::2], strict=False):
            if wanted := min(size, _PAGE - len(start)):
                start += self._read(at, wanted)
        self._judge(start, sum(words[1::2]), to)

    def _judge(self, start: bytes, size: int, to: bytes) -> None:
        if request := self._request(start, size, to):
            self._tell(SENT, request)
            self._hang_up()

    def _request(self, start: bytes, size: int, to: bytes) -> str | None:
        """How to name what is being sent, unless it is harmless."""
        # It is beside this file, and slow to import.
        import server_changes  # type: ignore[import-not-found]

        files, socket = self._files, self._file(0)
        request: str | None = server_changes.describe(start, size)
        if request or (self.number in files.old_threads and socket in files.old_sockets):
            return request
        if server_changes.shows_protocol(start, size):
            files.known.add(socket)
        unread: str | None = server_changes.unreadable(start, socket in files.known)
        if unread:
            # Python tells of the sockets that it has judged itself, before encrypting.
            files.take_news()
            if socket not in files.made and self._is_to_a_server(socket, to):
                return unread
            if not to:
                files.made.add(socket)
        return None

    def _is_to_a_server(self, socket: str, to: bytes) -> bool:
        import peers  # type: ignore[import-not-found]

        peer = peers.named_by(to or self._files.addresses.get(socket, b""))
        if not to and not isinstance(peer, str):
            return bool(peers.leads_to_a_server(self.number, socket))
        is_gpud = os.path.basename(os.readlink(f"/proc/{self.number}/exe")).startswith("gpud")
        return not is_gpud and peers.is_server(self._process, peer)

    def _hang_up(self) -> None:
        """Turns the call into `shutdown`. After a mere error, libpq would wait for an answer."""
        self._change(1, _SHUT_RDWR)
        self._is_hanging_up = True
        if _IS_ARM:
            number = ctypes.c_int(_SHUTDOWN)
            vector = (ctypes.c_long * 2)(ctypes.addressof(number), 4)
            _ptrace(_SETREGSET, self.number, _ARM_SYSTEM_CALL, ctypes.addressof(vector))
        else:
            self._set(_NUMBER, _SHUTDOWN)

    def map(self) -> None:
        """A write to memory makes no call, so the mapping is private until the tracing ends."""
        flags = self._integer(3)
        is_shared = flags & _MAP_SHARED and not flags & _MAP_ANONYMOUS
        if is_shared and self._integer(2) & _PROT_WRITE and self._has_content(self._file(4)):
            if not os.path.exists(f"/proc/{self._process}/task/{self.number}"):
                return self._stop(4, WRITTEN, self._file(4))
            self._mapped = self._file(4)
            self._change(3, flags & ~_MAP_SHARED | _MAP_PRIVATE | _MAP_NORESERVE)

    def _has_content(self, path: str) -> bool:
        return self._files.spares(path) and os.path.isfile(path)

    def _stop(self, at: int, why: str, path: str) -> None:
        """The kernel refuses -1 both as a descriptor and as an address."""
        self._change(at, -1)
        self._tell(why, path)

    def _tell(self, what: str, path: str) -> None:
        os.write(self._report, os.fsencode(f"{what}{path}\0"))

    def _change(self, at: int, value: int) -> None:
        self._changed = _ARGUMENTS[at], self._registers[_ARGUMENTS[at]]
        self._set(_ARGUMENTS[at], value)

    def _set(self, register: int, value: int) -> None:
        self._registers[register] = value
        _ptrace(_SETREGSET, self.number, 1, ctypes.addressof(self._vector))

    def _integer(self, at: int) -> int:
        return ctypes.c_int(self._registers[_ARGUMENTS[at]]).value

    def _memory(self, at: int) -> bytes:
        return self._read(self._registers[_ARGUMENTS[at]], _PAGE)

    def _read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.number}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), size, address)

    def _file(self, at: int) -> str:
        return os.readlink(f"/proc/{self.number}/fd/{self._integer(at)}")

    def _path(self, folder: int | None, name: int) -> str:
        """The full path of a folder's entry, which may be a link."""
        given = os.fsdecode(self._memory(name).partition(b"\0")[0])
        base = f"/proc/{self.number}/cwd"
        if folder is not None and self._integer(folder) != _AT_FDCWD:
            base = f"/proc/{self.number}/fd/{self._integer(folder)}"
        parent, last = os.path.split(os.path.join(base, given).rstrip("/"))
        return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def main() -> None:
    """Its arguments are the process, its threads to follow, and how free paths begin."""
    process, (first, *others) = int(sys.argv[1]), map(int, sys.argv[2].split())
    # Descriptor 0 is closed once it may begin, and 1 once it has. 3 has news, and 4 the report.
    os.read(0, 1)
    if os.uname().machine not in ("x86_64", "aarch64") or _ptrace(_SEIZE, first, 0, _THREADS):
        return
    for each in others:
        _ptrace(_SEIZE, each, 0, _THREADS) or _ptrace(_INTERRUPT, each, 0, 0)
    files = _Files(3, sys.argv[3:])
    files.old_threads = set(others)
    for fd in os.listdir(f"/proc/{process}/fd") if others else ():
        files.old_sockets.add(os.path.basename(os.path.realpath(f"/proc/{process}/fd/{fd}")))
    threads = {first: _Thread(first, process, files, 4)}
    threads[first].is_followed = False
    os.write(1, b"!")
    while first in threads:
        number, status = os.waitpid(-1, _ALL)
        if not os.WIFSTOPPED(status):
            threads.pop(number, None)
            continue
        if (thread := threads.get(number)) is None:
            thread = threads[number] = _Thread(number, process, files, 4)
            thread.follow(True)
        signal, event, passed_on = os.WSTOPSIG(status), status >> 16, 0
        if signal == _SIGTRAP | 0x80:
            thread.at_call()
        elif event == _EVENT_STOP and signal != _SIGTRAP:
            _ptrace(_LISTEN, number, 0, 0)
            continue
        elif signal == RESUME and not thread.is_followed:
            files.take_news()
            thread.follow(True)
        elif not event:
            passed_on = signal
        _ptrace(_SYSCALL if thread.is_followed else _CONT, number, 0, passed_on)
