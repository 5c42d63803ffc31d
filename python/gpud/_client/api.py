"""Defines the public functions for learners and handles, such as `learner` and `share`."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast, overload

from gpud import _adapters
from gpud._client import copies, disk, handle, keywords, second_import, session
from gpud._client.handle import Handle
from gpud._client.launch import Launch
from gpud._client.learner import Learner
from gpud._client.options import Duration, Options, Size, device_text
from gpud._client.request import label_of
from gpud._client.status import LearnerInfo, Status, parse_learner, parse_status
from gpud._mirror import environment
from gpud._mirror.context import Context
from gpud._pickling import diagnosis
from gpud._pickling.pickling import Pickler
from gpud._pickling.stored_globals import Storer
from gpud._reclaim import methods
from gpud._remote.protocols import is_factory, not_a_factory
from gpud._remote.proxy import LearnerProxy, Proxy
from gpud._system import grant, import_hooks, origins
from gpud._system.datagrams import Fd
from gpud._system.errors import InvalidRequest, NoSuchLearner, TransferError
from gpud._system.receipt import Receipt, own_receipt

T = TypeVar("T")

#: Stands for an argument that was left out. None may be a learner that was never made.
NOTEBOOK: Any = ...

_named: weakref.WeakValueDictionary[str, LearnerProxy] = weakref.WeakValueDictionary()


@keywords.checked
def learner(
    model: object,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    device: object = None,
    gpus: int = 1,
    seed: int | None = None,
    keep: bool = False,
    replace: bool = False,
    memory: Size = None,
    exclusive: bool = False,
    queue_timeout: Duration = None,
    recover: Duration = None,
) -> LearnerProxy:
    """Puts `model` into a new worker process, and returns a proxy for it.

    A function, class or partial is called there with `args` and `kwargs`. Any other object, or the
    value of a handle, is copied there. An option that the function also takes is refused as
    ambiguous, unless the function has been given its own.

    A learner of this session that already has `name` is parked, and ends once the new one is built.
    `device` is "cpu", "cuda", "cuda:N", a UUID or a list of them; without it, the `gpus` visible
    GPUs with the most free memory are taken. In the worker they are cuda:0, cuda:1 and so on.

    Calls draw from this process's random generators, unless `seed` gives the learner its own. With
    `keep` it outlives this process, and `gpud.attach(name)` finds it; taking the name of a kept
    learner needs `replace`.

    `memory` is reserved on each device, CUDA context included, and is also the learner's limit.
    `exclusive` asks for GPUs with no one else on them. A learner that does not fit yet waits its
    turn, for at most `queue_timeout`.

    With `recover`, a call ends with a snapshot if the last is older than that. After a crash the
    call raises `WorkerDied`, and the learner is back at that snapshot.
    """
    options = Options(name, device, gpus, seed, memory, exclusive, queue_timeout, recover)
    if (args or kwargs) and not is_factory(model) and not isinstance(model, Handle):
        raise not_a_factory(model)
    if keep and name is None:
        raise InvalidRequest("a kept learner needs a name", "add name=..., for gpud.attach to find")
    if (stand_in := second_import.stand_in()) is not None:
        return cast(LearnerProxy, stand_in)
    launch = Launch(options, label_of(model), "create", model, args, dict(kwargs or {}))
    old = None if name is None else _named.get(name)
    replaces = old is not None and not target_of(old, "learner")[0].has_ended
    try:
        proxy: LearnerProxy = launch.create(bool(keep), bool(replace))
        if name is not None:
            _named[name] = proxy
    except BaseException:
        # A notebook keeps the traceback, and so the proxy, which would keep the learner alive.
        launch.discard(replaces)
        raise
    return proxy


def attach(name: str) -> LearnerProxy:
    """The learner with this name: one of this session's, or one that was made with `keep=True`.

    An id reaches any learner of yours, and does not keep it alive. Leaving a `with` block on the
    result does not end the learner.
    """
    if (stand_in := second_import.stand_in()) is not None:
        return cast(LearnerProxy, stand_in)
    proxy = _named.get(name)
    is_cut_off = proxy is not None and target_of(proxy, "attach")[0].recovery.is_cut_off
    if proxy is None or is_cut_off or info(proxy).state == "ended":
        try:
            proxy = _named[name] = Learner(Context(), "attach", name=name).root()
        except session.NotFound as error:
            raise NoSuchLearner(*error.args) from None
    target_of(proxy, "attach")[0].is_borrowed = True
    return proxy


def named(name: str) -> LearnerProxy | None:
    """The proxy that this process has for a name."""
    return _named.get(name)


def ref(obj: T) -> T:
    """Marks an argument to stay in this process. The worker gets a proxy that calls back to it."""
    return cast(T, _Ref(obj))


class _Ref:
    def __init__(self, obj: object) -> None:
        self._obj = obj

    def _gpud_reduce_(self, pickler: Pickler) -> Any:
        if pickler.lend is None:
            raise TransferError(
                "a gpud.ref can only be passed to a call", "share the object itself"
            )
        return pickler.lend(self._obj)


def push(learner: Proxy, *names: str) -> None:
    """Gives a learner these globals as you have them, in place of what it has made of them."""
    own, _ = target_of(learner, "push")
    if missing := [name for name in _of_globals(names, "push") if name not in origins.main()]:
        raise InvalidRequest(f"you have no global named {missing[0]!r}", "check its spelling")
    own.push(list(names))


def pull(learner: Proxy, *names: str) -> None:
    """Makes these globals of yours as the learner has them. A model is changed in place."""
    own, _ = target_of(learner, "pull")
    own.pull(_of_globals(names, "pull"))


def _of_globals(names: tuple[object, ...], function: str) -> list[str]:
    if not names or not all(type(name) is str for name in names):
        raise InvalidRequest(
            f"gpud.{function} takes the names of globals", f'write gpud.{function}(learn, "model")'
        )
    return list(map(str, names))


def hide_gpus() -> None:
    """Keeps this process off CUDA, while its workers still get their GPUs. Call it first of all.

    torch still reports a GPU here. A tensor that is moved to it stays on the host, and goes to the
    GPU when it reaches a worker.
    """
    # A module that begins with this call is imported in workers too.
    if grant.is_in_a_learner():
        return
    if any(adapter.holds_a_context() for adapter in _adapters.active()):
        hint = "restart, and call gpud.hide_gpus() before anything uses the GPU"
        raise InvalidRequest("this process has already initialised CUDA", hint)
    os.environ[environment.HIDDEN] = environment.visible_gpus(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import_hooks.when_imported(
        "torch", lambda: _adapters.for_module("torch").hide_gpus(), hide_gpus
    )


def target_of(proxy: object, function: str) -> tuple[Learner, int]:
    """A proxy's learner, and its object's key there."""
    if not isinstance(proxy, Proxy):
        raise InvalidRequest(
            f"gpud.{function} takes a proxy, and this {type(proxy).__name__} is a local object",
            "pass what gpud.learner returned, or an object reached through it",
        )
    return cast(Learner, proxy._gpud_state.peer), proxy._gpud_state.key


def destroy(learner: object) -> Receipt:
    """Kills a learner's worker, waits until its memory is back, and says what was freed.

    It works in every state, from any thread, and through any of the learner's proxies. A second
    destroy returns the same receipt. A name or an id means what it does to `gpud.attach`.

    An ordinary model, optimiser, tensor or trainer has its memory freed in this process, except for
    data and for what a variable names or another object holds.
    """
    if issubclass(type(learner), Proxy):
        return target_of(learner, "destroy")[0].destroy()
    if type(learner) is not str:
        return methods.destroy(learner)
    own = session.current()
    named = [each for each in own.all_learners() if each["name"] == learner]
    # Never another session's, which may be a notebook that only happens to use the same name.
    ours = [each for each in named if own.owns(each)]
    kept = [each for each in named if each["kept"] and each["uid"] == os.geteuid()]
    if found := ours or kept:
        return _destroy_each([each["id"] for each in found])[-1]
    with contextlib.suppress(session.NotFound, InvalidRequest):
        if own.ask("info", id=learner)["id"] == learner:
            return _destroy_each([learner])[0]
    if (ended := _named.get(learner)) is not None:
        return destroy(ended)
    raise NoSuchLearner(
        f"{learner!r} is no id, and names neither a learner of this session nor a kept one",
        "gpud.status() lists the learners, with their ids",
    )


def destroy_all() -> list[Receipt]:
    """Destroys every learner of this session, except those made with `keep=True`."""
    own = session.current()
    return _destroy_each([each["id"] for each in own.all_learners() if own.owns(each)])


def _destroy_each(ids: list[str]) -> list[Receipt]:
    own = session.current()
    # All at once, so that the waits for their memory overlap.
    for id in ids[1:]:
        own.notify("destroy", id)
    here = {each.id: each for each in list(own.learners)}
    return [
        here[id].destroy() if id in here else own_receipt(own.ask("destroy", id=id)["receipt"])
        for id in ids
    ]


@overload
def park(*, with_loss: bool = False) -> None: ...
@overload
def park(learner: Proxy, *, with_loss: bool = False) -> Receipt: ...
def park(learner: object = NOTEBOOK, *, with_loss: bool = False) -> Receipt | None:
    """Copies a learner to host memory, ends its worker, and says what that freed.

    Its next use, through any of its proxies, brings it back in a fresh worker. What the learner,
    its proxies and its `%%gpud` cells do not reach is gone. If it cannot be copied, it stays as it
    was. So it does if it would lose threads, child processes or random state, unless `with_loss`.

    With no learner, in the gpud kernel, it parks the notebook when the cell ends.
    """
    if learner is NOTEBOOK:
        methods.ask_for_parking("gpud.park()", bool(with_loss))
        return None
    own = target_of(learner, "park")[0]
    receipt = own.park(with_loss=with_loss)
    disk.check_room(own.title, own.facts)
    return receipt


def move(learner: Proxy, device: object) -> Receipt:
    """Parks a learner and brings it back on `device`. Returns what leaving the old one freed."""
    own = target_of(learner, "move")[0]
    if device is None:
        raise InvalidRequest("gpud.move needs a device", 'give one such as "cuda:1" or "cpu"')
    receipt = own.park(device_text(device))
    own.call("root")
    return receipt


def apply(proxy: Proxy, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `fn(obj, *args, **kwargs)` in the worker, where `obj` is what `proxy` stands for."""
    own, key = target_of(proxy, "apply")
    return own.call("apply", key, fn, args, kwargs)


def fetch(proxy: Proxy) -> Any:
    """A copy of a worker's object in this process, with every tensor on the CPU."""
    own, key = target_of(proxy, "fetch")
    return copies.read(own, lambda source: source.call("fetch", key))


@overload
def share(value: Proxy) -> Handle[Any]: ...
@overload
def share(value: T) -> Handle[T]: ...
def share(value: object) -> Handle[Any]:
    """Copies a value once into host memory, where every worker can map it.

    Given a proxy, it stores the worker's object without passing it through this process.
    """
    if isinstance(value, Handle):
        return value
    if isinstance(value, Proxy):
        own, key = target_of(value, "share")
        memfd = copies.read(own, lambda source: source.call_unloaded("share", key))
        assert isinstance(memfd, Fd)
        return handle.store(memfd, value._gpud_state.type_name)
    hint = "share only the data, and create that part inside the worker"
    pickler = diagnosis.pickle_or_explain(value, Storer, lambda: [("value", value)], hint)
    return handle.store(pickler.parts.write_memfd(), label_of(value), pickler)


def info(learner: Proxy) -> LearnerInfo:
    """A learner's id, name, process, state, devices and memory. It never waits for a call."""
    return parse_learner(target_of(learner, "info")[0].describe())


def status() -> Status:
    """The machine: its devices, and everyone's learners and handles."""
    return parse_status(session.current().ask("status"))
