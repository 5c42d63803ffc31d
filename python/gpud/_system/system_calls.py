"""Judges the system calls of a repeated run: which of them would change a file or a server.

`tracer` and `listener` are the two programs that stop a process at its calls. They import this
file by itself, and it imports little, so that they start quickly.

After the run they may stay with its late threads, which `_runtime.late_threads` describes.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpud._system.server_changes import Conversation
    from gpud._system.waking import Libraries

#: A thread closes these descriptors to be let go for a while, to end the tracing, and to be
#: followed by the listener.
PAUSE, END, FOLLOW = 0x7FFFFF01, 0x7FFFFF02, 0x7FFFFF03
#: It closes these to have the program stay after the run, and as a late thread, to be let go.
STAY, LET_GO = 0x7FFFFF04, 0x7FFFFF05
#: It sends itself SIGURG to be followed by the tracer, which does nothing if there is none.
RESUME = 23
#: A report's records are one of these, and a path. An address and a space precede a mapped one.
#: A request has its description in place of a path. The letter is a capital for another process.
WRITTEN, REMOVED, MAPPED, SENT = "w", "r", "m", "s"
#: After the run, a thread's id and a space follow the letter. This one says that it has been woken.
WOKEN = "k"
#: An item of news is a path that has been made, or this, a socket, a space and its peer's address.
CONNECTED = "="
#: Or it is this, and a pipe or a socket that leads to an older child process.
OUTLET = "|"
#: Or it is one of these and a thread, as the run ends: not the run's, at rest, or one of Python's.
FOREIGN, RESTING, PYTHONS = "-", "~", "+"
#: Or it is this, a socket that leads to a database, and the names there that a read may not use.
DATABASE = "?"
#: Or it is this, and the folder of a package that a late thread of Python's calls.
CALLED = "!"

IS_ARM = os.uname().machine == "aarch64"
IS_SUPPORTED = IS_ARM or os.uname().machine == "x86_64"
PROT_WRITE, MAP_SHARED, MAP_ANONYMOUS = 2, 1, 0x20
OPENS_TO_WRITE = os.O_ACCMODE | os.O_TRUNC | os.O_CREAT
_AT_FDCWD, _PAGE, _MOST_PARTS, FUTEX_WAITS = -100, 4096, 1024, (0, 9)
_FUTEX_PRIVATE = 128
_HANDED = "what it hands to a child process"
_UNSEEN = "a file that one of its programs uses"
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
    (1, 64, "write_bytes"), (20, 66, "write_parts"), (328, 287, "write_parts"),
    (18, 68, "write", 0), (296, 70, "write", 0), (77, 46, "write", 0), (285, 47, "write", 0),
    (40, 71, "write", 0), (326, 285, "write", 2), (275, 76, "write", 2), (9, 222, "map"),
    (44, 206, "send_to"), (46, 211, "send_message"), (307, 269, "send_message"),
    (42, 203, "connect"), (425, 425, "ring"), (202, 98, "futex"), (219, 128, "wait"),
    (3, 57, "close"), (62, 129, "kill"), (56, 220, "clone"), (435, 435, "clone"),
)
# fmt: on
CALLS = {number: each[2:] for each in _TABLE if isinstance(number := each[IS_ARM], int)}


def is_lock(path: str) -> bool:
    """Whether processes use the file to take turns, as SQLite and LMDB do theirs."""
    return path.endswith((".lock", "-lock", "/lock", "-shm", "/lock.mdb"))


class Watch:
    """What is known during one run: the files that are to be spared, the sockets, the threads."""

    def __init__(self, arguments: Sequence[str], news: int, report: int) -> None:
        """The arguments are the process, its threads to follow, and how free paths begin."""
        self.process, self._free = int(arguments[0]), tuple(arguments[2:])
        self.first, *others = map(int, arguments[1].split())
        self._news, self._read, self._report = news, 0, report
        #: Also the sockets that need no more judging.
        self.made: set[str] = set()
        self.opened: set[str] = set()
        self.outlets: set[str] = set()
        self.conversations: dict[str, Conversation] = {}
        self.doubtful: dict[str, frozenset[str]] = {}
        #: By socket, the `sockaddr` that it has been connected to.
        self.addresses: dict[str, bytes] = {}
        #: The native threads that ran before and that the run has not woken, each with the futex
        #: that it waits for. What they send on the older sockets is their own.
        self.asleep = dict.fromkeys(others, 0)
        self.older_threads = frozenset(others)
        self.older: set[str] = set()
        #: Whether the run is over.
        self.is_late = False
        self.foreign: set[int] = set()
        #: `waking` does not speak for these.
        self.pythons: set[int] = set()
        #: The threads that rested at its end, each with what it waited for.
        self.resting: dict[int, set[str]] = {}
        #: Only the tracer knows these, once it has stayed.
        self.libraries: Libraries | None = None
        self.called: set[str] = set()
        for fd in os.listdir(folder := f"/proc/{self.process}/fd") if others else ():
            self.older.add(os.path.basename(os.path.realpath(f"{folder}/{fd}")))

    def take_news(self) -> None:
        """Learns what the process has done while it was not followed."""
        news = os.pread(self._news, os.fstat(self._news).st_size - self._read, self._read)
        self._read += len(news)
        for item in os.fsdecode(news).split("\0")[:-1]:
            if item.startswith(CONNECTED):
                socket, _, address = item[1:].partition(" ")
                self.addresses[socket] = bytes.fromhex(address)
            elif item.startswith(DATABASE):
                socket, *names = item[1:].split()
                self.doubtful[socket] = frozenset(names)
            elif item.startswith(CALLED):
                self.called.add(item[1:])
            elif item.startswith(OUTLET):
                self.outlets.add(item[1:])
            elif item.startswith(FOREIGN):
                self.foreign.add(int(item[1:]))
            elif item.startswith(PYTHONS):
                self.pythons.add(int(item[1:]))
            elif item.startswith(RESTING):
                self.resting[int(item[1:])] = set()
            else:
                self.made.add(item)

    def stay(self) -> None:
        """Goes on after the run."""
        import waits  # type: ignore[import-not-found]

        self.take_news()
        self.is_late, self.asleep, self.older_threads = True, {}, frozenset()
        # What Python encrypts from now on has not been judged.
        self.made = {each for each in self.made if each.startswith("/")}
        self.outlets = {each for each in self.outlets if each.startswith("pipe:")}
        for thread in list(self.resting):
            self.resting[thread] = waits.wakers(thread, self.addresses)
            if not self.resting[thread]:
                del self.resting[thread]
                self.tell(WOKEN, f"{thread} ")

    def tell(self, what: str, path: str) -> None:
        os.write(self._report, os.fsencode(f"{what}{path}\0"))

    def spares(self, path: str) -> bool:
        # SQLite's changes count once they are in these.
        if path.endswith(("-wal", "-journal")) and os.path.isfile(path.rpartition("-")[0]):
            path = path.rpartition("-")[0]
        return os.path.lexists(path) and self.is_users(path)

    def is_users(self, path: str) -> bool:
        """Whether it is neither a library's, nor in what the run has made."""
        if path.startswith(self._free) or is_lock(path) or "/__pycache__/" in path:
            return False
        if not path.startswith("/"):
            return False
        while path not in self.made and path != "/":
            path = os.path.dirname(path)
        return path == "/"


class Call:
    """The methods that `_TABLE` names judge it. A subclass does what they decide."""

    def __init__(self, watch: Watch, thread: int, arguments: Sequence[int]) -> None:
        self.watch, self.thread, self.arguments = watch, thread, arguments

    def judge(self, number: int) -> None:
        method, *places = CALLS[number]
        try:
            getattr(self, str(method))(*places)
        except PermissionError:
            self.unseen(str(method))
        except (OSError, OverflowError, TypeError, ValueError):  # the call will fail by itself
            pass

    def fail(self, at: int) -> None:
        """Keeps the call from running. `at` is an argument that it cannot do without."""
        raise NotImplementedError

    def hang_up(self, at: int) -> None:
        """Also ends the connection. After a mere error, libpq would wait for an answer."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Has the import give up, since it may go on to wait for an answer."""
        raise NotImplementedError

    def rouse(self, thread: int) -> None:
        """Follows a thread that has rested."""
        raise NotImplementedError

    def map_privately(self, path: str) -> None:
        self.stop(4, WRITTEN, path)

    def open_nothing(self, name: int) -> None:
        """For a program whose paths cannot be read."""
        self.stop(name, WRITTEN, _UNSEEN)

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), size, address)

    def unseen(self, method: str) -> None:
        """The thread's memory may not be read, so the call passes only if it is always harmless."""
        if method == "connect":
            self.watch.addresses[self._file(0)] = b"?"
        elif method != "make":
            self.stop(1 if method == "open_how" else 0, WRITTEN, _UNSEEN)

    def close(self) -> None:
        """The subclass looks for its words here."""

    def ring(self) -> None:
        """What goes through io_uring makes no call. Libraries do without it."""
        self.fail(1)

    def clone(self) -> None:
        """The listener learns here whose a new thread is."""

    def kill(self) -> None:
        if self.watch.is_late and self.integer(1):
            import peers  # type: ignore[import-not-found]

            if abs(self.integer(0)) not in (0, *peers.family(self.watch.process)):
                self.stop(1, SENT, "a signal to another process")

    def futex(self) -> None:
        if self.integer(1) & 0x7F in FUTEX_WAITS:
            self.wait()
        elif self.watch.resting:
            self._wake_by_futex()
        elif self.thread not in (asleep := self.watch.asleep):
            self.watch.asleep = {k: v for k, v in asleep.items() if v != self.arguments[0]}

    def _wake_by_futex(self) -> None:
        import waits

        name, is_private = waits.futex(self.arguments[0]), self.integer(1) & _FUTEX_PRIVATE
        for thread in [key for key, each in self.watch.resting.items() if name in each]:
            is_near = not is_private or os.path.exists(f"/proc/{self.thread}/task/{thread}")
            # The address may be another lock's by now.
            if is_near and waits.wakers(thread, {}) == {name}:
                self._wake(thread)

    def _wake_by_channel(self, at: int) -> None:
        import waits

        name = waits.channel(self.thread, self.integer(at), self.watch.addresses)
        for thread in [key for key, each in self.watch.resting.items() if name in each]:
            self._wake(thread)

    def _wake(self, thread: int) -> None:
        self.watch.tell(WOKEN, f"{thread} ")
        self.rouse(thread)

    def wait(self) -> None:
        if self.thread in self.watch.asleep:
            self.watch.asleep[self.thread] = self.arguments[0]

    def open(self, folder: int | None, name: int, flags: int | None = None) -> None:
        flags = self.integer(name + 1) if flags is None else flags
        if not flags & OPENS_TO_WRITE:
            return
        try:
            path = os.path.realpath(self._path(folder, name))
        except PermissionError:
            # Its writes will show which file this is.
            self.watch.opened.add(_UNSEEN)
            return self.open_nothing(name) if flags & (os.O_TRUNC | os.O_CREAT) else None
        self.watch.opened.add(path)
        if not os.path.lexists(path):
            if flags & os.O_CREAT:
                self._make(name, path)
        elif flags & os.O_TRUNC and not flags & os.O_EXCL and self._has_content(path):
            self.stop(name, WRITTEN, path)

    def open_how(self, folder: int, name: int) -> None:
        self.open(folder, name, int.from_bytes(self._memory(name + 1)[:8], "little"))

    def empty(self, folder: None, name: int) -> None:
        if self._has_content(path := os.path.realpath(self._path(folder, name))):
            self.stop(name, WRITTEN, path)
        self.make(folder, name)

    def make(self, folder: int | None, name: int) -> None:
        if not os.path.lexists(path := self._path(folder, name)):
            self._make(name, path)

    def _make(self, name: int, path: str) -> None:
        """A late thread's twin makes its files at about the same time."""
        if self.watch.is_late and self.watch.is_users(path):
            self.stop(name, WRITTEN, path)
        else:
            self.watch.made.add(path)

    def remove(self, folder: int | None, name: int) -> bool:
        try:
            path = self._path(folder, name)
            is_spared = path not in self.watch.made and self.watch.spares(path)
        except PermissionError:
            path, is_spared = _UNSEEN, True
        if is_spared:
            self.stop(name, REMOVED, path)
        return is_spared

    def rename(self, folder: int | None, name: int, new_folder: int | None, new: int) -> None:
        if not (self.remove(folder, name) or self.remove(new_folder, new)):
            self.make(new_folder, new)

    def write_bytes(self) -> None:
        self.write(0, [(self.arguments[1], self.arguments[2])])

    def write_parts(self) -> None:
        is_socket = self._file(0).startswith("socket:")
        self.write(0, self._parts(self.arguments[1], self.integer(2)) if is_socket else None)

    def write(self, at: int, parts: list[tuple[int, int]] | None = None) -> None:
        """`parts` has the address and the size of each piece, if those are known."""
        watch, path = self.watch, self._file(at)
        if self._stop_if_to_a_child(at):
            return
        is_output = self.integer(at) in (1, 2)
        # An event loop is woken through a pipe, a pair of sockets or an eventfd.
        is_signal = path.startswith(("pipe:", "anon_inode:")) and path in watch.older
        if is_signal and not is_output and self.thread not in watch.asleep:
            watch.asleep = {}
        if path.startswith("socket:"):
            self._send(at, parts)
        elif watch.resting and not path.startswith("/"):
            self._wake_by_channel(at)
        elif self._has_content(path):
            with open(f"/proc/{self.thread}/fdinfo/{self.integer(at)}") as about:
                flags = int(about.read().partition("flags:")[2].split()[0], 8)
            # Each process adds to a log that it has open. A late thread is let go for that.
            is_added = flags & os.O_APPEND and not watch.is_late
            is_log = (is_added or is_output) and path not in watch.opened
            if not is_log or (_UNSEEN in watch.opened and not self.is_of_the_process()):
                self.stop(at, WRITTEN, path)

    def _stop_if_to_a_child(self, at: int) -> bool:
        watch, path = self.watch, self._file(at)
        if path not in watch.outlets or self.thread in watch.older_threads:
            return False
        # A new child also writes to `multiprocessing`'s helper, but not by its standard output.
        if not self.is_of_the_process() and self.integer(at) not in (1, 2):
            return False
        # Python tells of the writes that it allows, such as a log's.
        watch.take_news()
        if path in watch.made:
            return False
        self.fail(at)
        if watch.is_late:
            self.tell(SENT, _HANDED)
        else:
            watch.tell(SENT, _HANDED)
            self.interrupt()
        return True

    def connect(self) -> None:
        self.watch.addresses[self._file(0)] = self._memory(1)[: self.integer(2)]

    def send_to(self) -> None:
        self._send(0, [(self.arguments[1], self.arguments[2])], self.arguments[4], self.integer(5))

    def send_message(self) -> None:
        try:
            to, size, parts, count = memoryview(self._memory(1)[:32]).cast("Q")
        except PermissionError:
            return self._send(0, None, 1, 1)
        # Only the lower half of `size` is set.
        self._send(0, self._parts(parts, count), to, size & 0xFF)

    def _parts(self, address: int, count: int) -> list[tuple[int, int]] | None:
        try:
            words = memoryview(self.read(address, 16 * min(count, _MOST_PARTS))).cast("Q")
        except PermissionError:
            return None
        return list(zip(words[::2], words[1::2], strict=False))

    def _send(
        self, at: int, parts: list[tuple[int, int]] | None, to: int = 0, to_size: int = 0
    ) -> None:
        if self._stop_if_to_a_child(at):
            return
        if self.watch.resting:
            self._wake_by_channel(at)
        # It is beside this file, and slow to import.
        import server_changes  # type: ignore[import-not-found]

        watch, socket = self.watch, self._file(at)
        if self.thread in watch.asleep and socket in watch.older:
            return
        # Python tells of databases, and of the sockets that it has judged before encrypting.
        watch.take_news()
        if watch.libraries:
            # Only the worker's own threads connect unseen.
            if not to and socket not in watch.addresses:
                watch.libraries.note_asked(self.thread)
            if watch.libraries.may_send(self.thread, watch.called):
                return
        request, address = server_changes.UNKNOWN, b"?" * bool(to)
        try:
            address = self.read(to, to_size) if to else b""
            if parts is not None:
                start = b""
                for place, size in parts:
                    if wanted := min(size, server_changes.BYTES_READ - len(start)):
                        start += self.read(place, wanted)
                said = watch.conversations.setdefault(socket, server_changes.Conversation())
                request = said.doubt(start, sum(n for _, n in parts), watch.doubtful.get(socket))
        except PermissionError:
            pass
        if request in (server_changes.UNKNOWN, server_changes.ENCRYPTED):
            if socket in watch.made:
                return
            if not self._is_to_a_server(at, address):
                return None if to else watch.made.add(socket)
        if request:
            self.tell(SENT, request)
            self.hang_up(at)

    def _is_to_a_server(self, at: int, to: bytes) -> bool:
        import peers

        socket = self._file(at)
        address = to or self.watch.addresses.get(socket, b"")
        if peers.is_bridge(self.thread):
            return False
        if address == b"?":
            return True
        peer = peers.named_by(address)
        if not to and not isinstance(peer, str):
            is_unix = peers.is_unix(self.thread, self.integer(at))
            return not is_unix and bool(peers.leads_to_a_server(self.thread, socket, peer))
        if isinstance(peer, str) and peers.is_daemon(peer):
            return not self.is_of_the_process()
        return bool(peers.is_server(self.watch.process, peer))

    def map(self) -> None:
        """A write to memory makes no call, so the mapping is private until the tracing ends."""
        flags = self.integer(3)
        is_shared = flags & MAP_SHARED and not flags & MAP_ANONYMOUS
        if is_shared and self.integer(2) & PROT_WRITE and self._has_content(path := self._file(4)):
            can_wait = self.is_of_the_process() and not self.watch.is_late
            self.map_privately(path) if can_wait else self.stop(4, WRITTEN, path)

    def is_of_the_process(self) -> bool:
        return os.path.exists(f"/proc/{self.watch.process}/task/{self.thread}")

    def stop(self, at: int, why: str, path: str) -> None:
        self.fail(at)
        self.tell(why, path)

    def tell(self, why: str, path: str) -> None:
        if self.watch.is_late:
            return self.watch.tell(why, f"{self.thread} {path}")
        self.watch.tell(why if self.is_of_the_process() else why.upper(), path)

    def integer(self, at: int) -> int:
        return (self.arguments[at] + (1 << 31)) % (1 << 32) - (1 << 31)

    def _has_content(self, path: str) -> bool:
        return self.watch.spares(path) and os.path.isfile(path)

    def _memory(self, at: int) -> bytes:
        return self.read(self.arguments[at], _PAGE)

    def _file(self, at: int) -> str:
        return os.readlink(f"/proc/{self.thread}/fd/{self.integer(at)}")

    def _path(self, folder: int | None, name: int) -> str:
        """The full path of a folder's entry, which may be a link."""
        given = os.fsdecode(self._memory(name).partition(b"\0")[0])
        base = f"/proc/{self.thread}/cwd"
        if folder is not None and self.integer(folder) != _AT_FDCWD:
            base = f"/proc/{self.thread}/fd/{self.integer(folder)}"
        parent, last = os.path.split(os.path.join(base, given).rstrip("/"))
        return os.path.normpath(os.path.join(os.path.realpath(parent), last))
