"""Defines `gpud.submit`, `gpud.wait` and `gpud.cancel`."""

from __future__ import annotations

import codecs
import concurrent.futures
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from gpud._client import api, chain, endings, idle_output, session
from gpud._client.connection import show
from gpud._client.futures import Future
from gpud._client.learner import Learner
from gpud._client.request import label_of
from gpud._remote.protocols import ROOT
from gpud._remote.proxy import Method, Proxy, State
from gpud._runtime import outcomes
from gpud._system import datagrams, memfds
from gpud._system.errors import InvalidRequest, NoSuchLearner, WorkerDied
from gpud._wire import channel, payload, submitting
from gpud._wire.payload import Payload
from gpud._worker.submitted import methods_of

T = TypeVar("T")

#: The futures that the user still has, by their calls' ids.
_futures: weakref.WeakValueDictionary[str, Future[Any]] = weakref.WeakValueDictionary()
#: The proxies whose methods are all known.
_listed: weakref.WeakSet[State] = weakref.WeakSet()


def submit(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
    """Queues a call in a learner, and returns its future.

    `fn` is a proxy's method, a proxy, or any function whose first argument is a proxy, which then
    runs in the worker as under `gpud.apply`. The arguments are taken as they are now.

    Calls run in order. Those of a kept learner go on when this process exits, and `gpud.wait`
    gives their output and result to any later one.
    """
    proxy, operation, target, args, kwargs = _parse(fn, args, kwargs)
    learner, key = api.target_of(proxy, "submit")
    title = target if operation == "method" else label_of(target)
    learner.check_process()
    with learner.connection.lock:
        learner.check_not_in_call()
        if learner.connection.chain is not None:
            learner.connection.chain.make_room()
        if learner.connection.chain is None:
            _learn_methods(learner)
        future = chain.submit(learner, title, operation, key, target, args, kwargs)
    # If that thread has found the lock taken, it would look again only after a pause.
    idle_output.watch(learner.connection)
    _futures[submitting.call_id(learner.connection.token, future.number)] = future
    return future


def _parse(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The proxy, the operation, its method's name or its function, and the arguments."""
    if type(fn) is Method:
        return fn.__self__, "method", fn.__name__, args, kwargs
    if issubclass(type(fn), Proxy):
        return fn, "method", "__call__", args, kwargs
    if type(fn) is functools.partial and (fn.args or type(fn.func) is Method):
        return _parse(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if fn is api.apply and len(args) >= 2:
        return args[0], "apply", args[1], args[2:], kwargs
    if not (callable(fn) and args and issubclass(type(args[0]), Proxy)):
        raise InvalidRequest(
            "gpud.submit takes a learner's method, or a function and then a learner, "
            f"and this is a {type(fn).__name__}" + " with no learner after it" * callable(fn),
            "write gpud.submit(learn.fit, 10), or gpud.submit(train, learn, 10)",
        )
    if str(getattr(fn, "__module__", "")).startswith("gpud."):
        raise InvalidRequest(
            f"gpud.{label_of(fn)} runs in your process, so it cannot be submitted",
            "call it as it is, which waits for the submitted calls",
        )
    return args[0], "apply", fn, args[1:], kwargs


def _learn_methods(learner: Learner) -> None:
    """This is also the ordinary call that brings the learner back, and up to date."""
    states = {each._gpud_state.key: each._gpud_state for each in learner.proxies()}
    unlisted = tuple(key for key, state in states.items() if state not in _listed)
    for key, names in learner.call("ask", methods_of, unlisted).items():
        states[key].methods.update(names)
        _listed.add(states[key])


def cancel(learner: Proxy | str) -> None:
    """Cancels all that any process has submitted to a learner. The learner lives."""
    _ask("cancel_work", id=_find(learner, "cancel")[1])


def wait(learner: Proxy | str) -> Any:
    """Shows the output of a learner's submitted calls, waits for them, and returns the last result.

    If one has failed unseen, its error is raised instead. Any process can wait, as often as it
    likes, and Ctrl-C stops only the wait. A name or an id means what it does to `gpud.attach`.
    """
    own, wanted = _find(learner, "wait")
    if own is not None and (unfinished := own.connection.chain) is not None:
        # Their output comes here anyway.
        concurrent.futures.wait(unfinished.futures())
        with own.connection.lock:
            unfinished.wait()
    while True:
        try:
            facts, result = _follow(wanted, own.connection.output_shown if own else 0)
        except WorkerDied:
            # So that the next call does not raise the same crash.
            if own is not None:
                own.check_alive()
            raise
        if result["cancelled"]:
            raise concurrent.futures.CancelledError(f"{result['title']} was cancelled")
        if not result["call"]:
            return _of_other_work(facts, result)
        if (future := _futures.get(result["call"])) is not None and not future.cancelled():
            return future.result()
        own = own or api.target_of(api.attach(facts["id"]), "wait")[0]
        # It has gone if another process has submitted more meanwhile.
        if found := own.call("apply", ROOT, outcomes.collect, (result["call"],), {}):
            return _load(own, *found)


def _find(learner: object, function: str) -> tuple[Learner | None, str]:
    if type(learner) is str:
        proxy = api.named(learner)
        if proxy is None or api.info(proxy).state == "ended":
            return None, learner
        learner = proxy
    own = api.target_of(learner, function)[0]
    own.check_process()
    return own, own.id


def _ask(op: str, **fields: Any) -> list[datagrams.Fd]:
    try:
        with session.current().exchange(op, **fields) as (_, fds):
            return fds
    except session.NotFound as error:
        raise NoSuchLearner(*error.args) from None


def _follow(wanted: str, output_from: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Shows a wait's output. Returns the learner, and the `WorkResult`."""
    facts: dict[str, Any] = {}
    decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
    with _ask("wait_work", learner=wanted, output_from=output_from)[0].into_socket() as updates:
        datagrams.wake_for_signals(updates)
        while (message := channel.receive(updates)[0]) is not None and "Ok" in message:
            update = message["Ok"]
            if now := update["learner"]:
                if now["wait"] and not facts.get("wait"):
                    why = f"is parked, and waits for room to come back: {now['wait']['reason']}"
                    print(f"gpud: {endings.title_of(now)} {why}", file=sys.stderr)
                facts = now
            if output := update["output"]:
                if output["after_gap"]:
                    print("[gpud: some output is no longer kept]", file=sys.stderr)
                text = decoders[output["stderr"]].decode(bytes(output["data"]))
                show(sys.stderr if output["stderr"] else sys.stdout, text)
            if update["result"]:
                return facts, update["result"]
    if facts.get("receipt"):
        raise endings.explain(endings.title_of(facts), facts)
    if message and message["Err"].get("reason") == "crashed":
        raise endings.explain_crash(endings.title_of(facts), facts["recovery"]["crash"])
    raise session.error_of(message and message["Err"])


def _of_other_work(facts: dict[str, Any], result: dict[str, Any]) -> Any:
    """Typed training gives its last step's report. A command that has failed raises."""
    if result["end"] is not None and result["end"]["exit_code"] != 0:
        raise endings.explain(endings.title_of(facts), facts)
    return result["training"]


def _load(learner: Learner, failure: bytes | None, result: Any) -> Any:
    if failure is not None:
        raise learner.revived(_as_payload(failure), fatal=False)
    data, proxies = result
    return learner.load(_as_payload(data), _Resolver(learner, proxies))


class _Resolver:
    """A kept result has keys of its own for the objects that stay in the worker."""

    def __init__(self, learner: Learner, proxies: dict[int, Proxy]) -> None:
        self._learner, self._proxies = learner, proxies
        self.gpus, self.open_handle = learner.gpus, learner.open_handle

    def resolve(self, *reference: Any) -> object:
        is_root = reference[0] == ROOT
        return self._learner.root() if is_root else self._proxies[reference[0]]


def _as_payload(data: bytes) -> Payload:
    return memfds.write([data]) if data.startswith(payload.MAGIC) else data
