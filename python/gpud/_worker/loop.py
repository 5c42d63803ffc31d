"""Runs the worker's main loop: one call at a time, on the main thread, from any of its clients."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import select
import signal
import socket
import struct
import time
import traceback
from typing import Any, NoReturn

from gpud import _adapters
from gpud._memory.watch import Watch
from gpud._pickling import failures, pickling
from gpud._pickling.pickling import Pickler
from gpud._pickling.state import state
from gpud._remote.protocols import READS, ROOT
from gpud._runtime import (
    asking,
    bars,
    board,
    cleanup,
    context,
    figures,
    lookups,
    notices,
    outcomes,
    pools,
    streams,
    surroundings,
)
from gpud._runtime.caller import Caller
from gpud._runtime.interrupts import InterruptPipe, Interrupts
from gpud._system import datagrams, overhead
from gpud._system.datagrams import Fd
from gpud._system.out_of_memory import means_too_large
from gpud._wire import channel, faults, frames, greeting, submitting
from gpud._wire.frames import Frame
from gpud._wire.greeting import Greeting
from gpud._wire.job import Job
from gpud._wire.payload import Payload
from gpud._worker import cap, finishing, protection, submitted
from gpud._worker.followed_jobs import Follower

#: Bytes of the activity page, which the daemon shares: what the worker is doing, whether the daemon
#: has made a park final, and whether torch's allocator is capped.
_DOING, _COMMITTED, _CAPPED = 0, 1, 2
#: Set for a parking. Its bits say whether the learner has finalisers, and some that complete files.
_FINALISERS = 7
#: The page's second eight bytes hold the time when the last call ended.
_LAST_CALL = 1
_IDLE, _CALLING, _PARKING, _FINISHING = 0, 1, 2, 3
_HUNG_UP = -1
_NOT_CALLS = (frames.HELLO, frames.RELEASE, frames.SYNC, frames.PART, frames.SEEN, _HUNG_UP)


class Worker:
    def __init__(self, control: socket.socket, activity: Fd) -> None:
        self._control = control
        self._activity = mmap.mmap(activity.fileno(), 0)
        activity.close()
        self._pid = os.getpid()
        self._clients: dict[int, Caller] = {}
        #: The clients of an earlier worker of this learner that have not come back, by token.
        self._absent: dict[bytes | None, Caller] = {}
        self._times = memoryview(self._activity).cast("Q")
        overhead.page = memoryview(self._activity)
        board.install(overhead.page)
        self._mark_idle()
        self._watch = Watch(state.root, self._callers)
        self._protection = protection.Protection(self._callers, self._watch, self._give_up)
        #: The present call's operation, once that has been loaded.
        self._operation: str | None = None
        #: Whether its owner has dropped its last proxy.
        self._is_dropped = False
        self._poll = select.poll()
        self._interrupts = Interrupts()
        pools.install()
        figures.install()
        bars.install()
        lookups.install()
        cleanup.install(when_saved=lambda bits: self._activity.__setitem__(_FINALISERS, bits))
        cap.install(when_capped=lambda: self._activity.__setitem__(_CAPPED, 1))

    def serve(self) -> None:
        """Returns when no one is left who could call: no daemon, and no client."""
        control: int | None = self._control.fileno()
        self._poll.register(self._control, select.POLLIN)
        while control is not None or self._clients:
            for fd, _ in self._poll.poll():
                if fd != control:
                    self._hear(self._clients[fd])
                    continue
                if not self._hear_daemon():
                    self._poll.unregister(fd)
                    control = None
                # A park reads from the clients, so the other events may be stale.
                break

    def _mark_busy(self) -> None:
        board.begin()
        self._activity[_DOING] = _CALLING

    def _mark_idle(self, was_used: bool = True) -> None:
        if was_used:
            self._times[_LAST_CALL] = time.monotonic_ns()
        self._activity[_DOING] = _IDLE

    def _callers(self) -> list[Caller]:
        return [*self._clients.values(), *self._absent.values()]

    def _hear_daemon(self) -> bool:
        order, fds = channel.receive(self._control)
        if order is not None and order["op"] == "connect":
            self._connect(fds[0].into_socket())
        elif order is not None and order["op"] == "job":
            self._run_job(order, fds)
        return order is not None

    def _connect(self, sock: socket.socket) -> None:
        self._clients[sock.fileno()] = Caller(sock)
        self._poll.register(sock, select.POLLIN)

    def _open_job(self, order: dict[str, Any], fds: list[Fd]) -> Job:
        return Job(order, fds)

    def _run_job(self, order: dict[str, Any], fds: list[Fd]) -> None:
        """Runs a job from the daemon. Only workers that get a job import its code."""
        if order["kind"] == "finish":
            self._finish(Job(order, fds))
        if order["kind"] == "wait":
            self._hear_all_but_calls()
            return outcomes.answer_wait(Job(order, fds))
        from gpud import _training

        if order["kind"] == "memory":
            from gpud._memory import questions

            questions.run_job(self._watch, order, fds)
            self._watch.start_afresh()
            return
        if order["kind"] == "trial":
            from gpud._snapshot import trial_worker

            trial_worker.serve(Job(order, fds))
        if order["kind"] in protection.JOBS:
            self._mark_busy()
            self._protection.run_job(Job(order, fds))
            return self._mark_idle()
        if order["kind"] in ("park", "restore"):
            self._protection.check_device()
            self._watch.catch_up()
            self._run_parking_job(order, fds)
            # Memory that a restore or a refused park used must not count toward the next call.
            self._watch.start_afresh()
            return
        self._mark_busy()
        self._watch.before_call()
        try:
            ruin = _training.run_job(state.root, order | {"follower": Follower(order)}, fds)
            if not ruin:
                # Training that has failed or been cancelled has taken steps too.
                self._protection.after_job()
        finally:
            self._watch.after_call()
            self._mark_idle()
        if ruin:
            self._give_up(ruin)

    def _run_parking_job(self, order: dict[str, Any], fds: list[Fd]) -> None:
        from gpud._snapshot import jobs

        with contextlib.closing(self._open_job(order, fds)) as job:
            if job.kind == "restore":
                with overhead.restoring():
                    self._absent = {each.token: each for each in jobs.restore(job)}
                self._mark_idle()
                return
            self._activity[_DOING] = _PARKING
            # An object whose proxy has been dropped must not be in the snapshot.
            self._hear_all_but_calls()
            outcomes.save_output()
            idle_for = (time.monotonic_ns() - self._times[_LAST_CALL]) / 1e9
            with overhead.uncharged():
                if job.request.get("idle_seconds") == 0:
                    # Also if it cannot be parked: a replacement may open the same files next.
                    cleanup.flush_files()
                is_taken = jobs.park(job, self._callers(), idle_for, self._is_wanted)
                if is_taken and self._activity[_COMMITTED]:
                    self._retire()
                # What a refused park has made is in cycles.
                gc.collect()
        self._activity[_DOING] = _IDLE

    def _hear_all_but_calls(self) -> None:
        for fd in list(self._clients):
            while (client := self._clients.get(fd)) and _next_frame(client) in _NOT_CALLS:
                self._hear(client)

    def _finish(self, job: Job) -> NoReturn:
        """Finishes the learner's work, even if the daemon goes, and waits to be ended."""

        def release() -> None:
            state.root.clear()
            for caller in self._callers():
                caller.operations.objects.release_all()

        job.report({})
        self._activity[_DOING] = _FINISHING
        if job.request.get("gives_way"):
            finishing.give_way()
        else:
            for fd in list(self._clients):
                while (client := self._clients.get(fd)) and _next_frame(client) == frames.RELEASE:
                    self._hear(client)
            finishing.finish(release, self._is_dropped)
        self._leave_if_forked(None)
        job.run(lambda: (None, None), faults.describe)
        job.wait()
        os._exit(0)

    def _is_wanted(self) -> bool:
        waiting = map(_next_frame, self._clients.values())
        return any(kind in (frames.CONTEXT, frames.CALL, frames.SUBMIT) for kind in waiting)

    def _retire(self) -> NoReturn:
        """Hangs up on the clients after a park, and waits for the daemon to end this worker."""
        for client in self._clients.values():
            # Closing would not do, since the keeper has the socket too.
            with contextlib.suppress(OSError):
                client.sock.shutdown(socket.SHUT_RDWR)
        while True:
            signal.pause()

    def _give_up(self, ruin: str) -> NoReturn:
        channel.send(self._control, {"op": "ruined", "reason": ruin})
        # The daemon now measures this worker and ends it.
        while channel.receive(self._control)[0] is not None:
            pass
        os._exit(1)

    def _hear(self, client: Caller) -> None:
        frame = frames.receive(client.sock)
        if frame is None:
            self._poll.unregister(client.sock)
            del self._clients[client.sock.fileno()]
            client.sock.close()
            client.side.drop(list(client.side.links.by_number))
            if client.sock is notices.listener:
                notices.listener = None
        elif frame.kind == frames.SYNC:
            if client.changes and client.interrupt_pipe is not None:
                # The client gave up before it had sent their call, and must hear that they count.
                with contextlib.suppress(Exception):
                    _catch_up(client)
                _report_links(client, "root")
            notices.reply(client.sock, frames.SYNC, frame.number, greeting.ANSWER)
        elif frame.kind == frames.HELLO and frame.number == greeting.VERSION:
            self._greet(client, frame)
        elif client.interrupt_pipe is None:
            # This client is of another release, so refuse its calls and load nothing that it sends.
            if frame.kind == frames.CALL:
                notices.reply(client.sock, frames.RAISED, frame.number, greeting.refusal())
        elif frame.kind == frames.CALL:
            self._answer(client, frame)
        elif frame.kind == frames.RELEASE:
            for key, count in struct.iter_unpack("<QQ", frame.data):
                client.operations.objects.release(key, count)
                self._is_dropped |= key == ROOT
        elif frame.kind == frames.CONTEXT:
            client.changes.append(frame.body)
        elif frame.kind == frames.PART:
            client.parts.append(frame)
        elif frame.kind == frames.SUBMIT:
            call = submitted.take(client, frame, None)
            while call is not None:
                call = self._answer_submitted(client, call)
        elif frame.kind == frames.SEEN:
            outcomes.mark_as_seen(submitting.call_id(client.token, frame.number))

    def _greet(self, client: Caller, frame: Frame) -> None:
        hello = Greeting(*pickling.load(frame.body, client))
        if (known := self._absent.pop(hello.token, None)) is not None:
            known.sock = client.sock
            client = self._clients[known.sock.fileno()] = known
        client.token, client.process = hello.token, hello.process
        client.interrupt_pipe = InterruptPipe(frame.fds[0])
        if hello.leases is not None:
            client.operations.objects.recount(hello.leases)
            kept = *client.side.kept(), client.side.own(), client.last_call
            notices.reply(client.sock, frames.NOTICE, 0, Pickler().pickle(("kept", kept)).pack())

    def _begin_call(self, client: Caller, number: int) -> None:
        self._mark_busy()
        if client.sock is not notices.listener:
            notices.listener = client.sock
            streams.redirect(client.sock)
        if client.saved_call is not None:
            notices.send("saved", client.saved_call)
        asking.caller, client.last_call, client.saved_call = client, number, None
        self._watch.before_call()

    def _answer_submitted(self, client: Caller, call: submitted.Call) -> submitted.Call | None:
        """Returns the call that is queued behind it, which goes before anything else."""
        self._begin_call(client, call.number)
        try:
            try:
                call.run(self._interrupts, _catch_up)
            finally:
                self._interrupts.call = None
        except BaseException as error:
            self._leave_if_forked(error)
            self._watch.explain(error)
            call.fail(error)
        self._leave_if_forked(None)
        self._watch.after_call()
        _report_effects(client, has_raised=False)
        if ruin := call.failure and _recover(call.failure):
            call.reply(is_last=False, is_fatal=True)
            self._give_up(ruin)
        call.keep_outcome()
        self._protection.after_submitted_call()
        call.end()
        while (kind := _next_frame(client)) in (frames.PART, frames.RELEASE, frames.SEEN):
            self._hear(client)
        frame = frames.receive(client.sock) if kind == frames.SUBMIT else None
        following = None if frame is None else submitted.take(client, frame, call)
        if following is None:
            if not call.is_forsaken():
                _report_links(client, "apply")
            self._mark_idle()
        call.reply(is_last=following is None, is_fatal=False)
        return following

    def _answer(self, client: Caller, frame: Frame) -> None:
        self._begin_call(client, frame.number)
        kind, flags, ruin = frames.RESULT, 0, None
        brings_changes = bool(client.changes)
        try:
            try:
                body = self._run(client, frame)
            finally:
                self._interrupts.call = None
            if self._interrupts.delivered:
                flags = frames.HANDLED_INTERRUPT
        except BaseException as error:
            self._leave_if_forked(error)
            self._watch.explain(error)
            kind, failure = frames.RAISED, failures.describe(error)
            body = Pickler().pickle(failure).pack()
            failures.drop_frames(error)
        self._leave_if_forked(None)
        _report_links(client, self._operation or "root")
        self._watch.after_call()
        _report_effects(client, kind == frames.RAISED)
        if kind == frames.RAISED:
            ruin = _recover(failure)
            flags = frames.FATAL if ruin else 0
        if state.root and not ruin:
            has_acted = brings_changes or self._operation not in READS
            if refusal := self._protection.after_call(has_acted, self._operation == "create"):
                kind, body = frames.RAISED, Pickler().pickle(failures.describe(refusal)).pack()
        self._mark_idle()
        notices.reply(client.sock, kind, frame.number, body, flags)
        if ruin:
            self._give_up(ruin)

    def _run(self, client: Caller, frame: Frame) -> Payload:
        assert client.interrupt_pipe is not None
        self._operation = None
        surroundings.enter(client)
        _catch_up(client)
        self._interrupts.begin(client.interrupt_pipe, frame.number)
        figures.catch_up()
        operation, *arguments = client.load(frame.body)
        self._operation = operation
        board.name_call(operation, arguments)
        if operation not in READS:
            client.side.check()
        payload: Payload = getattr(client.operations, operation)(*arguments)
        figures.hand_over()
        return payload

    def _leave_if_forked(self, error: BaseException | None) -> None:
        """Exits in a child that the user's code forked, which must not go on to answer calls."""
        if os.getpid() == self._pid:
            return
        if isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        if error is not None:
            traceback.print_exception(error)
        os._exit(int(error is not None))


def _next_frame(client: Caller) -> int | None:
    """The kind of the frame that is waiting, if one is."""
    try:
        waiting = client.sock.recv(1, socket.MSG_PEEK | datagrams.DONTWAIT)
    except ConnectionResetError:
        # A client that exits with unread output causes one reset, before its own last frames.
        return _next_frame(client)
    except OSError:
        return None
    return waiting[0] if waiting else _HUNG_UP


def _catch_up(client: Caller) -> None:
    """Applies every change that came with a call, even after one has failed."""
    errors = []
    while client.changes:
        try:
            context.apply(client.load(client.changes.pop(0)), client)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _report_links(client: Caller, operation: str) -> None:
    """Sends the client what the call has changed in its objects."""
    payload, report = client.side.after_call(operation, client.operations.pickler)
    if payload is not None:
        notices.reply(client.sock, frames.WRITE_BACK, 0, payload)
    if report is not None:
        notices.reply(client.sock, frames.REPORT, 0, Pickler().pickle(report).pack())


def _report_effects(client: Caller, has_raised: bool) -> None:
    """Tells the client what a call did besides its result. A failure here is only printed."""
    try:
        if released := client.released[:]:
            del client.released[: len(released)]
            notices.send("released", released)
        if views := client.operations.objects.views.news():
            notices.send("views", views)
        try:
            if has_raised:
                figures.hand_over()
        finally:
            asking.caller = None
        for action in cleanup.after_call:
            action()
        if client.stream is not None and (states := client.stream.news()):
            notices.send("random", states)
    except Exception:
        traceback.print_exc()


def _recover(failure: failures.Failure) -> str | None:
    """Frees what a failed call held. Returns the error that ruined the device, if any."""
    if (ruin := _adapters.ruin(link.message for link in reversed(failure.chain))) is not None:
        return ruin
    if any(means_too_large(f"{link.type_name}: {link.message}") for link in failure.chain):
        _adapters.free_memory()
    return None
