"""Holds the worker's state for one client, and calls back to objects that stayed in the client."""

from __future__ import annotations

import functools
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from gpud import _adapters
from gpud._links import messages
from gpud._links.worker_side import WorkerSide
from gpud._mirror import key_names, randomness
from gpud._pickling import diagnosis, failures, pickling
from gpud._pickling.pickling import Pickler
from gpud._pickling.state import state
from gpud._remote.edits import Step
from gpud._remote.operations import Operations
from gpud._remote.proxy import Lease, make_proxy
from gpud._runtime import handles, streams
from gpud._runtime.interrupts import InterruptPipe
from gpud._system import datagrams, grant
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError, Error, HandleReleased
from gpud._wire import channel, frames, greeting
from gpud._wire.payload import Payload

_IF_GONE = "to go on without its client, a learner needs a copy of each such object"


class Caller:
    title = "the client"

    def __init__(self, sock: socket.socket | None) -> None:
        """`sock` is None for a client from a snapshot, which has not reconnected yet."""
        self.sock = sock or _closed_socket()
        self.gpus: int | None = len(grant.gpus())
        self.token: bytes | None = None
        self.process: greeting.Identity | None = None
        self.operations = Operations(state.root, self)
        self.interrupt_pipe: InterruptPipe | None = None
        #: Changes of context that arrived ahead of a call, and are applied when it begins.
        self.changes: list[Payload] = []
        #: The parts of a submitted call that have arrived, and while it loads its handles, by id.
        self.parts: list[frames.Frame] = []
        self.handles: dict[str, Fd] = {}
        self.side = WorkerSide(self.operations.objects)
        self.operations.refer_back = messages.References(self.side.links).install
        self.operations.moving, self.side.about = key_names.with_tags, key_names.members_with_tags
        self.operations.linked = self.side.links.by_id, self.side.number_in_result
        #: The keys of the client's objects whose proxies have been dropped since the last call.
        self.released: list[int] = []
        self._release = functools.partial(_note_release, self.released)
        self._find_link = messages.resolver(self.side.links)
        #: Set while calls draw from the client's random generators.
        self.stream: randomness.Stream | None = None
        self.pid = os.getpid()
        #: The number of its last call, and of the last in a snapshot that it is yet to be told of.
        self.last_call = 0
        self.saved_call: int | None = None
        #: Whether the learner has gone back to a snapshot since this client was last connected.
        self.has_lost_work = False
        #: The modules that it has, and for each of `made_models` whether it knows of a training.
        self.modules: set[str] = set()
        self.models: dict[bytes, bool] = {}

    def may_return(self) -> bool:
        return self.token is not None and not greeting.has_exited(self.process)

    def describe(self) -> dict[str, Any]:
        """This client's state for a snapshot. Pending changes are left out: the client resends."""
        return {
            "token": self.token,
            "process": self.process,
            "home": self.operations.home,
            "objects": self.operations.objects.by_key(),
            "marks": None if self.stream is None else self.stream.marks,
            "last_call": self.last_call,
            "has_lost_work": self.has_lost_work,
            "made_models": (sorted(self.modules), self.models),
        }

    def adopt(self, described: dict[str, Any]) -> None:
        """Restores what `describe` saved, and the "links" that a snapshot adds."""
        self.token, self.process = described["token"], described["process"]
        self.operations.home, self.last_call = described["home"], described.get("last_call", 0)
        self.has_lost_work = described.get("has_lost_work", False)
        modules, models = described.get("made_models", ((), {}))
        self.modules, self.models = set(modules), dict(models)
        self.operations.objects.adopt(described["objects"])
        if described["marks"] is not None:
            self.stream = randomness.Stream()
            self.stream.marks = described["marks"]
        if described.get("links") is not None:
            self.side.home, self.side.process = described["home"], self.process
            self.side.adopt(described["links"])

    def meet(self, home: bytes) -> None:
        """Learns which process this client is."""
        self.operations.home, self.side.process = home, self.process
        self.side.meet(home)

    def load(self, body: Payload) -> Any:
        """Loads a call, or a message ahead of one."""
        with _adapters.outside_blocks():
            return pickling.load(body, self, find=self._find_link)

    def resolve(self, *reference: Any) -> object:
        if len(reference) == 1:
            return self.operations.objects.get(reference[0])
        key, type_name, special = reference
        return make_proxy(self, Lease(key, self._release, 1), type_name, special)

    def open_handle(self, handle_id: str) -> Fd:
        if handle_id in self.handles:
            return Fd(os.dup(self.handles[handle_id].fileno()))
        if memfd := handles.fetch(handle_id):
            return memfd
        with self._ask(frames.NEED_HANDLE, handle_id.encode()) as answer:
            refusal, fds = channel.receive(answer)
        if isinstance(refusal, dict):
            raise DaemonError(refusal["failure"])
        if not fds:
            raise HandleReleased(refusal or f"the client did not send handle {handle_id}")
        return fds[0]

    def call(self, operation: str, *arguments: Any) -> Any:
        """Calls an object that has stayed in the client."""

        def make_pickler() -> Pickler:
            pickler = Pickler()
            pickler.destination = self
            return pickler

        hint = "pass plain data to an object that is in the client"
        # The object draws from the generators where the call has left them, as local code would.
        is_the_call = threading.current_thread() is threading.main_thread()
        stream = self.stream if is_the_call and os.getpid() == self.pid else None
        message = None if stream is None else stream.news(), operation, *arguments
        pickler = diagnosis.pickle_or_explain(
            message, make_pickler, lambda: [("arguments", arguments)], hint
        )
        with self._ask(frames.CALLBACK, pickler.parts.pack()) as answer:
            reply = frames.receive(answer)
            if stream is not None and reply is not None and reply.kind == frames.NOTICE:
                stream.follow(pickling.load(reply.body, self))
                reply = frames.receive(answer)
        if reply is None:
            raise Error("the client did not answer a call to one of its objects", _IF_GONE)
        result = self.load(reply.body)
        if reply.kind == frames.RAISED:
            raise failures.revive(result)
        return result

    def read(self, owner: Lease, step: Step, operation: str, *arguments: Any) -> Any:
        return self.call(operation, *arguments)

    def call_if_idle(self, function: Callable[[Any], Any], key: int) -> Any:
        return self.call("apply", key, function, (), {})

    def _ask(self, kind: int, body: Payload) -> socket.socket:
        """Returns a new socket for the answer, so that an interrupt leaves no stray answer."""
        ours, theirs = datagrams.pair()
        streams.settle()
        try:
            frames.send(self.sock, kind, body=body, fds=[theirs])
        except OSError:
            ours.close()
            raise Error("the client that owns this object has gone", _IF_GONE) from None
        finally:
            theirs.close()
        return ours


def _note_release(released: list[int], key: int, count: int) -> None:
    released.append(key)


def _closed_socket() -> socket.socket:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        return sock
