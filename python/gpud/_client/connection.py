"""Talks to one worker over its socket: sends calls, shows their output, and passes on Ctrl-C."""

from __future__ import annotations

import codecs
import collections
import contextlib
import fcntl
import os
import pickle
import select
import socket
import struct
import sys
import termios
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TextIO

from gpud._client.handle import Handles
from gpud._system import datagrams, signals
from gpud._system.datagrams import Fd
from gpud._system.errors import Error, HandleReleased, HostMemoryError
from gpud._wire import channel, frames, greeting, payload, submitting
from gpud._wire.frames import Frame
from gpud._wire.payload import Payload
from gpud._wire.spinning import Spinner
from gpud._wire.tray import Tray

if TYPE_CHECKING:
    from concurrent.futures import Future

    from gpud._client.callbacks import Callbacks
    from gpud._remote.proxy import Lease

_NO_BYTES = bytes(4)
#: A Ctrl-C that lands in another thread does not end a wait in the kernel.
_TICK_MS = 100
#: Linux's usual limit. Far more would pass that on descriptors in flight, which is `ulimit -n`.
_QUEUE_BYTES = 208 << 10
_SHOWN = frames.STDOUT, frames.STDERR, frames.NOTICE
_OF_LINKS = frames.WRITE_BACK, frames.REPORT


class HungUp(Exception):
    """The worker has gone. The daemon knows why."""


class OtherRelease(Exception):
    """The worker runs another release of gpud, and has been sent no call."""


class Chain(Protocol):
    """The submitted calls that have not ended: see `chain`."""

    thread: threading.Thread

    def futures(self) -> Sequence[Future[Any]]: ...

    def offer(self, future: Any, request: Any) -> bool: ...

    def make_room(self) -> None: ...

    def wait(self) -> None: ...

    def take(self, frame: Frame) -> None: ...

    def lose(self) -> None: ...


class Connection:
    def __init__(self, sock: socket.socket, is_new: bool) -> None:
        """A worker that is not new may run an older release, which is checked before a call."""
        #: Held by whoever reads the socket: a calling thread, or the one that prints idle output.
        self.lock = threading.RLock()
        self.in_call = False
        #: Whether frames may come that Ctrl-C must not lose between reading and keeping them.
        self.has_links = False
        #: Takes the frames that are neither output nor replies. It must not keep the learner alive.
        self.on_frame: Callable[[Frame], None] = lambda frame: None
        #: Called now and then during a long call. It must not keep the learner alive either.
        self.on_wait: Callable[[], object] = tuple
        #: Housekeeping to run between calls. It returns whether it should run again.
        self.idle_task: Callable[[], bool] | None = None
        self.chain: Chain | None = None
        #: Set by the first submit.
        self.callbacks: Callbacks | None = None
        #: The place in the learner's output up to which that of submitted calls has come here.
        self.output_shown = 0
        #: When its last call ended.
        self.answered_at = float("-inf")
        self._number = 0
        self._released: list[tuple[int, int]] = []
        #: Replies to abandoned calls. The proxies in them must still be released.
        self.unclaimed: list[Frame] = []
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {kind: decoder("replace") for kind in (frames.STDOUT, frames.STDERR)}
        self.token = os.urandom(16)
        #: Whether a call may be made: the socket is open, and its worker knows this client.
        self.is_ready = False
        self._greet(sock, None)
        self.is_ready = is_new

    def _greet(self, sock: socket.socket, leases: dict[int, int] | None) -> None:
        datagrams.wake_for_signals(sock)
        bell, self._bell = map(Fd, os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK))
        hello = greeting.Greeting(self.token, greeting.identify(os.getpid()), leases)
        with contextlib.suppress(OSError):
            body = payload.pack([pickle.dumps(tuple(hello))], [])
            frames.send(sock, frames.HELLO, greeting.VERSION, body, fds=[bell])
        self.sock = sock
        self._tray: Tray | None = None
        readable = select.poll()
        readable.register(sock, select.POLLIN)
        self._spinner = Spinner(readable)

    def reconnect(self, sock: socket.socket, leases: Sequence[Lease]) -> None:
        """Connects to a restored worker, which keeps only the objects of these leases."""
        counts: collections.Counter[int] = collections.Counter()
        for lease in leases:
            counts[lease.key] += lease.count
        self._released.clear()
        self.unclaimed.clear()
        self._greet(sock, dict(counts))

    def await_welcome(self) -> None:
        """Checks the worker's release. A restored worker also says which globals it has kept."""
        self._number += 1
        try:
            self.send(frames.SYNC, self._number)
            answer = self._await(self._number, (frames.SYNC,))
        except HungUp:
            self.close()
            raise
        if answer.body != greeting.ANSWER:
            raise OtherRelease
        self.is_ready = True

    @property
    def is_open(self) -> bool:
        return self.sock.fileno() >= 0

    def call(
        self,
        preludes: list[Payload],
        body: Payload,
        on_second_interrupt: Callable[[], None],
        tray: Tray | None = None,
    ) -> Frame:
        """Sends a call, and returns its reply."""
        with self.lock:
            self._number = number = self._number + 1
            try:
                self.in_call, self.answered_at = True, float("-inf")
                self._send_call(number, preludes, body, tray.unsent if tray else ())
                reply = self._await(number, (frames.RESULT, frames.RAISED), self.on_wait)
                self.answered_at = time.monotonic()
                if tray is not None and reply.kind == frames.RESULT:
                    tray.unsent.clear()
                return reply
            except KeyboardInterrupt:
                if (handled := self._interrupt(number, on_second_interrupt)) is not None:
                    return handled
                raise
            except HungUp:
                self.close()
                raise
            except BaseException:
                # Such as a timeout raised by an alarm. The late reply is known by its number.
                self._send_interrupt(number)
                raise
            finally:
                self.in_call = False

    def tray(self) -> Tray | None:
        """None if the process's limits allow none."""
        if self._tray is None:
            with contextlib.suppress(OSError, HostMemoryError):
                self._tray = Tray.create()
        return self._tray

    @property
    def last_number(self) -> int:
        return self._number

    def next_number(self) -> int:
        self._number += 1
        return self._number

    def has_frames(self, within_ms: int = 0) -> bool:
        """A socket that has been closed counts, since `drain` must deal with that."""
        if not self.is_open:
            return True
        poll = select.poll()
        poll.register(self.sock, select.POLLIN)
        return bool(poll.poll(within_ms))

    def take_frame(self) -> None:
        """Waits for a frame, and deals with it. The caller holds the lock."""
        while not self.has_frames(_TICK_MS):
            pass
        if self.is_open and datagrams.peek(self.sock) == frames.CALLBACK:
            return self.drain(1)
        with signals.interrupts_deferred():
            self.drain(1)

    def widen(self) -> None:
        """Lets the socket hold as many submitted calls as the system allows."""
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _QUEUE_BYTES)

    def cancel(self, number: int) -> None:
        """Stops or withdraws a submitted call. It takes no lock."""
        self._send_interrupt(submitting.CANCEL + number)

    def mark_as_seen(self, number: int) -> None:
        with contextlib.suppress(OSError):
            frames.send(self.sock, frames.SEEN, number, wait=False)

    def release(self, key: int, count: int) -> None:
        """Tells the worker of a dropped proxy. It never blocks, so a finalizer may call it."""
        try:
            frames.send(self.sock, frames.RELEASE, body=struct.pack("<QQ", key, count), wait=False)
        except BlockingIOError:
            self._released.append((key, count))
        except OSError:
            return

    def drain(self, most: int = 64, is_muted: bool = False) -> None:
        """Shows output that has arrived between calls. The caller holds the lock."""
        with contextlib.suppress(BlockingIOError):
            for _ in range(most):
                if not self.is_open or (frame := frames.receive(self.sock, wait=False)) is None:
                    self.close()
                    return None if self.chain is None else self.chain.lose()
                if not (is_muted and frame.kind in _SHOWN):
                    self.deal_with(frame)

    def hang_up(self) -> None:
        """Disconnects from a learner that lives on. The socket's next reader closes it."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.is_ready = False
        self.sock.close()
        self._bell.close()
        self._tray = None

    def send_releases(self) -> None:
        while self._released:
            self.send(frames.RELEASE, 0, struct.pack("<QQ", *self._released.pop()))

    def _send_call(
        self, number: int, preludes: list[Payload], body: Payload, fds: Sequence[Fd]
    ) -> None:
        self.send_releases()
        for prelude in preludes:
            self.send(frames.CONTEXT, 0, prelude)
        self.send(frames.CALL, number, body, 0, fds)
        if isinstance(body, Fd):
            body.close()

    def send(
        self, kind: int, number: int, body: Payload = b"", flags: int = 0, fds: Sequence[Fd] = ()
    ) -> None:
        while not self.try_send(kind, number, body, flags, fds):
            self.make_room()

    def try_send(
        self, kind: int, number: int, body: Payload, flags: int = 0, fds: Sequence[Fd] = ()
    ) -> bool:
        """False if the socket is full."""
        if not self.is_open:
            raise HungUp
        try:
            frames.send(self.sock, kind, number, body, flags, fds, wait=False)
        except BlockingIOError:
            return False
        except (BrokenPipeError, ConnectionResetError):
            # The worker has hung up. Reading will return its last messages, and then the end.
            pass
        return True

    def make_room(self) -> None:
        """Waits to send, and reads meanwhile: the worker may be blocked on writing its output."""
        either = select.poll()
        either.register(self.sock, select.POLLIN | select.POLLOUT)
        either.poll()
        self.drain()
        if not self.is_open:
            raise HungUp

    def _await(
        self, number: int, kinds: tuple[int, ...], waiting: Callable[[], object] = tuple
    ) -> Frame:
        # Several threads that spin would keep taking the GIL from the one that has work.
        may_spin = threading.get_ident() == threading.main_thread().ident
        while True:
            if may_spin:
                self._spinner.begin()
            if self.has_links and datagrams.peek(self.sock, waiting) in _OF_LINKS:
                with signals.interrupts_deferred():
                    self.drain(1)
                continue
            if (frame := frames.receive(self.sock, True, waiting)) is None:
                raise HungUp
            self._spinner.end()
            if frame.number == number and frame.kind in kinds:
                return frame
            self.deal_with(frame)
            waiting()

    def ask_about_loops(self) -> None:
        self._send_interrupt(frames.WHICH_LOOPS)

    def _send_interrupt(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._bell.fileno(), frames.CALL_NUMBER.pack(number))

    def _interrupt(self, number: int, on_second_interrupt: Callable[[], None]) -> Frame | None:
        """Stops the call. Returns its reply only if the user's code handled the interrupt."""
        try:
            self._send_interrupt(number)
            if self._is_unread():
                # The worker is busy for someone else, and will skip this call when it comes to it.
                return None
            # The interrupt may have lost the reply, so wait for a SYNC, which is answered after it.
            self.send(frames.SYNC, number)
            self._await(number, (frames.SYNC,))
        except HungUp:
            self.close()
        except KeyboardInterrupt:
            on_second_interrupt()
            raise
        last = self.unclaimed[-1] if self.unclaimed else None
        if last is not None and last.number == number and last.flags & frames.HANDLED_INTERRUPT:
            return self.unclaimed.pop()
        return None

    def _is_unread(self) -> bool:
        """Whether the worker has yet to read the last frame that was sent."""
        try:
            return fcntl.ioctl(self.sock.fileno(), termios.TIOCOUTQ, _NO_BYTES) != _NO_BYTES
        except (OSError, ValueError):
            return False

    def deal_with(self, frame: Frame) -> None:
        if frame.kind in self._decoders:
            stream = sys.stdout if frame.kind == frames.STDOUT else sys.stderr
            show(stream, self._decoders[frame.kind].decode(frame.data))
        elif frame.kind == frames.NEED_HANDLE:
            with frame.fds[0].into_socket() as asker, contextlib.suppress(BrokenPipeError):
                try:
                    channel.send(asker, "", [Handles().open_handle(frame.data.decode())])
                except HandleReleased as error:
                    channel.send(asker, str(error))
                except Error as error:
                    channel.send(asker, {"failure": str(error)})
        elif frame.kind == frames.CALLBACK:
            # Also for a submitted call, which would wait for ever for a call from inside it.
            was_in_call, self.in_call = self.in_call, self.in_call or self.chain is not None
            try:
                self.on_frame(frame)
            finally:
                self.in_call = was_in_call
        elif frame.kind in (frames.NOTICE, *_OF_LINKS):
            self.on_frame(frame)
        elif frame.kind in (frames.PROGRESS, frames.OUTCOME) and self.chain is not None:
            self.chain.take(frame)
        elif frame.kind == frames.RESULT:
            self.unclaimed.append(frame)


def show(stream: TextIO | None, text: str) -> None:
    if stream is None or not text:
        return
    try:
        stream.write(text)
    except UnicodeEncodeError as error:
        stream.write(text.encode(error.encoding, "replace").decode(error.encoding))
    stream.flush()
