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
    """Queues a call in a learner, and returns at once.

        gpud.submit(learn.fit, 10)     # a method of any proxy
        gpud.submit(model, batch)      # a proxy's object itself
        gpud.submit(train, learn, 10)  # train(obj, 10), as under gpud.apply

    Calls run one at a time, in order, and one that raises does not stop the next. Those of a kept
    learner go on even if this process is killed. Ctrl-C in `submit` cancels that call.

    Args:
        fn: A proxy's method, a proxy, or a function whose first argument is a proxy.
        args, kwargs: Its arguments. They are taken as they are now, and so are your globals and
            modules' variables. A handle among them may be released at once.

    Returns:
        A `Future`. Its result is a copy or a proxy, and never your own object.

    Raises:
        InvalidRequest: `fn` is none of those three.
        TransferError: An argument cannot be sent. For a kept or attached learner, that includes a
            generator, an open file, an event, a queue and a `gpud.ref`.

    Waiting:
        - An ordinary call, such as reading `learn.model`, waits for the submitted ones, and says so
          after 3 s. Writing `learn.fit` to submit a method does not wait, provided that you already
          had the proxy when the queue was last empty.
        - `submit` itself waits while the learner runs another client's work, and while about 150 of
          your calls are queued. After 32 calls with objects in their arguments, it lets the queue
          run empty once, to free those.
        - What the calls change in your objects comes back when the queue is empty, before the last
          future completes.

    How a submitted call differs:
        - It gets seeds derived from your generators, which stay as they are. A learner with `seed`
          goes on with its own stream.
        - `input`, `getpass`, `sys.stdin` and `breakpoint()` raise `EOFError`.
        - The directory, variables and settings that it sets stay in the worker, as do pyplot's
          figures.
        - An object that has stayed in your process since an earlier call works while your process
          lives, and raises `gpud.Error` afterwards.
        - A global whose name is computed, and that the learner lacks, raises `TransferError`. Send
          it first with `gpud.push`.
        - If a module of yours makes different arrays at each import, such as random ones, the
          worker must get yours. So its first import of that module raises `TransferError` once your
          process has gone. Use the module in an ordinary call first.
        - Log records and what a notebook displays go to your process while it lives. A wait shows
          them as text, with fastai's table of metrics.
        - A kept or attached learner appends to your log files itself, as of
          `logging.basicConfig(filename=...)`, with the handler's format, level and filters. It does
          not rotate them. Any other handler, or one of a class of your own, gets records only while
          your process lives.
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
    """Cancels all that any process has submitted to a learner. The learner lives.

        gpud.cancel("net")

    Each call is cancelled as its `Future` would cancel it. Training that the `gpud` command or gRPC
    has started stops between two steps.

    Args:
        learner: A proxy, or a name or an id as for `gpud.attach`.

    Raises:
        NoSuchLearner: There is no such learner.
    """
    _ask("cancel_work", id=_find(learner, "cancel")[1])


def wait(learner: Proxy | str) -> Any:
    """Shows the output of a learner's submitted work, waits for it, and returns the last result.

        result = gpud.wait("net")  # in any process of yours

    A wait covers every call after the last one that someone has waited for, or whose future has
    been read. Waiting again gives the same, until more is submitted. Ctrl-C stops only the wait.

    It leaves out the output that this process has shown already. The last 256 KiB of output are
    kept, and it says if there was more. The learner keeps a copy of the last result in host memory.
    Objects in that which stay behind proxies are handed out once, and freed with those proxies. A
    wait brings a parked learner back, and so may queue for room.

    Args:
        learner: A proxy, or a name or an id as for `gpud.attach`.

    Returns:
        The last call's result. For `gpud train` it is the last step's report as a dict, and for a
        command it is None.

    Raises:
        Exception: The first error of a call that no one has seen. Later errors are in the output.
        concurrent.futures.CancelledError: The work was cancelled.
        WorkerDied: The worker was lost, or a command's status was not 0. With `recover`, waits
            report a crash until more is submitted.
        DaemonError: There is no such work. Or the learner has gone back to a snapshot, and no
            longer knows what was submitted after that. The error then says how the last work before
            the snapshot ended.
        NoSuchLearner: There is no such learner.

    After the learner has ended:
        If a kept learner dies with work that no one has waited for, or a detached command ends, the
        daemon keeps its end and its output under its name, for `gpud wait` and `gpud logs` too.
        That lasts through restarts of the daemon, which does not exit for being idle until someone
        has waited. It goes with a new kept learner of that name, with `gpud stop`, and with a
        reboot. Each user has at most 32 such ends.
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
