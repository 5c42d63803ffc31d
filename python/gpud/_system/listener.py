"""A program that takes the tracer's place where ptrace is forbidden, or a debugger is attached.

The kernel asks it about each call that `call_filter` names. A filter cannot be lifted, so it lasts
as long as the worker, and lets every call pass that is not part of a repeated run or of its late
threads. It does not see who wakes a thread by a lock, so it follows those that rest on one too.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import signal
import socket
import struct

if __package__:
    from gpud._system import peers, system_calls
else:
    import peers  # type: ignore[import-not-found,no-redef]
    import system_calls  # type: ignore[import-not-found,no-redef]

_RECEIVE, _ANSWER, _ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
_QUESTION, _REPLY, _NEW_FD = map(struct.Struct, ("QIIiIQ6Q", "QqiI", "QIIII"))
_CONTINUE = _AT_THAT_NUMBER = 1
_MOST_BYTES = 1 << 17


class _Run:
    """Knows which threads and processes are part of one run."""

    def __init__(self, message: bytes, fds: list[int]) -> None:
        self.fds = fds
        #: It writes to `ending` when the run is over.
        memory, news, report, self.ending, ready = fds
        self.watch = watch = system_calls.Watch(os.fsdecode(message).split("\0"), news, report)
        #: By process. Each must open its own, as the worker and its forked children do.
        self.memories = {watch.process: memory}
        self._tasks = f"/proc/{watch.process}/task"
        older = filter(str.isdigit, [*os.listdir("/proc"), *os.listdir(self._tasks)])
        self._is_followed = dict.fromkeys(map(int, older), False)
        self._is_followed |= dict.fromkeys(watch.asleep, True)
        #: Whether the thread that last made another was followed.
        self._is_parent_followed = True
        self._adopter = _status(watch.process, "PPid")
        os.write(ready, b"!")

    def follow(self, thread: int, is_followed: bool) -> None:
        for child in peers.children(self.watch.process, thread):
            self._is_followed.setdefault(child, not is_followed)
        self._is_followed[thread] = is_followed
        self.watch.take_news()

    def stay(self) -> None:
        (watch := self.watch).stay()
        self.note_births()
        for thread, wakers in list(watch.resting.items()):
            if any(each.startswith("futex") for each in wakers):
                del watch.resting[thread]
                watch.tell(system_calls.WOKEN, f"{thread} ")
        self._is_followed |= dict.fromkeys([*watch.foreign, *watch.resting], False)

    def note_births(self, parent: int | None = None) -> None:
        """/proc does not say who has started a thread. So this is asked before each is started."""
        known = self._is_followed.items()
        self._is_followed = {key: each for key, each in known if os.path.exists(f"/proc/{key}")}
        for thread in map(int, os.listdir(self._tasks)):
            self._is_followed.setdefault(thread, self._is_parent_followed)
        self._is_parent_followed = parent is not None and self.follows(parent)

    def has(self, thread: int) -> bool:
        """Whether the run has the thread, although that may be let go for now."""
        return (thread == self.watch.first and not self.watch.is_late) or self.follows(thread)

    def follows(self, thread: int) -> bool:
        if thread not in self._is_followed:
            self._is_followed[thread] = self._is_new_and_followed(thread)
        return self._is_followed[thread]

    def _is_new_and_followed(self, thread: int) -> bool:
        process, own = _status(thread, "Tgid"), self.watch.process
        if process != thread:
            return self._is_parent_followed if process == own else self.follows(process)
        if (parent := _status(thread, "PPid")) != own:
            if parent == self._adopter:
                return self._is_parent_followed
            return parent > 0 and self.follows(parent)
        threads = map(int, os.listdir(self._tasks))
        return all(self.follows(e) for e in threads if thread in peers.children(own, e))


def _status(thread: int, field: str) -> int:
    with open(f"/proc/{thread}/status", errors="replace") as status:
        return int(status.read().partition(f"\n{field}:")[2].split()[0])


def _is_in_an_epoll(thread: int, fd: int) -> bool:
    for each in os.listdir(folder := f"/proc/{thread}/fdinfo"):
        with contextlib.suppress(OSError), open(f"{folder}/{each}") as about:
            if any(line.split()[:2] == ["tfd:", str(fd)] for line in about):
                return True
    return False


class _Call(system_calls.Call):
    def __init__(self, run: _Run, listener: int, question: tuple[int, ...]) -> None:
        super().__init__(run.watch, question[1], question[6:])
        self._run, self._listener, self._id = run, listener, question[0]
        #: A result, an error and flags.
        self.reply = 0, 0, _CONTINUE

    def read(self, address: int, size: int) -> bytes:
        memory = self._run.memories.get(_status(self.thread, "Tgid"))
        # After an `exec`, it reads as empty.
        if memory is None or not (found := os.pread(memory, size, address)):
            if size:
                raise PermissionError
            return b""
        return found

    def tell(self, why: str, path: str) -> None:
        super().tell(why, path)
        # The import may be waiting for what the child now fails to send.
        if not (self.is_of_the_process() or self.watch.is_late):
            self.interrupt()

    def rouse(self, thread: int) -> None:
        self._run.follow(thread, True)

    def interrupt(self) -> None:
        os.kill(self.watch.process, system_calls.RESUME)

    def fail(self, at: int) -> None:
        self.reply = 0, -errno.EPERM, 0

    def hang_up(self, at: int) -> None:
        self.reply = 0, -errno.EPIPE, 0
        # One that waits with epoll heeds the error, and would miss the socket that it knows.
        if self.is_of_the_process() and _is_in_an_epoll(self.thread, self.integer(at)):
            return
        dead, other = socket.socketpair()
        with dead:
            other.close()
            self._give(dead.fileno(), self.integer(at))

    def open_nothing(self, name: int) -> None:
        """Most often it is a shell's `2> /dev/null`, without which the command would not run."""
        super().open_nothing(name)
        with open(os.devnull, "r+b") as nothing:
            self.reply = self._give(nothing.fileno()), 0, 0

    def _give(self, fd: int, number: int | None = None) -> int:
        flags = (0, fd, 0, 0) if number is None else (_AT_THAT_NUMBER, fd, number, os.O_CLOEXEC)
        return int(fcntl.ioctl(self._listener, _ADD_FD, bytearray(_NEW_FD.pack(self._id, *flags))))


def _answer(listener: int, runs: list[_Run], paused: dict[int, _Run]) -> None:
    fcntl.ioctl(listener, _RECEIVE, received := bytearray(_QUESTION.size))
    question, reply = _QUESTION.unpack(received), (0, 0, _CONTINUE)
    thread, number = question[1], question[3]
    try:
        if system_calls.CALLS[number] == ("close",):
            found = (run for run in reversed(runs) if run.has(thread) or paused.get(thread) is run)
            word, run = question[6] & 0xFFFFFFFF, next(found, None)
            if run:
                _obey(run, thread, word, paused)
        elif system_calls.CALLS[number] == ("clone",):
            for each in (each for each in runs if each.watch.is_late):
                each.note_births(thread)
        elif run := next((each for each in reversed(runs) if each.follows(thread)), None):
            reply = 0, -errno.EPERM, 0
            (call := _Call(run, listener, question)).judge(number)
            reply = call.reply
    finally:
        fcntl.ioctl(listener, _ANSWER, _REPLY.pack(question[0], *reply))


def _obey(run: _Run, thread: int, word: int, paused: dict[int, _Run]) -> None:
    pause = system_calls.LET_GO if run.watch.is_late else system_calls.PAUSE
    if word in (pause, system_calls.FOLLOW):
        paused[thread] = run
        run.follow(thread, word == system_calls.FOLLOW)
    elif word == system_calls.STAY:
        # One that is importing a library has been let go for that.
        for each in [key for key, its in paused.items() if its is run]:
            run.follow(each, True)
        run.stay()
        paused.pop(thread, None)
        paused |= dict.fromkeys(run.watch.resting, run)


def _take_memory(runs: list[_Run], child: int, memory: int) -> None:
    if (run := next((each for each in reversed(runs) if each.follows(child)), None)) is None:
        return os.close(memory)
    run.fds.append(memory)
    run.memories[child] = memory


def main() -> None:
    """Descriptor 0 brings the filter's descriptor, and then a message for each run or fork."""
    # As the keeper's child, it is not among those that the user's code waits for.
    if os.fork():
        return
    for each in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(each, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    control.setblocking(True)
    control.send(b"!")
    for listener in socket.recv_fds(control, 1, 1)[1]:
        _serve(listener, control)


def _serve(listener: int, control: socket.socket) -> None:
    runs, paused, poll = list[_Run](), dict[int, _Run](), select.poll()
    poll.register(listener, select.POLLIN)
    poll.register(control, select.POLLIN)
    while not (events := dict(poll.poll())).get(listener, 0) & select.POLLHUP:
        for run in [each for each in runs if each.ending in events]:
            runs.remove(run)
            poll.unregister(run.ending)
            list(map(os.close, run.fds))
            paused = {thread: each for thread, each in paused.items() if each is not run}
        if control.fileno() in events:
            message, fds, *_ = socket.recv_fds(control, _MOST_BYTES, 5)
            try:
                if len(fds) == 1:
                    _take_memory(runs, int(message), fds[0])
                elif message:
                    runs.append(_Run(message, fds))
                    poll.register(runs[-1].ending, select.POLLIN)
                else:
                    poll.unregister(control)
            except (OSError, ValueError):  # its process has ended
                list(map(os.close, fds))
            # Another child's memory may be next, and its call may be the one that waits.
            continue
        # Without this program the worker could write nothing, so no error may end it.
        with contextlib.suppress(Exception):
            if listener in events:
                _answer(listener, runs, paused)
