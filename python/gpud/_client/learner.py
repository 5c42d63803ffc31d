"""A learner as its creator sees it: made, called, and ended. Its proxies keep it alive."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpud._client import idle_output, session
from gpud._client.context import Context
from gpud._client.handle import Handles
from gpud._client.line import HungUp, Line
from gpud._client.options import Options
from gpud._client.proxy import Proxy, make_proxy
from gpud._client.receipt import Receipt, parse_receipt
from gpud._errors import Error, LearnerDestroyed, TransferError, WorkerDied
from gpud._wire import datagrams, diagnosis, failures, frames, pickling
from gpud._wire.payload import Payload
from gpud._wire.pickling import Pickler

_UNSENDABLE = "create it inside the worker instead, or leave it out of what is sent"


class Request:
    """A call, pickled. It is made before anything is sent, so a failure costs nothing."""

    def __init__(self, destination: Learner | None, operation: str, *arguments: Any) -> None:
        def make_pickler() -> Pickler:
            pickler = Pickler()
            pickler.destination, pickler.keep_devices = destination, True
            return pickler

        message = (operation, *arguments)
        pickler = diagnosis.pickle_or_explain(
            message, make_pickler, lambda: _named(arguments), _UNSENDABLE
        )
        diagnosis.warn_of_large_captures(pickler, lambda value: make_pickler().pickle(value))
        self.payload = pickler.parts.pack()
        self._handles = pickler.handles


def _named(arguments: tuple[Any, ...]) -> Iterator[tuple[str, object]]:
    for each in arguments:
        if type(each) is tuple:
            yield from ((f"args[{index}]", value) for index, value in enumerate(each))
        elif type(each) is dict:
            yield from ((str(name), value) for name, value in each.items())
        else:
            yield label_of(each), each


def label_of(model: object) -> str:
    model = getattr(model, "func", model) if type(model).__name__ == "partial" else model
    is_named = isinstance(model, type) or type(model).__name__ in ("function", "method")
    return str(getattr(model, "__name__", "")) if is_named else type(model).__name__


class Learner(Handles):
    def __init__(self, options: Options, label: str, shares_name: bool = False) -> None:
        self._session = session.current()
        self._proxies: weakref.WeakValueDictionary[int, Proxy] = weakref.WeakValueDictionary()
        self._resolving = threading.RLock()
        context = Context()
        request = {**context.request, **options.request, "label": label, "shares_name": shares_name}
        with self._session.exchange("create", request=request) as (facts, fds):
            #: The daemon's last word on it.
            self.facts: dict[str, Any] = facts
            self.id: str = facts["id"]
            # With no socket it has died already, and a closed one leads a call to the cause.
            self.line = Line(fds[0].into_socket() if fds else datagrams.pair()[0], context)
            self._finalizer = weakref.finalize(self, self._session.notify, "destroy", self.id)
            self._finalizer.atexit = False
        idle_output.watch(self.line)

    @property
    def title(self) -> str:
        name = self.facts["name"]
        return f"learner {name!r}" if name else f"learner {self.id} ({self.facts['label']})"

    @property
    def has_ended(self) -> bool:
        return self.facts["receipt"] is not None

    def call(self, operation: str, *arguments: Any) -> Any:
        return self.send(Request(self, operation, *arguments))

    def send(self, request: Request) -> Any:
        body = self.exchange(request)
        try:
            return pickling.load(body, self)
        except (Error, MemoryError):
            raise
        except Exception as error:
            hint = "return plain data, or make the same modules importable here"
            raise TransferError(f"cannot load the worker's result: {error!r}", hint) from error

    def exchange(self, request: Request) -> Payload:
        """The reply to a call, not yet loaded."""
        if self._session.pid != os.getpid():
            hint = "create a learner in this process, or use gpud.fetch before forking"
            raise Error(
                f"{self.title} belongs to process {self._session.pid}, of which this is a fork",
                hint,
            )
        try:
            reply = None if self.has_ended else self.line.call(request.payload, self._give_up)
        except HungUp:
            reply = None
        finally:
            while self.line.unclaimed:
                with contextlib.suppress(Exception):
                    pickling.load(self.line.unclaimed.pop().body, self)
        if reply is None:
            raise self._why_ended()
        if reply.kind == frames.RESULT:
            return reply.body
        if reply.flags & frames.FATAL:
            self._settle("wait")
        raise self._revived(reply.body, fatal=bool(reply.flags & frames.FATAL))

    def call_if_idle(self, function: Callable[[Any], Any], key: int) -> Any:
        """For repr and completion, which must neither wait for a busy worker nor fail."""
        if self.line.in_call or self.has_ended:
            return None
        try:
            return self.call("apply", key, function, (), {})
        except Exception:
            return None

    def resolve(self, *reference: Any) -> object:
        key, type_name, special = reference
        with self._resolving:
            proxy = self._proxies.get(key)
            if proxy is None:
                proxy = self._proxies[key] = make_proxy(self, key, type_name, special)
            proxy._gpud_state.count += 1
        return proxy

    def destroy(self) -> Receipt:
        self._settle("destroy")
        return parse_receipt(self.facts["receipt"])

    def describe(self) -> dict[str, Any]:
        if not self.has_ended:
            self._ask("info")
        return self.facts

    def _ask(self, op: str) -> None:
        try:
            facts = session.current().ask(op, id=self.id)
        except session.NotFound:
            facts = _forgotten(self.facts)
        if not self.has_ended:
            self.facts = facts

    def _settle(self, op: str) -> None:
        """Ends the learner, or waits for its end, and shows the last of its output."""
        if not self.has_ended:
            self._ask(op)
        self._finalizer.detach()
        idle_output.show(self.line, most=4096)

    def _give_up(self) -> None:
        receipt = self.destroy()
        print(f"gpud: interrupted twice, so {self.title} was destroyed: {receipt}", file=sys.stderr)

    def _revived(self, body: Payload, fatal: bool) -> BaseException:
        error = failures.revive(pickling.load(body, self))
        if fatal:
            print(
                f"gpud: this error ruined the CUDA context, so {self.title} was ended: "
                f"{self.destroy()}. A new learner will work.",
                file=sys.stderr,
            )
        return error

    def _why_ended(self) -> Error:
        self._settle("wait")
        end = self.facts["end"]
        message = f"{self.title} has ended: {end['message']}"
        if end["cause"] not in ("died", "device fault"):
            return LearnerDestroyed(message, "create a new one with gpud.learner")
        if tail := end["stderr_tail"].strip():
            message += "\nthe last of its standard error:\n" + "\n".join(
                f"  {line}" for line in tail.splitlines()
            )
        error = WorkerDied(message, "this session is unharmed; create a new one with gpud.learner")
        error.cause, error.stderr = end["message"], end["stderr_tail"]
        error.exit_code, error.signal = end["exit_code"], end["signal"]
        error.out_of_memory, error.receipt = end["out_of_memory"], self.destroy()
        return error


def _forgotten(facts: dict[str, Any]) -> dict[str, Any]:
    """What can be said of a learner that the daemon does not know."""
    reason = "the daemon has no record of it: it was stopped, or the learner ended long ago"
    figures = dict.fromkeys(("freed_bytes", "residual_bytes", "processes"))
    receipt: dict[str, Any] = {
        "outcome": "unknown",
        "reason": reason,
        "seconds": 0.0,
        "devices": [],
        **figures,
    }
    end = {"cause": "stopped", "message": reason}
    return {**facts, "state": "ended", "used_bytes": None, "end": end, "receipt": receipt}
