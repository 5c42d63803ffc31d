"""Runs a client's calls, ordinary or submitted, and tells it what each has done."""

from __future__ import annotations

import contextlib
import os
import socket
import traceback
from collections.abc import Callable
from typing import NoReturn

from gpud import _adapters
from gpud._memory.watch import Watch
from gpud._mirror import made_models
from gpud._pickling import failures
from gpud._pickling.pickling import Pickler
from gpud._pickling.state import state
from gpud._remote.protocols import READS
from gpud._runtime import (
    asking,
    board,
    cleanup,
    context,
    figures,
    late_threads,
    module_changes,
    notices,
    streams,
    surroundings,
)
from gpud._runtime.caller import Caller
from gpud._runtime.interrupts import Interrupts
from gpud._system import datagrams
from gpud._system.out_of_memory import means_too_large
from gpud._wire import frames
from gpud._wire.frames import Frame
from gpud._wire.payload import Payload
from gpud._wire.tray import Tray
from gpud._worker import submitted
from gpud._worker.activity import Activity
from gpud._worker.protection import Protection

HUNG_UP = -1


class Calls:
    def __init__(
        self,
        activity: Activity,
        watch: Watch,
        protection: Protection,
        give_up: Callable[[str], NoReturn],
    ) -> None:
        self._activity, self._watch = activity, watch
        self._protection, self._give_up = protection, give_up
        self._pid = os.getpid()
        self._interrupts = Interrupts()
        #: The present call's operation, once that has been loaded.
        self._operation: str | None = None

    def _begin_call(self, client: Caller, number: int) -> None:
        self._activity.mark_busy()
        if client.sock is not notices.listener:
            notices.listener = client.sock
            streams.redirect(client.sock)
        if client.saved_call is not None:
            notices.send("saved", client.saved_call)
        asking.caller, client.last_call, client.saved_call = client, number, None
        self._watch.before_call()

    def answer_chain(self, client: Caller, frame: Frame, hear: Callable[[Caller], None]) -> None:
        """Runs submitted calls until none is queued. `hear` takes a frame that is between them."""
        call = submitted.take(client, frame, None)
        while call is not None:
            call = self._answer_submitted(client, call, hear)

    def _answer_submitted(
        self, client: Caller, call: submitted.Call, hear: Callable[[Caller], None]
    ) -> submitted.Call | None:
        """Returns the call that is queued behind it, which goes before anything else."""
        self._begin_call(client, call.number)
        try:
            try:
                call.run(self._interrupts, _catch_up)
            finally:
                self._interrupts.call = None
        except BaseException as error:
            self.leave_if_forked(error)
            self._watch.explain(error)
            call.fail(error)
        self.leave_if_forked(None)
        self._watch.after_call(is_inflated=call.has_piled_up)
        _report_effects(client, has_raised=False)
        if ruin := call.failure and _recover(call.failure):
            call.reply(is_last=False, is_fatal=True)
            self._give_up(ruin)
        call.keep_outcome()
        self._protection.after_submitted_call()
        call.end()
        while (kind := next_frame(client)) in (frames.PART, frames.RELEASE, frames.SEEN):
            hear(client)
        frame = frames.receive(client.sock) if kind == frames.SUBMIT else None
        following = None if frame is None else submitted.take(client, frame, call)
        if following is None:
            if not call.is_forsaken():
                _report_links(client, "apply")
            self._activity.mark_idle()
        call.reply(is_last=following is None, is_fatal=False)
        return following

    def answer(self, client: Caller, frame: Frame) -> None:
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
            self.leave_if_forked(error)
            self._watch.explain(error)
            kind, failure = frames.RAISED, failures.describe(error)
            body = Pickler().pickle(failure).pack()
            failures.drop_frames(error)
        self.leave_if_forked(None)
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
        self._activity.mark_idle()
        notices.reply(client.sock, kind, frame.number, body, flags)
        if ruin:
            self._give_up(ruin)

    def _run(self, client: Caller, frame: Frame) -> Payload:
        assert client.interrupt_pipe is not None
        self._operation = None
        if frame.fds:
            client.side.tray = Tray(frame.fds.pop())
        surroundings.enter(client)
        _catch_up(client)
        self._interrupts.begin(client.interrupt_pipe, frame.number)
        figures.catch_up()
        operation, *arguments = client.load(frame.body)
        self._operation = operation
        board.name_call(operation, arguments)
        if operation not in READS:
            client.side.check()
            late_threads.check()
        payload: Payload = getattr(client.operations, operation)(*arguments)
        made_models.check_expected()
        figures.hand_over()
        return payload

    def leave_if_forked(self, error: BaseException | None) -> None:
        """Exits in a child that the user's code forked, which must not go on to answer calls."""
        if os.getpid() == self._pid:
            return
        if isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        if error is not None:
            traceback.print_exception(error)
        os._exit(int(error is not None))


def next_frame(client: Caller) -> int | None:
    """The kind of the frame that is waiting, if one is."""
    try:
        waiting = client.sock.recv(1, socket.MSG_PEEK | datagrams.DONTWAIT)
    except ConnectionResetError:
        # A client that exits with unread output causes one reset, before its own last frames.
        return next_frame(client)
    except OSError:
        return None
    return waiting[0] if waiting else HUNG_UP


def apply_left_changes(client: Caller) -> None:
    """Applies changes that came without their call, and reports that."""
    with contextlib.suppress(Exception):
        _catch_up(client)
    _report_links(client, "root")


def _catch_up(client: Caller) -> None:
    """Applies every change that came with a call, even after one has failed."""
    errors = []
    if has_models := made_models.are_any():
        made_models.before_changes()
    while client.changes:
        try:
            context.apply(client.load(client.changes.pop(0)), client)
        except Exception as error:
            errors.append(error)
    if has_models:
        made_models.after_changes(client)
    if errors:
        raise errors[0]


def _report_links(client: Caller, operation: str) -> None:
    """Sends the client what the call has changed in its objects."""
    payload, report = client.side.after_call(operation, client.operations.pickler)
    if payload is not None:
        notices.reply(client.sock, frames.WRITE_BACK, 0, payload)
    if report is not None:
        notices.reply(client.sock, frames.REPORT, 0, Pickler().pickle(report).pack())
    if client.side.owners.made:
        module_changes.report_models(client)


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
        module_changes.report_models(client)
        if client.stream is not None and (states := client.stream.news()):
            notices.send("random", states, is_built_in=True)
    except Exception:
        traceback.print_exc()


def _recover(failure: failures.Failure) -> str | None:
    """Frees what a failed call held. Returns the error that ruined the device, if any."""
    if (ruin := _adapters.ruin(link.message for link in reversed(failure.chain))) is not None:
        return ruin
    if any(means_too_large(f"{link.type_name}: {link.message}") for link in failure.chain):
        _adapters.free_memory()
    return None
