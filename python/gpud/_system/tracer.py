"""A program that follows a process with ptrace, and has `system_calls` judge what it does.

It leaves no trace once it has ended, while Landlock and seccomp bind a process for good. It is a
process of its own, since native code may hold the GIL. If the run leaves late threads, it lets go
of all others, and ends with the last of them.

Binding only a thread of the import's own would break what the import ties to its thread, such as an
SQLite connection.
"""

from __future__ import annotations

import ctypes
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpud._system.waking import Waking

if __package__:
    from gpud._system import system_calls
else:
    import system_calls  # type: ignore[import-not-found,no-redef]

_CONT, _SYSCALL, _SETOPTIONS, _GETREGSET, _SETREGSET = 7, 24, 0x4200, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _LISTEN, _DETACH = 0x4206, 0x4207, 0x4208, 17
_ALONE, _THREADS, _THREADS_AND_CHILDREN = 0b1, 0b1001, 0b1111
_GETEVENTMSG, _BIRTHS = 0x4201, (1, 2, 3)
_ALL, _EVENT_STOP, _SIGTRAP = 0x40000000, 128, 5
_MAP_PRIVATE, _MAP_NORESERVE = 2, 0x4000
_IS_ARM = system_calls.IS_ARM
#: Which registers hold a call's arguments, its number and its result.
_ARGUMENTS, _NUMBER, _RESULT = (range(6), 8, 0) if _IS_ARM else ((14, 13, 12, 7, 9, 8), 15, 10)
_SHUTDOWN, _SHUT_RDWR = 210 if _IS_ARM else 48, 2
_EPERM, _EPIPE, _ENOSYS = 1, 32, 38
_ARM_SYSTEM_CALL, _TGKILL = 0x404, 131 if _IS_ARM else 234
_ptrace = ctypes.CDLL(None).ptrace
_ptrace.argtypes = [ctypes.c_long] * 4


class _Thread(system_calls.Call):
    """A thread that is followed, and the call that it is at."""

    def __init__(self, watch: system_calls.Watch, thread: int) -> None:
        super().__init__(watch, thread, ())
        self.is_followed = False
        #: Whether it is to be followed from its next stop on, since it can be changed only then.
        self.wish: bool | None = None
        self._registers = (ctypes.c_long * 34)()
        self._vector = (ctypes.c_long * 2)(ctypes.addressof(self._registers), 34 * 8)
        #: The arguments that were changed for this call. The file that it maps.
        self._changed: list[int] = []
        self._mapped: str | None = None
        self._is_hanging_up = False
        self._number = -1
        #: For a late thread that may be asked to do the worker's work.
        self.waking: Waking | None = None

    def follow(self, is_followed: bool) -> None:
        self.is_followed, self.wish = is_followed, None
        # What it starts for the worker is not followed.
        is_the_runs = is_followed and not (self.waking and self.waking.is_asked)
        others = _ALONE if self.watch.is_late else _THREADS
        _ptrace(_SETOPTIONS, self.thread, 0, _THREADS_AND_CHILDREN if is_the_runs else others)

    def rouse(self, thread: int) -> None:
        if (other := _threads.get(thread)) is not None:
            other.wish = True
            other.is_followed or _ptrace(_INTERRUPT, thread, 0, 0)
            if other.waking:
                other.waking.hear(None)

    def _stay(self) -> None:
        import waking  # type: ignore[import-not-found]

        (watch := self.watch).stay()
        watch.libraries = waking.Libraries(watch.process)
        watch.foreign.intersection_update(_threads)
        for number, thread in _threads.items():
            if number in watch.foreign:
                _ptrace(_INTERRUPT, number, 0, 0)
            elif number in watch.resting:
                thread.wish = False
            else:
                self.rouse(number)
            if number not in watch.pythons:
                thread.waking = known = waking.Waking(number, watch.addresses)
                known.enter(thread._number, thread.arguments or (0,) * 6)

    @property
    def is_in_a_changed_call(self) -> bool:
        return bool(self._changed)

    def at_call(self) -> None:
        registers = self._registers
        _ptrace(_GETREGSET, self.thread, 1, ctypes.addressof(self._vector))
        is_entry = registers[7] == 0 if _IS_ARM else registers[_RESULT] == -_ENOSYS
        if self._changed:
            if self._mapped is not None:
                self.tell(system_calls.MAPPED, f"{registers[_RESULT]} {self._mapped}")
            for at in self._changed:
                if _ARGUMENTS[at] != _RESULT:
                    self._set(_ARGUMENTS[at], self.arguments[at])
            if self._is_hanging_up:
                self._set(_RESULT, -_EPIPE)
            elif self.watch.is_late and self._mapped is None:
                self._set(_RESULT, -_EPERM)
            self._changed, self._mapped, self._is_hanging_up = [], None, False
        elif is_entry:
            self._number = registers[_NUMBER]
            self.arguments = [registers[each] for each in _ARGUMENTS]
            if self._number in system_calls.CALLS and not (self.waking and self.waking.is_asked):
                self._stir()
                self.judge(self._number)
            if self.waking:
                self.waking.enter(self._number, self.arguments)
        elif self.waking:
            was_asked = self.waking.is_asked
            self.waking.leave(registers[_RESULT])
            if self.waking.is_asked != was_asked:
                self.follow(True)
            if self.waking.is_asked and self.watch.libraries:
                self.watch.libraries.note_asked(self.thread)

    def _stir(self) -> None:
        """Tells the others whom this call may wake."""
        if libraries := self.watch.libraries:
            import waking

            others = [e.waking for e in _threads.values() if e.waking and e is not self]
            known = self.watch.addresses
            if name := waking.stir(self.thread, self._number, self.arguments, known, others):
                libraries.note_stir(self.thread, name, others)

    def close(self) -> None:
        word = self.integer(0)
        if self.watch.is_late:
            if word == system_calls.LET_GO:
                self.follow(False)
        elif word == system_calls.END:
            os._exit(0)
        elif word == system_calls.PAUSE:
            self.follow(False)
        elif word == system_calls.STAY:
            self._stay()

    def fail(self, at: int) -> None:
        """The kernel refuses -1 both as a descriptor and as an address."""
        self._change(at, -1)

    def hang_up(self, at: int) -> None:
        """Turns the call into `shutdown`."""
        self._change(0, self.arguments[at])
        self._change(1, _SHUT_RDWR)
        self._is_hanging_up = True
        if _IS_ARM:
            number = ctypes.c_int(_SHUTDOWN)
            vector = (ctypes.c_long * 2)(ctypes.addressof(number), 4)
            _ptrace(_SETREGSET, self.thread, _ARM_SYSTEM_CALL, ctypes.addressof(vector))
        else:
            self._set(_NUMBER, _SHUTDOWN)

    def interrupt(self) -> None:
        process = self.watch.process
        ctypes.CDLL(None).syscall(_TGKILL, process, self.watch.first, system_calls.RESUME)

    def map_privately(self, path: str) -> None:
        self._mapped = path
        self._change(3, self.integer(3) & ~system_calls.MAP_SHARED | _MAP_PRIVATE | _MAP_NORESERVE)

    def _change(self, at: int, value: int) -> None:
        self._changed.append(at)
        self._set(_ARGUMENTS[at], value)

    def _set(self, register: int, value: int) -> None:
        self._registers[register] = value
        _ptrace(_SETREGSET, self.thread, 1, ctypes.addressof(self._vector))


_threads: dict[int, _Thread] = {}


def _note_birth(parent: _Thread) -> None:
    """The parent may end before its child first stops, and the tracer must not end with it."""
    _ptrace(_GETEVENTMSG, parent.thread, 0, ctypes.addressof(child := ctypes.c_ulong()))
    if child.value not in _threads and os.path.exists(f"/proc/{child.value}"):
        _threads[child.value] = _Thread(parent.watch, child.value)
        _threads[child.value].wish = True


def _is_needed(watch: system_calls.Watch) -> bool:
    if not watch.is_late:
        return watch.first in _threads
    followed = (e.is_followed if e.wish is None else e.wish for e in _threads.values())
    return not _threads.keys() <= watch.resting.keys() or any(followed)


def _can_read(process: int) -> bool:
    try:
        os.close(os.open(f"/proc/{process}/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def main() -> None:
    # Descriptor 0 is closed once it may begin, and 1 once it has. 3 has news, and 4 the report.
    os.read(0, 1)
    watch = system_calls.Watch(sys.argv[1:], 3, 4)
    if not _can_read(watch.process) or _ptrace(_SEIZE, watch.first, 0, _THREADS):
        return
    for each in watch.asleep:
        _ptrace(_SEIZE, each, 0, _THREADS) or _ptrace(_INTERRUPT, each, 0, 0)
    _threads[watch.first] = _Thread(watch, watch.first)
    os.write(1, b"!")
    while _is_needed(watch):
        number, status = os.waitpid(-1, _ALL)
        if not os.WIFSTOPPED(status):
            _threads.pop(number, None)
            watch.resting.pop(number, None)
            if watch.libraries:
                watch.libraries.forget(number)
            continue
        if (thread := _threads.get(number)) is None:
            thread = _threads[number] = _Thread(watch, number)
            thread.follow(True)
        elif thread.wish is not None:
            thread.follow(thread.wish)
        signal, event, passed_on = os.WSTOPSIG(status), status >> 16, 0
        if event in _BIRTHS:
            _note_birth(thread)
        elif signal == _SIGTRAP | 0x80:
            thread.at_call()
        elif event == _EVENT_STOP and signal != _SIGTRAP:
            _ptrace(_LISTEN, number, 0, 0)
            continue
        elif signal == system_calls.RESUME and not thread.is_followed:
            watch.take_news()
            thread.follow(True)
        elif not event:
            passed_on = signal
        if watch.is_late and number in watch.foreign and not thread.is_in_a_changed_call:
            _ptrace(_DETACH, number, 0, passed_on)
            watch.foreign.remove(_threads.pop(number).thread)
        else:
            _ptrace(_SYSCALL if thread.is_followed else _CONT, number, 0, passed_on)
