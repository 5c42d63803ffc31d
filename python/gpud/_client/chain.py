"""Sends a learner submitted calls, and completes their futures. See `_wire.submitting`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import functools
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpud._client.connection import HungUp
from gpud._client.endings import QUIET_SECONDS, tell_of_waiting
from gpud._client.futures import Future
from gpud._client.request import Request
from gpud._mirror import first_summaries, log_files
from gpud._pickling.pickling import Pickler
from gpud._runtime.lookups import names_of_globals
from gpud._system import signals
from gpud._system.datagrams import Fd
from gpud._system.errors import Error, TransferError
from gpud._wire import frames, payload, submitting
from gpud._wire.frames import Frame
from gpud._wire.payload import Payload

if TYPE_CHECKING:
    from gpud._client.learner import Learner

#: Both sides keep a chain's arguments until it ends. So it is made to end once this many of its
#: calls that have any are done.
_MOST_SPENT = 32
#: A longer message travels in a memfd, so that many calls fit in the socket.
_INLINE_BYTES = 1024
#: More frames than the socket holds. A call that prints without pause always has another.
_SOCKET_FRAMES = 1024
_TICK_MS = 100


@dataclass
class _Call:
    future: Future[Any]
    #: Set until the worker is sure to run it.
    request: Request | None
    has_links: bool
    has_ended: bool = False
    #: The pickled error that has ruined the CUDA context of a learner that will recover.
    ruin: Payload | None = None


def submit(learner: Learner, title: str, *message: Any) -> Future[Any]:
    """Returns once the worker is sure to run the call. The caller holds the connection's lock."""
    connection, context = learner.connection, learner.context
    future: Future[Any] = Future(connection, title)
    learner.recovery.before_request(connection)
    request = Request(context, learner, learner.title, False, *message)
    try:
        _check_loans(learner, request)
        while not (connection.chain or Chain(learner)).offer(future, request):
            if not connection.is_ready:
                learner.wake()
            request.rebuild()
    except BaseException:
        if not future.cancelled():
            request.abandon()
        raise
    return future


def _check_loans(learner: Learner, request: Request) -> None:
    if request.loans and learner.outlives_this_process:
        raise TransferError(
            f"the call needs a {type(request.loans[0]).__name__} that stays in this process, and "
            f"a call that is submitted to {learner.title} must be able to go on without it",
            "make it in the function that you submit, or pass what it holds; "
            "to stop the call, cancel its future",
        )


class Chain:
    """A learner's unfinished calls. It is its connection's `chain` for as long as it has any.

    Whoever reads the socket gives it frames, with the connection's lock. Futures are completed by a
    thread of its own, since making an error may have to wait for the daemon.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner, self._connection = learner, learner.connection
        self._calls: dict[int, _Call] = {}
        self._spent = 0
        self._to_complete: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(
            target=_complete, args=(self._to_complete,), name="gpud-futures", daemon=True
        )

    def futures(self) -> list[Future[Any]]:
        return [each.future for each in list(self._calls.values())]

    def offer(self, future: Future[Any], request: Request) -> bool:
        """False if the call has not run and never will. After an interrupt it is cancelled."""
        connection, side = self._connection, self._learner.context.side
        future.number = number = connection.next_number()
        may_outlive = self._learner.outlives_this_process
        submission = submitting.Submission(
            future.title,
            time.monotonic_ns(),
            bool(self._calls),
            names_of_globals(),
            first_summaries.of_all() if may_outlive else {},
            log_files.describe() if may_outlive else {},
        )
        call = _Call(future, request, any(each.links for each in side.sent))
        try:
            self._send_parts(number, request)
            body = _small(_pack(tuple(submission)))
            while True:
                if submission.is_chained and connection.chain is not self:
                    return False
                with signals.interrupts_deferred():
                    if connection.try_send(frames.SUBMIT, number, body):
                        self._add(call)
                        break
                connection.make_room()
            for _ in range(_SOCKET_FRAMES):
                if not (self._is_behind_another(number) and connection.has_frames()):
                    break
                connection.take_frame()
            if call.request is not None and self._is_behind_another(number):
                with signals.interrupts_deferred():
                    self._accept(call)
            while call.request is not None and number in self._calls:
                connection.take_frame()
        except HungUp:
            return False
        except BaseException:
            if number in self._calls or call.request is None:
                future.cancel()
            raise
        return call.request is None

    def _send_parts(self, number: int, request: Request) -> None:
        self._connection.send_releases()
        send = functools.partial(self._connection.send, frames.PART, number)
        for prelude in request.preludes:
            send(_small(prelude), submitting.AHEAD)
        send(_small(request.payload), submitting.CALL)
        # A handle may be released before the call's turn, as it is when this process exits.
        for id in request.handle_ids():
            send(id.encode(), submitting.HANDLE, [self._learner.open_handle(id)])

    def _add(self, call: _Call) -> None:
        if self._connection.chain is None:
            self._connection.chain = self
            self._connection.widen()
            self.thread.start()
        self._calls[call.future.number] = call

    def _is_behind_another(self, number: int) -> bool:
        return any(not each.has_ended for n, each in self._calls.items() if n < number)

    def _accept(self, call: _Call) -> None:
        if call.request is not None:
            self._learner.server.hold(call.request.loans)
            call.request = None
            self._learner.context.side.assume_loaded()
            self._learner.context.delivered()

    def make_room(self) -> None:
        """Call it before a call is pickled. It may end the chain."""
        while self._calls and (self._spent >= _MOST_SPENT or self._is_unsure()):
            self._connection.take_frame()

    def _is_unsure(self) -> bool:
        """Whether a call is left of an interrupted submit, or the chain may be about to end."""
        last = next(reversed(self._calls.values()))
        return last.request is not None or last.has_ended

    def wait(self) -> None:
        """Returns when the chain has ended. Ctrl-C ends only the wait."""
        due = time.monotonic() + QUIET_SECONDS
        while self._calls:
            if time.monotonic() > due:
                due, first = math.inf, next(iter(self._calls.values()))
                tell_of_waiting(self._learner.title, first.future.title)
            if self._connection.has_frames(_TICK_MS):
                self._connection.take_frame()

    def take(self, frame: Frame) -> None:
        call = self._calls[frame.number]
        if frame.flags & submitting.FATAL and self._learner.recovery.is_on:
            call.ruin = frame.body
        elif frame.kind == frames.OUTCOME:
            self._finish(call, frame)
        elif frame.flags == submitting.BEGUN:
            call.future.has_begun = True
            self._accept(call)
        elif frame.flags == submitting.ENDED:
            call.has_ended = True
            (self._connection.output_shown,) = frames.CALL_NUMBER.unpack(frame.data)
        else:
            self._withdraw(call)
        self._end_if_empty()

    def _withdraw(self, call: _Call) -> None:
        del self._calls[call.future.number]
        # No one is left to send it again.
        if call.future.cancelled() and call.request is not None:
            call.request.abandon()

    def _finish(self, call: _Call, frame: Frame) -> None:
        learner, future = self._learner, call.future
        del self._calls[frame.number]
        self._spent += call.has_links
        is_last, has_raised = frame.flags & submitting.LAST, frame.flags & submitting.RAISED
        if is_last or has_raised:
            future.on_seen = functools.partial(self._connection.mark_as_seen, frame.number)
        failure = _error_of(self._settle) if is_last else None
        if frame.flags & submitting.CANCELLED or future.cancelled():
            self._to_complete.put((future, None))
        if has_raised:
            flags = frames.FATAL if frame.flags & submitting.FATAL else 0
            reply = Frame(frames.RAISED, flags, frame.number, frame.body, [])
            self._to_complete.put((future, functools.partial(learner.raised, reply, failure)))
        else:
            try:
                result = learner.load(frame.body)
            except Exception as error:
                result, failure = None, error
            if failure is not None:
                failure.result = result
            self._to_complete.put((future, (lambda: failure) if failure else [result]))
        if failure is not None and future.cancelled():
            learner.owe(failure)

    def _settle(self) -> Error | None:
        """Makes the changes that the chain has made in this process's objects."""
        learner, context = self._learner, self._learner.context
        # What is left is of a call that came too late, and will be pickled again.
        context.side.discard_sent()
        context.side.told = 0
        failure = context.side.settle(learner, learner.title, was_answered=True)
        learner.tidy_when_idle()
        return context.patches.settle(learner.title) or failure

    def lose(self) -> None:
        """The worker has hung up. A parking comes only between chains, so its calls are lost."""
        learner = self._learner
        learner.context.side.forget_assumed()
        # The finished calls' changes to modules. Later, a recovered worker would seem to have them.
        if failure := _error_of(lambda: learner.context.patches.settle(learner.title)):
            learner.owe(failure)
        why = functools.cache(functools.partial(learner.why_lost, learner.parkings_seen))
        for call in list(self._calls.values()):
            self._withdraw(call)
            if call.request is None:
                self._to_complete.put((call.future, functools.partial(self._lost, call, why)))
        self._end_if_empty()

    def _lost(self, call: _Call, why: Callable[[], Error]) -> Error:
        learner = self._learner
        # Each future gets a copy, since raising an error adds to its traceback.
        error = copy.copy(why())
        if call.ruin is not None:
            error.__cause__ = learner.revived(call.ruin, fatal=False)
        if not learner.has_ended:
            call.future.on_seen = functools.partial(
                _hear_of_crash, weakref.ref(learner), learner.facts["parkings"]
            )
        return error

    def _end_if_empty(self) -> None:
        if not self._calls and self._connection.chain is self:
            self._connection.chain = None
            self._to_complete.put(None)


def _hear_of_crash(reference: Callable[[], Learner | None], parkings: int) -> None:
    """Once the user has seen a crash in a future, the next call need not raise it."""
    if (learner := reference()) is not None and learner.facts["parkings"] == parkings:
        with contextlib.suppress(Error):
            learner.recovery.check(learner)


def _complete(to_complete: queue.SimpleQueue[Any]) -> None:
    """With each future comes None to cancel it, a list of its result, or what makes its error."""
    while (item := to_complete.get()) is not None:
        future, outcome = item
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            if outcome is None:
                future.cancel()
            elif isinstance(outcome, list):
                future.set_result(outcome[0])
            elif not future.done():
                future.set_exception(_error_of(outcome))
        del item, future, outcome


def _error_of(make: Callable[[], Any]) -> Any:
    """The error that it returns or raises. Either way a future must be completed."""
    try:
        return make()
    except Exception as error:
        return error


def _pack(value: object) -> Payload:
    return Pickler().pickle(value).pack()


def _small(body: Payload) -> Payload:
    return body if isinstance(body, Fd) or len(body) <= _INLINE_BYTES else payload.write([body], [])
