"""Connects to one learner from the client's side, and calls it. Its proxies keep it alive."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from gpud._client import endings, idle_output, ordinals
from gpud._client.annotation import annotate
from gpud._client.connection import Connection, HungUp
from gpud._client.handle import Handles
from gpud._client.lifetime import Lifetime
from gpud._client.parking import Parked, Parking, names_of_devices
from gpud._client.recovery import Recovery
from gpud._client.request import Request
from gpud._client.serving import Server, on_frame, on_wait
from gpud._links.client_side import Sharing
from gpud._mirror.context import Context
from gpud._pickling import failures, pickling
from gpud._remote.edits import Step
from gpud._remote.protocols import ROOT
from gpud._remote.proxy import Lease, Proxy, make_parked_proxy, make_proxy, retype
from gpud._system import datagrams, origins
from gpud._system.errors import Error, TransferError, without_hint
from gpud._system.receipt import Receipt
from gpud._wire import frames
from gpud._wire.frames import Frame
from gpud._wire.payload import Payload
from gpud._wire.tray import Tray


class Learner(Lifetime, Handles):
    def __init__(self, context: Context, op: str, **fields: Any) -> None:
        """Has the daemon "create" a learner, or "attach" to one."""
        super().__init__(context, is_new=op == "create")
        self._proxies: weakref.WeakValueDictionary[int, Proxy] = weakref.WeakValueDictionary()
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        #: Whether the learner was parked when attached to, so its object's type is not known yet.
        self._is_unknown = False
        #: Whether the last call was abandoned, and the worker may have more to say of it.
        self._is_behind = False
        #: Why such a call's changes are not all here. The next call raises it.
        self._owed: Error | None = None
        self._resolving = threading.RLock()
        self.server = Server(self)
        with self._session.exchange(op, **fields) as (facts, fds):
            self.facts, self.id = facts, facts["id"]
            context.side.learner = self.id
            self._parking = Parking(facts, is_connected=bool(fds))
            self.recovery = Recovery(facts, context)
            # No socket means parked or dead. A closed one makes the next call find out which.
            self.connection = Connection(
                fds[0].into_socket() if fds else datagrams.pair()[0], op == "create"
            )
            if not fds:
                self.connection.close()
            self.connection.on_frame = functools.partial(on_frame, weakref.ref(self))
            self._get_tray: Callable[[], Tray | None] | None = self.connection.tray
            self.connection.on_wait = functools.partial(on_wait, weakref.ref(self))
            self._watch_for_drop(is_owned=op == "create" and not facts.get("kept"))
        idle_output.watch(self.connection)
        if self._is_owned:
            self._session.learners.add(self)

    def __del__(self) -> None:
        self._context.side.on_end()
        if self._is_owned and self._finalizer.alive and self.connection.is_open:
            # A worker that is finishing may still log or call back, so live as long as its socket.
            self.connection.on_frame = functools.partial(on_frame, lambda: self)
            self._is_owned = False
            self._context.side.gradients.release_all()
            self._finalizer()

    @property
    def context(self) -> Context:
        return self._context

    @property
    def whereabouts(self) -> str:
        """Where the learner is, for a repr. It neither waits for nor wakes the learner."""
        is_gone = not self.connection.is_open
        if is_gone and self._session.pid == os.getpid():
            with contextlib.suppress(Error):
                self.describe()
        state, was_parked = self.facts["state"], self.facts["parkings"] > self._parking.seen
        if is_gone and not self.has_ended and (state == "parking" or was_parked):
            if state not in ("ready", "busy"):
                return "parked"
        elif is_gone or self.has_ended:
            return "ended"
        return f"on {names_of_devices(self.facts)}"

    def root(self) -> Any:
        """The proxy of the learner's own object, with no waking and no wait for submitted work."""
        if self.connection.is_ready or self._submitted_work() is None:
            with contextlib.suppress(Parked):
                return self.load(self.call_unloaded("root", wake=False))
        self._is_unknown = True
        proxy = self._proxies[ROOT] = make_parked_proxy(self, self.facts["label"])
        return proxy

    def _submitted_work(self) -> str | None:
        """The title of what it is running for a client that need not be there."""
        work = self.facts["state"] in ("busy", "parking") and self.describe()["work"]
        return work["title"] if work and work["submitted"] else None

    def wake(self) -> None:
        self._parking.wake(self)

    def proxies(self) -> list[Proxy]:
        with self._resolving:
            return list(self._proxies.values())

    def park(self, device: str | None = None, with_loss: bool = False) -> Receipt:
        return self._parking.park(self, device, with_loss)

    @property
    def parkings_seen(self) -> int:
        """How often it had been parked when its present worker started."""
        return self._parking.seen

    def leases(self) -> list[Lease]:
        with self._resolving:
            return list(self._leases)

    def call(self, operation: str, *arguments: Any) -> Any:
        self.check_process()
        with self.connection.lock:
            try:
                return self.load(self.call_unloaded(operation, *arguments))
            finally:
                # Only now, since the result may refer to them.
                # A snapshot for recovery may still refer to them, until there is a newer one.
                if self.recovery.is_saved or not self.recovery.is_on:
                    self.server.release_returned()

    def check_not_in_call(self) -> None:
        """The caller holds the connection's lock, so a call under way is this thread's."""
        if self.connection.in_call:
            raise Error(f"{self.title} cannot be called from inside a call to it")

    def read(self, owner: Lease, step: Step, operation: str, *arguments: Any) -> Any:
        value = self.call(operation, *arguments)
        with self.connection.lock:
            self._context.copies.follow(value, owner, (step,))
            if self._context.copies:
                self.tidy_when_idle()
        return value

    def follow_views(self, found: list[Any], *batch: Any) -> None:
        with self.connection.lock:
            if batch:
                self._context.copies.follow_containers(self.connection.release, *batch)
            self._context.copies.follow_views(found)
            if self._context.copies:
                self.tidy_when_idle()

    def tidy_when_idle(self) -> None:
        """Copies and links hold the user's objects, and proxies that keep this learner alive."""
        if self.connection.idle_task is None:
            self.connection.idle_task = functools.partial(_tidy, weakref.ref(self))
            idle_output.watch(self.connection)

    def push(self, names: list[str]) -> None:
        """Gives the learner these globals as they are here."""
        with self.connection.lock:
            self._context.side.pushed = names
            try:
                self.call("root")
            finally:
                self._context.side.pushed = []

    def pull(self, names: list[str], only_data: bool = False) -> None:
        """Makes these globals here as the learner has them."""
        with self.connection.lock:
            self._context.side.pulled = names, only_data
            try:
                self.call("root")
            finally:
                self._context.side.pulled = [], False

    def take_outputs(self, values: dict[str, Any]) -> None:
        """Binds a cell's outputs. For a global that both have, they agree on it from now on."""
        origins.main().update(values)
        followed = self._context.side.globals
        if shared := {name: value for name, value in values.items() if name in followed.agreed}:
            followed.note(shared)
            self.pull(list(shared), only_data=True)

    def call_unloaded(self, operation: str, *arguments: Any, wake: bool = True) -> Payload:
        """Returns a call's pickled reply. Without `wake`, a parked learner raises `Parked`."""
        self.check_process()
        with self.connection.lock:
            self.check_not_in_call()
            if self.connection.chain is not None:
                self.connection.chain.wait()
            if self.has_ended:
                raise self.why_ended()
            if self._is_behind or self._context.side.sent:
                self._catch_up()
            if self._owed is not None and wake:
                owed, self._owed = self._owed, None
                why = f"nothing was sent, because of an interrupted call: {without_hint(owed)}"
                raise type(owed)(why, owed.hint)
            if not self.connection.is_ready:
                if self._is_unknown and (work := self._submitted_work()) is not None:
                    endings.tell_of_waiting(self.title, work)
                self._parking.wake(self, wake)
            if self._is_unknown and operation != "root":
                self.call("root")
            self.recovery.before_request(self.connection)
            follows = self._context.reserve_generators()
            # A signal handler's call must leave the tray to the call that it has cut into.
            get_tray, message = self._get_tray, (operation, *arguments)
            try:
                self._get_tray = None
                request = Request(
                    self._context, self, self.title, follows, *message, get_tray=get_tray
                )
                return self.exchange(request, wake)
            finally:
                self._get_tray = get_tray
                self._context.release_generators(follows)

    def _catch_up(self) -> None:
        """Waits for the end of an abandoned call, whose changes the next must build on."""
        with contextlib.suppress(HungUp):
            self.connection.await_welcome()
        failure = self._context.side.settle(self, self.title, was_answered=False)
        self._owed = self._owed or failure
        self._owed = self._context.patches.settle(self.title) or self._owed
        self._is_behind = False

    def load(self, body: Payload, receiver: Any = None) -> Any:
        side = self._context.side
        try:
            return pickling.load(body, receiver or self, find=side.take_finder())
        except (Error, MemoryError):
            raise
        except Exception as error:
            hint = "return plain data, or make the same modules importable here"
            raise TransferError(f"cannot load the worker's result: {error!r}", hint) from error

    def exchange(self, request: Request, wake: bool = True) -> Payload:
        """Sends a request and returns its reply, still pickled."""
        with self.connection.lock:
            reply, side = None, self._context.side
            self._is_behind, self.connection.has_links = True, side.may_hear
            self.recovery.before_call()
            try:
                reply = self._await_reply(request, wake)
            finally:
                # Also after Ctrl-C, which leaves the caller's objects as far as the call had come.
                is_due = reply is not None or side.inbox
                failure = side.settle(self, self.title, reply is not None) if is_due else None
                failure = self._context.patches.settle(self.title) or failure
                if failure is not None and reply is None:
                    self.owe(failure)
                if reply is None:
                    side.expect_writes()
            self._is_behind = False
            self._context.delivered()
            self.recovery.after_call(self.title)
            if side.sharing is Sharing.LASTING and (side.links.by_id or side.globals):
                self.tidy_when_idle()
        if reply.kind == frames.RESULT:
            if failure is not None:
                failure.result = self.load(reply.body)  # type: ignore[attr-defined]
                raise failure
            return reply.body
        if reply.flags & frames.FATAL:
            if self.recovery.is_on and self.is_built:
                self._parking.await_crash(self, self.revived(reply.body, fatal=False))
            self._settle("wait")
        raise self.raised(reply, failure)

    def raised(self, reply: Frame, failure: Error | None) -> BaseException:
        """Code that handles the call's own error would go on without the call's changes."""
        error = self.revived(reply.body, is_fatal := bool(reply.flags & frames.FATAL))
        if failure is None or is_fatal:
            return error
        if not isinstance(error, Exception):
            self.owe(failure)
            return error
        failure.__cause__ = error
        return failure

    def owe(self, failure: Error) -> None:
        """No error may take the place of Ctrl-C, and there may be no next call to raise it."""
        self._owed = failure
        print(f"gpud: {without_hint(failure)}", file=sys.stderr)

    def _await_reply(self, request: Request, wake: bool) -> Frame:
        while (reply := self._attempt(request)) is None:
            # A worker is parked only between calls, so this call has not begun and can be resent.
            try:
                self._parking.wake(self, wake)
                request.rebuild()
            except BaseException:
                request.abandon()
                raise
        return reply

    def _attempt(self, request: Request) -> Frame | None:
        """Sends the request once. Returns its reply, or None if the worker has hung up."""
        self.server.hold(request.loans)
        try:
            self.server.request = request
            return self.connection.call(
                request.preludes, request.payload, self._give_up, request.tray
            )
        except HungUp:
            return None
        finally:
            self.server.request = self.server.flags = None
            while self.connection.unclaimed:
                with contextlib.suppress(Exception):
                    pickling.load(self.connection.unclaimed.pop().body, self, find=lambda _: None)

    def call_if_idle(self, function: Callable[[Any], Any], key: int) -> Any:
        """For repr and completion, which must neither wait for a busy worker nor fail."""
        connection = self.connection
        if connection.in_call or connection.chain or self.has_ended or not connection.is_ready:
            return None
        try:
            return self.load(self.call_unloaded("apply", key, function, (), {}, wake=False))
        except Exception:
            return None

    def resolve(self, *reference: Any) -> object:
        if len(reference) == 1:
            return self.server.operations.objects.get(reference[0])
        key, type_name, special = reference
        with self._resolving:
            proxy = self._proxies.get(key)
            if proxy is None:
                self._leases.add(lease := Lease(key, self.connection.release))
                proxy = self._proxies[key] = make_proxy(self, lease, type_name, special)
            elif self._is_unknown and key == ROOT:
                retype(proxy, type_name, special)
            self._is_unknown &= key != ROOT
            proxy._gpud_state.lease.count += 1
        return proxy

    def check_alive(self) -> None:
        """Raises why the learner ended, if it has. That explains a failed request best."""
        with contextlib.suppress(Error):
            self.describe()
        if self.has_ended:
            raise self.why_ended() from None
        self.recovery.check(self)

    def revived(self, body: Payload, fatal: bool) -> BaseException:
        error = failures.revive(pickling.load(body, self))
        annotate(error, self.facts)
        ordinals.add_hint(error, self.facts["devices"])
        if fatal:
            print(
                f"gpud: this error ruined the CUDA context, so {self.title} was ended: "
                f"{self.destroy()}. A new learner will work.",
                file=sys.stderr,
            )
        return error


def _tidy(reference: weakref.ref[Learner]) -> bool:
    if (learner := reference()) is None:
        return False
    learner._context.copies.forget_dropped()
    return learner._context.side.tidy() or bool(learner._context.copies)
