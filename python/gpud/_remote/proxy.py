"""Defines proxies, which forward calls, attributes and operators to another process's object."""

from __future__ import annotations

import contextlib
import copy
import functools
import html
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, cast

from gpud import _adapters
from gpud._pickling import pickling
from gpud._remote import classes, copying
from gpud._remote.edits import Step
from gpud._remote.protocols import ROOT, SPECIAL_METHODS, Marker
from gpud._system.errors import LearnerDestroyed, TransferError, WorkerDied
from gpud._system.receipt import Receipt

#: Tools probe objects for special names. Only these are worth a call to a worker that may be busy.
_FORWARDED_DUNDERS = ("__name__", "__qualname__")
_set_class = vars(object)["__class__"].__set__


class Peer(Protocol):
    """The other process: a learner, or for `gpud.ref` the client."""

    @property
    def title(self) -> str: ...

    def call(self, operation: str, *arguments: Any) -> Any: ...

    def read(self, owner: Lease, step: Step, operation: str, *arguments: Any) -> Any:
        """Reads a part of `owner`. Changes to the returned copy are meant for the original."""

    def call_if_idle(self, function: Callable[[Any], Any], key: int) -> Any: ...


class Learner(Peer, Protocol):
    """The peer of a proxy in a client."""

    @property
    def whereabouts(self) -> str: ...

    def destroy(self) -> Receipt: ...

    def park(self) -> Receipt: ...

    def enter_block(self) -> None: ...

    def leave_block(self) -> None: ...


@dataclass(eq=False)
class Lease:
    """Keeps an object alive in the other process, without keeping that process alive."""

    key: int
    release: Callable[[int, int], None] | None
    #: How many times the object has been sent.
    count: int = 0

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then, modules may have lost their variables.
        if not is_finalizing() and self.key != ROOT and self.release is not None:
            self.release(self.key, self.count)


@dataclass(eq=False)
class State:
    peer: Peer
    lease: Lease
    type_name: str
    #: The attributes that are known to be methods.
    methods: set[str] = field(default_factory=set)

    @property
    def key(self) -> int:
        return self.lease.key

    @property
    def learner(self) -> Learner:
        return cast(Learner, self.peer)


class Proxy:
    """Stands for an object in a worker, and forwards calls, attributes, items and operators.

        model = learn.model  # a proxy
        model(batch)         # a copy of the output

    The worker keeps the object until you drop the proxy. Proxies are safe to use from several
    threads, and a learner runs one call at a time. docs/like-local.md has the general rules.

    What you get:
        - Numbers, strings, paths, enums, sentinels, dates, tensors that are not Parameters, arrays,
          pandas objects and PIL images are copied. JAX and CuPy arrays become numpy's. A result of
          1 MiB or more may be mapped, so `clone()` it before a `resize_`.
        - Lists, tuples, dicts, sets, deques, their subclasses and fastcore's `L` keep their type,
          and come element by element. So does a dataclass or `SimpleNamespace` that a call returns.
        - Anything else is a proxy.
        - If a result includes a container or an array that you passed in, you get your original
          back. The exception is a container that holds a model, a handle or another object that you
          would get a proxy for.

    Changing a copy:
        - A change to a list, dict, set or record that the learner still holds is sent ahead of your
          next call. So is a write to a tensor, array, table or image whose memory it still holds.
        - If you have made a call between reading and changing, writes to a dict or a field and list
          appends apply, as does a write to a tensor or array that the worker has not changed. Other
          changes raise.
        - A change to a tensor's shape raises, and so does putting a copy inside itself. An array of
          over 1 MiB is read-only.
        - A copy does not show the worker's later changes, so read it again.
        - If you pass back a copy that still equals what the learner holds, the call gets the
          learner's own object, and from then on changes travel both ways. A view of such a copy, or
          an entry of a `state_dict()`, is on the learner's memory. A copy that differs by then goes
          as a separate value.
        - Each such copy that you hold is checked before every call. To keep a long log at no cost,
          copy its entries, as in `log.append(dict(learn.metrics))`.

    Using a proxy as its object:
        - `isinstance` answers for the object, without a call. `type` gives the proxy's class.
        - `print` shows the object's text, which brings back a parked learner. The `repr` of a
          learner says where it is.
        - `copy.copy` and `copy.deepcopy` give a proxy of a copy in the same learner.
        - A torch function of a Parameter's proxy, such as `nn.init.zeros_(model.bias)`, runs where
          its first tensor is.
        - Whatever needs its address raises, as `safetensors`, native extensions and
          `local.data = proxy` do. Pass `proxy.detach()` or `model.state_dict()`.
        - Making a scheduler for an optimiser's proxy raises. Make it there, with `gpud.apply`.

    Arguments that are tied to a process:
        - Generators, open files, queues and the like stay in your process. See `gpud.ref`.
        - A `numpy.memmap`, a view of one or a tensor over one is the same file, mapped again. It is
          copied if the file has been deleted. A manager's proxy connects to its manager.
        - A lock that is an object's attribute arrives as a new, free lock. Any other lock, a
          condition, a future, a pipe, a socket or a running thread raises `TransferError`.
        - A class's `__getstate__` or `__reduce__` runs, and the attributes that it drops are put
          back. Left out are those that cannot be sent, open files, those past 4 MiB in all, and
          what a library's class replaces, such as Lightning's `trainer`.
        - A set may have another order, and a pid, a descriptor or a pointer is only a number.
        - So is an `id`, with two exceptions where it is sent as a number along with its object. A
          list, set or dict that begins with it, and is not in a result, has the `id`s of the
          copies. Otherwise your own code's `id` of that copy raises `TransferError`, if the copy
          allows weak references. In Debian's and Ubuntu's Python, gpud does not recognise the `id`
          of one of your process's classes.
    """

    # Subclasses have the slots, since that of a tensor's proxy must have a tensor's layout.
    __slots__ = ()
    _gpud_state: State

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The object's class, which `isinstance` asks for. `type` gives the proxy's."""
        if classes.sees_the_proxy(frame := classes.asker(sys._getframe().f_back)):
            return type(self)
        if type(self) is _parked_proxy_class():
            with contextlib.suppress(LearnerDestroyed, WorkerDied):
                self._gpud_state.peer.call("root")
        return classes.find(self._gpud_state.type_name, type(self), frame)

    def __getattr__(self, name: str) -> Any:
        state = self._gpud_state
        if name not in state.methods:
            is_special = name.startswith(("__", "_ipython_", "_repr_")) and name.endswith("_")
            if is_special and name not in _FORWARDED_DUNDERS:
                raise AttributeError(f"a gpud proxy does not forward {name!r}; use gpud.apply")
            classes.refuse_address(state.type_name, name)
            value = state.peer.read(state.lease, ("attribute", name), "attribute", state.key, name)
            if value is not Marker.METHOD:
                return value
            state.methods.add(name)
        return Method(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        state = self._gpud_state
        state.methods.discard(name)
        state.peer.call("apply", state.key, _setters(value)[0], (name, value), {})

    def __delattr__(self, name: str) -> None:
        state = self._gpud_state
        state.methods.discard(name)
        state.peer.call("apply", state.key, delattr, (name,), {})

    def __dir__(self) -> list[str]:
        state = self._gpud_state
        return sorted(
            {*(state.peer.call_if_idle(dir, state.key) or state.methods), *dir(type(self))}
        )

    def __repr__(self) -> str:
        state = self._gpud_state
        text = state.peer.call_if_idle(repr, state.key)
        return text or f"<gpud proxy of a {state.type_name} in {state.peer.title}>"

    def __copy__(self) -> Any:
        state = self._gpud_state
        return state.peer.call("apply", state.key, copy.copy, (), {})

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        state = self._gpud_state
        shared = copying.Memo, id(state.peer)
        arguments = (memo.get(shared),)
        made, memo[shared] = state.peer.call("apply", state.key, copying.deepcopy, arguments, {})
        return made

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TransferError(
            f"this {self._gpud_state.type_name} is in a worker, and cannot be pickled",
            "gpud.fetch(proxy) copies it here; gpud.apply(proxy, torch.save, path) saves it there",
        )

    def _gpud_reduce_(self, pickler: pickling.Pickler) -> tuple[Any, ...]:
        state = self._gpud_state
        if pickler.destination is not state.peer:
            raise TransferError(
                f"this {state.type_name} is in {state.peer.title}, and cannot be sent elsewhere",
                "send gpud.share(proxy) or gpud.fetch(proxy) instead",
            )
        return pickling.resolve, (state.key,)

    if TYPE_CHECKING:
        # Each proxy's class gets those special methods that its object has.
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...


class LearnerProxy(Proxy):
    """The proxy that `gpud.learner` returns. It forwards all names but `destroy` and `purge`.

        with gpud.learner(Trainer, data) as learn:
            learn.fit(epochs=3)

    A learner that is not kept comes to a normal end with its `with` block, when its last proxy is
    dropped, or when your process exits. Its submitted calls finish, and then its worker does what
    Python does at its exit, still under its memory limit.

    A normal end:
        - The block, or your exit, waits for it. After a dropped proxy your next new learner waits
          up to 5 s, and so does `gpud.learner` after a factory has raised.
        - A thread or `multiprocessing` child that never finishes keeps the worker for ever. It is
          named on standard error after 3 s, and Ctrl-C or a destroy ends the wait.
        - A `subprocess` that is still running has its input closed. It is killed and named after
          30 s, or after 5 s of being idle. One that reads a pipe gets 5 min and 30 s. To let one
          take longer, wait for it in your own code.
        - Other processes, such as those of `os.fork` or a shell's `&`, are killed without a word.
        - A worker that is in any other call, or in detached training, is killed unless that ends
          within 2 s, and you are told.
        - The `__del__` of a copy never runs, since its original is still in use.
        - A parked learner comes back for its end only if it has finalisers.
        - The `SharedMemory` and semaphores that a learner has created are removed, however it ends.
        - A forked child that leaves its parent's `with` block ends nothing.
    """

    __slots__ = ()

    def destroy(self) -> Receipt:
        """Kills the worker and waits until its memory is back: the same as `gpud.destroy`."""
        return self._gpud_state.learner.destroy()

    def purge(self) -> Receipt:
        """Frees all of the device's memory and keeps the model: the same as `gpud.park`."""
        return self._gpud_state.learner.park()

    def __enter__(self) -> LearnerProxy:
        self._gpud_state.learner.enter_block()
        return self

    def __exit__(self, *exception: object) -> None:
        self._gpud_state.learner.leave_block()

    def __repr__(self) -> str:
        state = self._gpud_state
        return f"<gpud {state.learner.title}: {state.type_name}, {state.learner.whereabouts}>"

    def _repr_html_(self) -> str:
        return f"<code>{html.escape(repr(self))}</code>"


class Method:
    """A method of an object in a worker."""

    __slots__ = ("__name__", "__self__")

    def __init__(self, owner: Proxy, name: str) -> None:
        self.__self__, self.__name__ = owner, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = self.__self__._gpud_state
        return state.peer.call("method", state.key, self.__name__, args, kwargs)

    @property
    def __func__(self) -> NoReturn:
        """A learning-rate scheduler asks for this, to wrap its optimiser's `step`."""
        raise AttributeError(
            f"{self.__self__._gpud_state.type_name}.{self.__name__} is in a worker, and cannot be "
            "wrapped here\nhint: make what wraps it there, as in "
            "scheduler = gpud.apply(optimizer, torch.optim.lr_scheduler.StepLR, step_size=10)"
        )

    def __repr__(self) -> str:
        return f"<gpud method {self.__self__._gpud_state.type_name}.{self.__name__}>"

    def _gpud_reduce_(self, pickler: pickling.Pickler) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)


def _setters(value: object) -> tuple[Callable[..., None], Callable[..., None]]:
    return (_adapters.for_type(type(value)) or _adapters.Adapter()).setters(value)


def _forward(name: str) -> Callable[..., Any]:
    def special(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        if name == "__exit__":
            args = (*args[:2], None)  # a traceback cannot travel
        state = self._gpud_state
        if name == "__getitem__":
            return state.peer.read(
                state.lease, ("item", args[0]), "method", state.key, name, args, {}
            )
        if name == "__setitem__":
            return state.peer.call("apply", state.key, _setters(args[1])[1], args, {})
        try:
            return state.peer.call("method", state.key, name, args, kwargs)
        except (LearnerDestroyed, WorkerDied):
            if name != "__str__":
                raise
        return repr(self)

    special.__name__ = special.__qualname__ = name
    return special


@functools.lru_cache(maxsize=256)
def _proxy_class(
    base: type[Proxy], special: tuple[str, ...], is_tensor: bool = False
) -> type[Proxy]:
    members = {name: _forward(name) for name in special if name not in vars(base)}
    fixed = {"__module__": "gpud", "__doc__": base.__doc__, "__hash__": object.__hash__}
    if is_tensor:
        from gpud._adapters.torch.stand_ins import StandIn

        return type(base.__name__, (base, StandIn), members | fixed)
    return type(base.__name__, (base, _Slots), members | fixed | {"__slots__": ()})


class _Slots:
    __slots__ = ("__weakref__", "_gpud_state")


def make_proxy(peer: Peer, lease: Lease, type_name: str, special: tuple[str, ...]) -> Proxy:
    # A worker counts and saves every tensor that it has, so its own proxies must not be any.
    is_tensor = lease.release is not None and classes.is_tensor(type_name)
    proxy = _proxy_class(LearnerProxy if lease.key == ROOT else Proxy, special, is_tensor)()
    object.__setattr__(proxy, "_gpud_state", State(peer, lease, type_name))
    return proxy


def _wake_then(name: str) -> Callable[..., Any]:
    def special(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._gpud_state.peer.call("root")
        except (LearnerDestroyed, WorkerDied):
            if name != "__str__":
                raise
            return repr(self)
        if name in vars(type(self)):
            return getattr(type(self), name)(self, *args, **kwargs)
        if name in _FALLBACKS:
            return _FALLBACKS[name](self, *args)
        raise TypeError(f"a {self._gpud_state.type_name} has no {name}")

    return special


#: What Python does for an object that lacks these.
_FALLBACKS: dict[str, Callable[..., Any]] = {
    "__bool__": bool,
    "__str__": str,
    "__iter__": iter,
    "__reversed__": reversed,
    "__contains__": operator.contains,
}
#: Tools compare and probe any object, which is no reason to wake a learner.
_QUIET = ("__format__", "__eq__", "__ne__", "__fspath__", "__array__")


@functools.cache
def _parked_proxy_class() -> type[Proxy]:
    names = [n for n in SPECIAL_METHODS if n not in _QUIET and n not in vars(LearnerProxy)]
    members = {name: _wake_then(name) for name in names}
    return type(
        "LearnerProxy",
        (_proxy_class(LearnerProxy, ()),),
        {"__slots__": (), "__module__": "gpud", **members},
    )


def make_parked_proxy(peer: Peer, label: str) -> Proxy:
    """A proxy for a parked learner, whose object's special methods are unknown until it is back."""
    proxy = make_proxy(peer, Lease(ROOT, None), label, ())
    _set_class(proxy, _parked_proxy_class())
    return proxy


def retype(parked: Proxy, type_name: str, special: tuple[str, ...]) -> None:
    parked._gpud_state.type_name = type_name
    _set_class(parked, _proxy_class(LearnerProxy, special))
