"""Runs the worker's main loop: one call at a time, on the main thread, from any of its clients."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket
import struct
from typing import Any, NoReturn

from gpud._memory.watch import Watch
from gpud._pickling import pickling
from gpud._pickling.pickling import Pickler
from gpud._pickling.state import state
from gpud._remote.protocols import ROOT
from gpud._runtime import (
    bars,
    cleanup,
    figures,
    lookups,
    notices,
    outcomes,
    pools,
)
from gpud._runtime.caller import Caller
from gpud._runtime.interrupts import InterruptPipe
from gpud._system import overhead
from gpud._system.datagrams import Fd
from gpud._wire import channel, faults, frames, greeting, submitting
from gpud._wire.frames import Frame
from gpud._wire.greeting import Greeting
from gpud._wire.job import Job
from gpud._wire.spinning import Spinner
from gpud._worker import buffers, cap, finishing, protection
from gpud._worker.activity import Activity
from gpud._worker.calls import HUNG_UP, Calls, apply_left_changes, next_frame
from gpud._worker.followed_jobs import Follower

_NOT_CALLS = (frames.HELLO, frames.RELEASE, frames.SYNC, frames.PART, frames.SEEN, HUNG_UP)


class Worker:
    def __init__(self, control: socket.socket, activity: Fd) -> None:
        self._control = control
        self._activity = Activity(activity)
        self._clients: dict[int, Caller] = {}
        #: The clients of an earlier worker of this learner that have not come back, by token.
        self._absent: dict[bytes | None, Caller] = {}
        self._watch = Watch(state.root, self._callers)
        self._protection = protection.Protection(self._callers, self._watch, self._give_up)
        #: Whether its owner has dropped its last proxy.
        self._is_dropped = False
        self._poll = select.poll()
        self._buffers = buffers.Buffers()
        self._calls = Calls(self._activity, self._watch, self._protection, self._give_up)
        pools.install()
        figures.install()
        bars.install()
        lookups.install()
        cleanup.install(when_saved=self._activity.show_finalisers)
        cap.install(when_capped=self._activity.show_cap)

    def serve(self) -> None:
        """Returns when no one is left who could call: no daemon, and no client."""
        control: int | None = self._control.fileno()
        self._poll.register(self._control, select.POLLIN)
        spinner = Spinner(self._poll)
        while control is not None or self._clients:
            events = spinner.begin() or self._poll.poll(buffers.IDLE_MS) or self._rest()
            spinner.end()
            for fd, _ in events:
                if fd != control:
                    self._hear(self._clients[fd])
                    continue
                if not self._hear_daemon():
                    self._poll.unregister(fd)
                    control = None
                # A park reads from the clients, so the other events may be stale.
                break

    def _rest(self) -> list[tuple[int, int]]:
        self._buffers.flush()
        return self._poll.poll()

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
            self._activity.mark_busy()
            self._protection.run_job(Job(order, fds))
            return self._activity.mark_idle()
        if order["kind"] in ("park", "restore"):
            self._protection.check_device()
            self._watch.catch_up()
            self._run_parking_job(order, fds)
            # Memory that a restore or a refused park used must not count toward the next call.
            self._watch.start_afresh()
            return
        self._activity.mark_busy()
        self._watch.before_call()
        try:
            ruin = _training.run_job(state.root, order | {"follower": Follower(order)}, fds)
            if not ruin:
                # Training that has failed or been cancelled has taken steps too.
                self._protection.after_job()
        finally:
            self._watch.after_call()
            self._activity.mark_idle()
        if ruin:
            self._give_up(ruin)

    def _run_parking_job(self, order: dict[str, Any], fds: list[Fd]) -> None:
        from gpud._snapshot import bare_descriptors, jobs

        with contextlib.closing(self._open_job(order, fds)) as job:
            if job.kind == "restore":
                with overhead.restoring():
                    self._absent = {each.token: each for each in jobs.restore(job)}
                job.close()
                bare_descriptors.reserve_the_rest()
                self._activity.mark_idle()
                return
            self._activity.mark_parking()
            # An object whose proxy has been dropped must not be in the snapshot.
            self._hear_all_but_calls()
            outcomes.save_output()
            idle_for = self._activity.idle_seconds()
            with overhead.uncharged():
                if job.request.get("idle_seconds") == 0:
                    # Also if it cannot be parked: a replacement may open the same files next.
                    cleanup.flush_files()
                is_taken = jobs.park(job, self._callers(), idle_for, self._is_wanted)
                if is_taken and self._activity.is_parking_final():
                    self._retire()
                # What a refused park has made is in cycles.
                gc.collect()
        self._activity.mark_idle(was_used=False)

    def _hear_all_but_calls(self) -> None:
        for fd in list(self._clients):
            while (client := self._clients.get(fd)) and next_frame(client) in _NOT_CALLS:
                self._hear(client)

    def _finish(self, job: Job) -> NoReturn:
        """Finishes the learner's work, even if the daemon goes, and waits to be ended."""

        def release() -> None:
            state.root.clear()
            for caller in self._callers():
                caller.operations.objects.release_all()

        job.report({})
        self._activity.mark_finishing()
        if job.request.get("gives_way"):
            finishing.give_way()
        else:
            for fd in list(self._clients):
                while (client := self._clients.get(fd)) and next_frame(client) == frames.RELEASE:
                    self._hear(client)
            finishing.finish(release, self._is_dropped)
        self._calls.leave_if_forked(None)
        job.run(lambda: (None, None), faults.describe)
        job.wait()
        os._exit(0)

    def _is_wanted(self) -> bool:
        waiting = map(next_frame, self._clients.values())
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
                apply_left_changes(client)
            self._buffers.flush()
            notices.reply(client.sock, frames.SYNC, frame.number, greeting.ANSWER)
        elif frame.kind == frames.HELLO and frame.number == greeting.VERSION:
            self._greet(client, frame)
        elif client.interrupt_pipe is None:
            # This client is of another release, so refuse its calls and load nothing that it sends.
            if frame.kind == frames.CALL:
                notices.reply(client.sock, frames.RAISED, frame.number, greeting.refusal())
        elif frame.kind == frames.CALL:
            self._calls.answer(client, frame)
        elif frame.kind == frames.RELEASE:
            for key, count in struct.iter_unpack("<QQ", frame.data):
                client.operations.objects.release(key, count)
                self._is_dropped |= key == ROOT
        elif frame.kind == frames.CONTEXT:
            client.changes.append(frame.body)
        elif frame.kind == frames.PART:
            client.parts.append(frame)
        elif frame.kind == frames.SUBMIT:
            self._calls.answer_chain(client, frame, self._hear)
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
            kept = *client.side.kept(), client.side.own(), client.last_call, client.has_lost_work
            client.has_lost_work = False
            notices.reply(client.sock, frames.NOTICE, 0, Pickler().pickle(("kept", kept)).pack())
