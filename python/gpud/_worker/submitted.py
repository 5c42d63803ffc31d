"""Runs one call from `gpud.submit`, and keeps its outcome. `_wire.submitting` has the protocol."""

from __future__ import annotations

import inspect
import os
import reprlib
import select
import types
from collections.abc import Callable, Iterable
from typing import Any

from gpud._pickling import failures, pickling
from gpud._pickling.pickling import Pickler
from gpud._pickling.state import state
from gpud._remote.operations import Operations
from gpud._runtime import asking, board, figures, late_threads, notices, outcomes, surroundings
from gpud._runtime.caller import Caller
from gpud._runtime.interrupts import Interrupts
from gpud._system.errors import TransferError
from gpud._wire import frames, submitting
from gpud._wire.frames import Frame
from gpud._wire.payload import Payload

_METHODS = types.FunctionType, types.MethodDescriptorType, classmethod
_MOST_TEXT = 16 << 10
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 2000
_REPR.maxdict = _REPR.maxlist = _REPR.maxtuple = _REPR.maxset = 100
_REPR.maxlevel = 3


def methods_of(keys: Iterable[int]) -> dict[int, list[str]]:
    """For a client, which could otherwise not name `learn.save` until a running call has ended."""

    def of(obj: object) -> list[str]:
        names = {name for cls in type(obj).__mro__ for name in vars(cls) if name[:2] != "__"}
        return [n for n in names if type(inspect.getattr_static(obj, n, None)) in _METHODS]

    assert asking.caller is not None
    return {key: of(asking.caller.operations.objects.get(key)) for key in keys}


def take(client: Caller, frame: Frame, before: Call | None) -> Call | None:
    """The call that a SUBMIT completes. None if its chain has ended, which the client is told."""
    parts, client.parts = [each for each in client.parts if each.number == frame.number], []
    submission = submitting.Submission(*pickling.load(frame.body, client))
    if submission.is_chained and before is None:
        notices.reply(client.sock, frames.PROGRESS, frame.number, flags=submitting.STALE)
        return None
    return Call(client, frame.number, submission, parts, before.broken_by if before else None)


class Call:
    #: It is interrupted as an `InterruptPipe`'s calls are, but is never asked about its loops.
    is_asked = False

    def __init__(
        self,
        client: Caller,
        number: int,
        submission: submitting.Submission,
        parts: list[Frame],
        broken_by: str | None,
    ) -> None:
        self._client, self.number = client, number
        self._submission, self._parts = submission, parts
        #: Why a change of the client's did not arrive. The rest of the chain counts on it.
        self.broken_by = broken_by
        self.failure: failures.Failure | None = None
        #: Whether its arguments have joined those of earlier calls, all kept until the chain ends.
        self.has_piled_up = False
        self._reply: Payload = b""
        self._outcome: outcomes.Outcome = {
            "title": submission.title,
            "cancelled": False,
            "call": submitting.call_id(client.token, number),
        }

    def wants(self, number: int) -> bool:
        """Whether it has been cancelled."""
        assert self._client.interrupt_pipe is not None
        is_by_future = self._client.interrupt_pipe.has_cancelled(number)
        return is_by_future or board.is_cancelled(self._submission.time)

    def run(self, interrupts: Interrupts, catch_up: Callable[[Caller], None]) -> None:
        client, asking.submitted = self._client, self._submission
        # So that the chain ends with a report, even if it has linked nothing.
        client.side.call.is_news = True
        outcomes.begin(self._submission.title)
        figures.keep_apart()
        broken_by, linked = self.broken_by, len(client.side.links.by_id)
        try:
            # Even a cancelled call is loaded, since the next may refer to its arguments.
            operation, key, function, args, kwargs = self._load(catch_up)
        finally:
            self.has_piled_up = (
                self._submission.is_chained and len(client.side.links.by_id) > linked
            )
            client.handles.clear()
            self._tell(submitting.BEGUN)
        if broken_by is not None:
            message = f"it did not run, since a change of yours has not arrived: {broken_by}"
            raise TransferError(message, "submit it again")
        interrupts.begin_submitted(self, self.number)
        client.side.check()
        late_threads.check()
        obj = client.operations.objects.get(key)
        if operation == "method":
            result = getattr(obj, function)(*args, **kwargs)
        else:
            result = function(obj, *args, **kwargs)
        interrupts.call = None
        if os.getpid() == client.pid:
            self._keep(result)

    def _load(self, catch_up: Callable[[Caller], None]) -> Any:
        client, body = self._client, b""
        for part in self._parts:
            if part.flags == submitting.HANDLE:
                client.handles[part.data.decode()] = part.fds[0]
            elif part.flags == submitting.CALL:
                body = part.body  # type: ignore[assignment]
            else:
                client.changes.append(part.body)
        self._parts = []
        surroundings.enter(client)
        try:
            catch_up(client)
        except Exception as error:
            self.broken_by = self.broken_by or repr(error)
            raise
        return client.load(body)

    def _keep(self, result: object) -> None:
        """Pickles it for its future, and apart from that for whoever waits later."""
        anyones = Operations(state.root, self._client)
        data = _as_bytes(anyones.export(result))
        self._outcome["result"] = data, anyones.objects.by_key()
        if result is not None:
            self._outcome["value"] = _shortened(_repr_of(result))
        if not self.is_forsaken():
            self._reply = self._client.operations.export(result)

    def fail(self, error: BaseException) -> None:
        self.failure = failures.describe(error)
        self._reply = Pickler().pickle(self.failure).pack()
        text = self.failure.traceback or "{0.type_name}: {0.message}".format(self.failure.chain[0])
        self._outcome.pop("result", None)
        self._outcome["failure"] = _as_bytes(self._reply)
        if isinstance(error, KeyboardInterrupt) and self.wants(self.number):
            self._outcome["cancelled"] = True
        else:
            self._outcome["error"] = _shortened(text.rstrip())
        failures.drop_frames(error)

    def is_forsaken(self) -> bool:
        """Whether its client has gone."""
        hangup = select.poll()
        hangup.register(self._client.sock, select.POLLHUP)
        return bool(hangup.poll(0))

    def keep_outcome(self) -> None:
        asking.submitted = None
        outcomes.end(self._outcome)

    def end(self) -> None:
        """Call it before looking for the next call."""
        self._tell(submitting.ENDED, frames.CALL_NUMBER.pack(state.outcomes["output_until"]))

    def reply(self, is_last: bool, is_fatal: bool) -> None:
        flags = submitting.LAST * is_last | submitting.FATAL * is_fatal
        flags |= submitting.RAISED * (self.failure is not None)
        flags |= submitting.CANCELLED * self._outcome["cancelled"]
        notices.reply(self._client.sock, frames.OUTCOME, self.number, self._reply, flags)

    def _tell(self, event: int, body: bytes = b"") -> None:
        notices.reply(self._client.sock, frames.PROGRESS, self.number, body, event)


def _as_bytes(payload: Payload) -> bytes:
    if isinstance(payload, bytes):
        return payload
    with open(f"/proc/self/fd/{payload.fileno()}", "rb") as file:
        return file.read()


def _repr_of(result: object) -> str:
    """For `gpud wait`. No call may fail for it, nor need several times its result's memory."""
    if isinstance(result, bytes | bytearray) and len(result) > _MOST_TEXT:
        return f"<{len(result)} bytes>"
    try:
        return _REPR.repr(result)
    except Exception:
        return f"<{type(result).__name__}>"


def _shortened(text: str) -> str:
    half = _MOST_TEXT // 2
    return text if len(text) <= _MOST_TEXT else f"{text[:half]}\n...\n{text[-half:]}"
