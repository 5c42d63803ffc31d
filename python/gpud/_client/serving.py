"""Serves a worker in its client: answers its calls back, and takes its notices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpud._client import notices, widgets
from gpud._client.flags import Flags
from gpud._client.request import Request
from gpud._pickling import failures, pickling
from gpud._pickling.pickling import Pickler
from gpud._remote.operations import Operations
from gpud._system.errors import Error
from gpud._wire import frames
from gpud._wire.frames import Frame
from gpud._wire.payload import Payload

if TYPE_CHECKING:
    from gpud._client.learner import Learner


class Server:
    def __init__(self, learner: Learner) -> None:
        #: Holds the objects that have stayed here, and for which the worker has proxies.
        self.operations = Operations([], learner)
        #: The keys of those that the worker has let go of.
        self.returned: list[int] = []
        #: The ordinary call that is under way.
        self.request: Request | None = None
        #: Made once that has to be waited for.
        self.flags: Flags | None = None

    def hold(self, loans: list[object]) -> None:
        self.operations.objects.hold(loans)

    def release_returned(self) -> None:
        while self.returned:
            self.operations.objects.release(self.returned.pop(), 1)

    def answer(self, learner: Learner, frame: Frame) -> None:
        """Runs the worker's call to one of this process's objects."""
        with frame.fds[0].into_socket() as asker:
            states = None
            try:
                states, operation, *arguments = pickling.load(frame.body, learner)
                if states is not None:
                    learner.context.begin_callback(states)
                if operation == "global":
                    kind, body = frames.RESULT, self._pack_global(learner, *arguments)
                else:
                    kind, body = frames.RESULT, getattr(self.operations, operation)(*arguments)
            except Exception as error:
                kind, body = frames.RAISED, Pickler().pickle(failures.describe(error)).pack()
            with contextlib.suppress(BrokenPipeError):
                if states is not None and (news := learner.context.end_callback()):
                    frames.send(asker, frames.NOTICE, body=Pickler().pickle(news).pack())
                frames.send(asker, kind, body=body)

    def _pack_global(self, learner: Learner, name: str) -> Payload:
        if self.request is None:
            raise Error(f"the global `{name}` cannot be sent to a call that has been abandoned")
        learner.connection.has_links = True
        payload, loans = self.request.pack_global(name)
        self.hold(loans)
        return payload


def on_frame(reference: Callable[[], Learner | None], frame: Frame) -> None:
    if (learner := reference()) is None:
        return
    server = learner.server
    if frame.kind == frames.CALLBACK:
        learner.context.side.expect_writes()
        server.answer(learner, frame)
    elif frame.kind in (frames.WRITE_BACK, frames.REPORT):
        learner.context.side.inbox.append(frame)
    else:
        topic, value = pickling.load(frame.body, learner)
        notices.take(topic, value, learner.context)
        if topic == "released":
            server.returned += value
        elif topic == "snapshot":
            learner.recovery.hear(*value)
        elif topic == "saved":
            learner.recovery.note_snapshot(value)
        elif topic == "kept" and learner.recovery.meet(value, learner.connection):
            server.returned.clear()
        elif topic == "display":
            widgets.connect(learner, *value)
        elif topic == "loops" and server.flags is not None:
            server.flags.refuse(value)


def on_wait(reference: Callable[[], Learner | None]) -> None:
    if (learner := reference()) is not None and (server := learner.server).request is not None:
        server.flags = server.flags or Flags(learner.context)
        if server.flags.have_been_set():
            learner.connection.ask_about_loops()
