"""Keeps this process's session with the daemon, through a `gpud bridge` child process."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from gpud._client import endings, idle_output, queueing
from gpud._client.binary import REINSTALL, find_binary
from gpud._runtime import wishes
from gpud._system import datagrams
from gpud._system.datagrams import Fd
from gpud._system.errors import (
    DaemonError,
    Error,
    HostMemoryError,
    InvalidRequest,
    LearnerDestroyed,
    NotAdmitted,
    PermissionDenied,
    TransferError,
)
from gpud._version import PROTOCOL
from gpud._wire import channel, waiting


class NotFound(DaemonError):
    """The daemon does not know the learner or handle."""


#: The error class for a fault: by its reason, or if it has none by its gRPC status code.
_ERRORS: dict[str | int, type[Error]] = {
    "not admitted": NotAdmitted,
    "host memory": HostMemoryError,
    "storage full": HostMemoryError,
    "not picklable": TransferError,
    3: InvalidRequest,
    5: NotFound,
    7: PermissionDenied,
    8: NotAdmitted,
}
#: The requests that make something in this session.
_MAKE = ("create", "store")


class Session:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self._id: str | None = None
        self._lock = threading.RLock()
        self._bridge: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        #: One for each request in flight.
        self._users: set[object] = set()
        #: Requests from `notify` that could not be sent. The next bridge gets them.
        self._unsent: list[dict[str, object]] = []
        #: The learners that end with it.
        self.learners: weakref.WeakSet[Any] = weakref.WeakSet()

    def ask(self, op: str, **fields: Any) -> Any:
        with self.exchange(op, **fields) as (answer, _):
            return answer

    def all_learners(self) -> list[dict[str, Any]]:
        """The daemon's description of every learner on the machine, oldest first."""
        return list(self.ask("status")["learners"])

    def owns(self, learner: dict[str, Any]) -> bool:
        """Whether a learner ends with this session."""
        return learner["session"] == self._id and not learner["kept"]

    def named_learners(self) -> list[str]:
        """The names of those that end with it. No variable holds one that `%%gpud` has made."""
        found = self.all_learners() if self._id is not None else []
        return [e["name"] for e in found if e["name"] and e["end"] is None and self.owns(e)]

    @contextlib.contextmanager
    def exchange(
        self,
        op: str,
        attachment: Fd | None = None,
        ticket: queueing.Ticket | None = None,
        **fields: object,
    ) -> Iterator[tuple[Any, list[Fd]]]:
        """Yields the answer. What the request made is undone unless the block completes."""
        ours, theirs = datagrams.pair()
        with ours, self._using():
            datagrams.wake_for_signals(ours)
            self._send({"op": op, **fields}, [theirs, attachment] if attachment else [theirs])
            theirs.close()
            if ticket is not None:
                ticket.issue(ours)
            answer, fds = waiting.receive_answer(ours)
            if answer is None and ticket is not None and ticket.is_withdrawn:
                raise LearnerDestroyed("the task was cancelled before its worker had started")
            if answer is None or "Err" in answer:
                raise error_of(answer and answer["Err"])
            # A learner that has been looked up by its id may be of another session.
            if isinstance(answer["Ok"], dict) and (op in _MAKE or answer["Ok"].get("kept")):
                self._id = answer["Ok"].get("session", self._id)
            yield answer["Ok"], fds
            with contextlib.suppress(OSError):
                channel.send(ours, "kept")

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        user = object()
        self._users.add(user)
        try:
            yield
        except Error:
            # Drop an unused bridge, so that the next request sees a corrected GPUD_SOCKET.
            with self._lock:
                if self._id is None and self._users == {user}:
                    self._dismiss()
            raise
        finally:
            self._users.discard(user)

    def notify(self, op: str, id: str, **fields: object) -> None:
        """Sends a request that has no answer. It takes no lock, so a finalizer may call it."""
        if self.pid != os.getpid() or self._bridge is None:
            return
        request = {"op": op, "id": id, **fields}
        try:
            channel.send(self._bridge[1], request)
        except OSError:
            self._unsent.append(request)

    def _send(self, message: object, fds: list[Fd]) -> None:
        with self._lock:
            if self._bridge is not None:
                with contextlib.suppress(BrokenPipeError, ConnectionError):
                    return channel.send(self._bridge[1], message, fds)
                self._dismiss()
            self._bridge = self._start_bridge()
            while self._unsent:
                channel.send(self._bridge[1], self._unsent.pop())
            channel.send(self._bridge[1], message, fds)

    def _start_bridge(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        command = [find_binary(), "bridge", "--protocol", str(PROTOCOL), "--label", _label()]
        ours, theirs = datagrams.pair()
        try:
            # In a session of its own, so that Ctrl-C in the terminal does not reach it.
            bridge = subprocess.Popen(
                command + (["--resume", self._id] if self._id else []),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            ours.close()
            hint = f"{REINSTALL}, and check GPUD_BINARY if it is set"
            raise DaemonError(f"cannot run {command[0]}: {error.strerror}", hint) from None
        finally:
            theirs.close()
        if (
            multiprocessing := sys.modules.get("multiprocessing")
        ) and multiprocessing.parent_process():
            # Its children exit without running `atexit` hooks.
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)
        return bridge, ours

    def _dismiss(self) -> None:
        if self._bridge is not None:
            (bridge, sock), self._bridge = self._bridge, None
            sock.close()
            bridge.kill()
            bridge.wait()

    def join_threads(self) -> None:
        """Waits for its learners' threads. Python does so for its own before any exit hook."""
        try:
            for learner in list(self.learners):
                learner.join_threads()
        except KeyboardInterrupt:
            # The learners end at once with the bridge.
            self._id = None
            self._dismiss()
            raise

    def close(self) -> None:
        """Lets its learners finish and waits for their memory, so the next program has it."""
        with contextlib.suppress(Error, OSError):
            if self._id is not None or self._bridge is not None:
                ended = self.ask("close")
                idle_output.show_all()
                for facts in ended or ():
                    endings.tell_of_unfinished(facts)
        self._dismiss()

    def abandon(self) -> None:
        """Drops the bridge in a forked child, which must not use or end its parent's session."""
        if self._bridge is not None:
            self._bridge[0].returncode = 0
            self._bridge[1].close()


def error_of(fault: dict[str, Any] | None) -> Error:
    """The error for the daemon's fault, or for the lack of any answer."""
    if fault is None:
        return DaemonError("gpud's helper process ended during a request", "try again")
    reason = fault.get("reason")
    return _ERRORS.get(reason or fault["code"], DaemonError)(
        fault["message"], fault["hint"], reason
    )


def _label() -> str:
    program = os.environ.get("JPY_SESSION_NAME") or next(iter(sys.argv), "")
    name = os.path.basename(program).encode(errors="replace").decode()
    return "python" if name in ("", "-", "-c") else name


_current = Session()


def current() -> Session:
    return _current


def _after_fork() -> None:
    global _current
    _current.abandon()
    _current = Session()


os.register_at_fork(after_in_child=_after_fork)
wishes.named_learners = lambda: _current.named_learners()
atexit.register(lambda: _current.close())
# The hook that is registered last runs first, so register this one as the exit begins.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(  # type: ignore[attr-defined]
        atexit.register, lambda: _current.join_threads()
    )
