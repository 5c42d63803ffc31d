"""The worker's main loop: one call at a time, on the main thread, from any of its clients."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import select
import socket
import struct
import traceback
from typing import Any, NoReturn

from gpud import _adapters
from gpud._errors import HandleReleased
from gpud._wire import channel, datagrams, failures, frames, pickling
from gpud._wire.datagrams import Fd
from gpud._wire.frames import Frame
from gpud._wire.payload import Payload
from gpud._wire.pickling import Pickler
from gpud._worker import context, pools, streams
from gpud._worker.interrupts import Doorbell, Interrupts
from gpud._worker.operations import Operations


class Client:
    """One connection, and the receiver of what arrives on it."""

    def __init__(self, sock: socket.socket, root: list[object]) -> None:
        self.sock = sock
        self.operations = Operations(root)
        self.doorbell: Doorbell | None = None
        #: Changes of context that wait for the call that they came with.
        self.changes: list[Payload] = []

    def resolve(self, *reference: Any) -> object:
        return self.operations.objects.get(reference[0])

    def open_handle(self, handle_id: str) -> Fd:
        # A socket of its own, so that an interrupt leaves no stray answer behind.
        ours, theirs = datagrams.pair()
        with ours:
            frames.send(self.sock, frames.NEED_HANDLE, body=handle_id.encode(), fds=[theirs])
            theirs.close()
            refusal, fds = channel.receive(ours)
        if not fds:
            raise HandleReleased(refusal or f"the client did not send handle {handle_id}")
        return fds[0]


class Worker:
    def __init__(self, control: socket.socket, activity: Fd) -> None:
        self._control = control
        self._activity = mmap.mmap(activity.fileno(), 1)
        activity.close()
        self._pid = os.getpid()
        self._root: list[object] = []
        self._clients: dict[int, Client] = {}
        self._listening: Client | None = None
        self._poll = select.poll()
        self._interrupts = Interrupts()
        pools.install()

    def serve(self) -> None:
        """Returns when no one is left who could call: no daemon, and no client."""
        control: int | None = self._control.fileno()
        self._poll.register(self._control, select.POLLIN)
        while control is not None or self._clients:
            for fd, _ in self._poll.poll():
                if fd != control:
                    self._hear(self._clients[fd])
                elif not self._hear_daemon():
                    self._poll.unregister(fd)
                    control = None

    def _hear_daemon(self) -> bool:
        order, fds = channel.receive(self._control)
        if order is not None and order["op"] == "connect":
            client = Client(fds[0].into_socket(), self._root)
            self._clients[client.sock.fileno()] = client
            self._poll.register(client.sock, select.POLLIN)
        elif order is not None and order["op"] == "job":
            self._run_job(order, fds)
        return order is not None

    def _run_job(self, order: dict[str, Any], fds: list[Fd]) -> None:
        """A typed call of the gRPC API. Its code is imported only by workers that get one."""
        from gpud import _training

        self._activity[0] = 1
        try:
            ruin = _training.run_job(self._root, order, fds)
        finally:
            self._activity[0] = 0
        if ruin:
            self._give_up(ruin)

    def _give_up(self, ruin: str) -> NoReturn:
        channel.send(self._control, {"op": "ruined", "reason": ruin})
        # The daemon now measures this worker and ends it.
        while channel.receive(self._control)[0] is not None:
            pass
        os._exit(1)

    def _hear(self, client: Client) -> None:
        frame = frames.receive(client.sock)
        if frame is None:
            self._poll.unregister(client.sock)
            del self._clients[client.sock.fileno()]
            client.sock.close()
            if client is self._listening:
                self._listening = None
        elif frame.kind == frames.CALL:
            self._answer(client, frame)
        elif frame.kind == frames.RELEASE:
            for key, count in struct.iter_unpack("<QQ", frame.data):
                client.operations.objects.release(key, count)
        elif frame.kind == frames.CONTEXT:
            client.changes.append(frame.body)
        elif frame.kind == frames.HELLO:
            client.doorbell = self._interrupts.listen(frame.fds[0])
        elif frame.kind == frames.SYNC:
            _reply(client, frames.SYNC, frame.number)

    def _answer(self, client: Client, frame: Frame) -> None:
        self._activity[0] = 1
        if client is not self._listening:
            self._listening = client
            streams.redirect(client.sock)
        kind, flags, ruin = frames.RESULT, 0, None
        try:
            try:
                body = self._run(client, frame)
            finally:
                self._interrupts.call = None
            if self._interrupts.delivered:
                flags = frames.HANDLED_INTERRUPT
        except BaseException as error:
            self._leave_if_forked(error)
            kind, failure = frames.RAISED, failures.describe(error)
            body = Pickler().pickle(failure).pack()
            for each in failures.chain(error):
                # A kept exception must not keep the tensors of the frames that it passed through.
                traceback.clear_frames(each.__traceback__)
            del each
        self._leave_if_forked(None)
        if kind == frames.RAISED and (ruin := _recover(failure)):
            flags = frames.FATAL
        self._activity[0] = 0
        _reply(client, kind, frame.number, body, flags)
        if ruin:
            self._give_up(ruin)

    def _run(self, client: Client, frame: Frame) -> Payload:
        assert client.doorbell is not None
        while client.changes:
            context.apply(pickling.load(client.changes.pop(0), client), self._send_log)
        self._interrupts.begin(client.doorbell, frame.number)
        operation, *arguments = pickling.load(frame.body, client)
        payload: Payload = getattr(client.operations, operation)(*arguments)
        return payload

    def _send_log(self, record: object) -> None:
        if self._listening is not None:
            _reply(self._listening, frames.LOG, 0, Pickler().pickle(record).pack())

    def _leave_if_forked(self, error: BaseException | None) -> None:
        """A child that the user's code forked must not come back to answer calls."""
        if os.getpid() == self._pid:
            return
        if isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        if error is not None:
            traceback.print_exception(error)
        os._exit(int(error is not None))


def _reply(client: Client, kind: int, number: int, body: Payload = b"", flags: int = 0) -> None:
    streams.settle()
    # The client may have gone, which the loop sees next.
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        frames.send(client.sock, kind, number, body, flags)


def _recover(failure: failures.Failure) -> str | None:
    """Frees what a failed call held. Returns the first error if the device is beyond use."""
    for link in reversed(failure.chain):
        if any(adapter.context_is_ruined(link.message) for adapter in _adapters.active()):
            return link.message.strip().partition("\n")[0]
    words = " ".join(link.type_name + link.message for link in failure.chain).lower()
    if any(sign in words for sign in ("memory", "alloc", "resource_exhausted")):
        gc.collect()
        for adapter in _adapters.active():
            adapter.release_cache()
    return None
