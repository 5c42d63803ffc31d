"""Asks the daemon through a `gpud bridge` child, and never waits for the answer."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from gpud._client.binary import find_binary
from gpud._system import datagrams, origins
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError
from gpud._version import PROTOCOL
from gpud._wire import channel

from gpud_kernel.loop import Loop

#: Given the daemon's answer or its fault, and the descriptors that came with it.
Then = Callable[[Any, dict[str, Any] | None, list[Fd]], None]

#: What the fork server imports, if it is installed. GPUD_PRELOAD replaces the libraries.
_KERNEL, _LIBRARIES = "gpud._worker.kernel.worker", "numpy,torch"


def label() -> str:
    name = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
    return "".join(filter(str.isprintable, name)).strip()[:100] or "notebook"


def directory() -> str:
    """The folder that Jupyter started this in, or the home folder if that has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.path.expanduser("~")


def interpreter() -> dict[str, object]:
    """The `Python` message of a request for a learner."""
    # Without the notebook's folder, which IPython adds, one fork server serves every notebook.
    path = [each for each in sys.path if each != directory() or origins.is_library(each)]
    libraries = os.environ.get("GPUD_PRELOAD", _LIBRARIES).replace(",", " ").split()
    installed = [each for each in libraries if importlib.util.find_spec(each.partition(".")[0])]
    return {
        "executable": os.path.abspath(sys.executable),
        "flags": subprocess._args_from_interpreter_flags(),  # type: ignore[attr-defined]
        "library_path": path,
        "path": path,
        "preload": [_KERNEL, *installed],
    }


class Question:
    """A request whose answer has not come. Closing its socket cancels it."""

    def __init__(self, loop: Loop, sock: socket.socket, then: Then) -> None:
        self._loop, self._sock, self._then = loop, sock, then
        self.on_wait: Callable[[str], None] = lambda line: None
        loop.watch(sock.fileno(), self._hear)

    def cancel(self) -> None:
        self._loop.forget(self._sock.fileno())
        self._sock.close()

    def _hear(self) -> None:
        answer, fds = channel.receive(self._sock)
        if answer is None:
            answer = {"Err": {"message": "gpud's helper process has ended", "hint": "try again"}}
        if "Waiting" in answer:
            return self.on_wait(answer["Waiting"])
        with contextlib.suppress(OSError):
            channel.send(self._sock, "kept")
        self.cancel()
        self._then(answer.get("Ok"), answer.get("Err"), fds)


class Daemon:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._bridge: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        #: The session, for a second bridge to resume.
        self.session: str | None = None

    def ask(self, then: Then, op: str, **fields: object) -> Question:
        ours, theirs = datagrams.pair()
        try:
            channel.send(self._connected(), {"op": op, **fields}, [theirs])
        except (OSError, DaemonError) as error:
            with theirs.into_socket() as own:
                channel.send(own, {"Err": {"message": str(error), "hint": ""}})
        return Question(self._loop, ours, then)

    def _connected(self) -> socket.socket:
        if self._bridge is None or self._bridge[0].poll() is not None:
            command = [find_binary(), "bridge", "--protocol", str(PROTOCOL), "--label", label()]
            ours, theirs = datagrams.pair()
            # In a session of its own, so that a signal to the kernel's group does not reach it.
            bridge = subprocess.Popen(
                command + (["--resume", self.session] if self.session else []),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._bridge = bridge, ours
        return self._bridge[1]
