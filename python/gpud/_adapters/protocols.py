"""Defines the interfaces between adapters and the code that pickles and loads values."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

from gpud._system.datagrams import Fd


class Pickler(Protocol):
    #: Whether the receiver is a worker, which may take values that would make a CUDA context.
    keep_devices: bool
    #: Set for a snapshot, which keeps what a copy loses: views, hooks and whole storages.
    snapshot: Snapshot | None
    #: How to send an object that stays in the client, if the value is a call.
    lend: Callable[[object], Any] | None
    #: How to send a part of a figure, if both sides then keep that figure alike.
    twin: Callable[[Any, Any], Any] | None
    #: The adapter's own notes, such as which tensors share memory.
    scratch: dict[object, Any]
    #: The instances that have been pickled so far.
    seen: list[Any]
    #: Each is called once the value is pickled. If one returns True, the value is pickled again.
    second_passes: set[Callable[[Any], bool]]

    @property
    def maps_files(self) -> bool:
        """Whether the value is loaded at once, so that a mapped file can be sent as its name."""


class Snapshot(Protocol):
    #: Tensors whose autograd graphs are left behind.
    tensors_with_graphs: list[Any]

    def store(self, storage: Any, stays_on_host: bool = False) -> object:
        """An object to pickle in place of this storage, whose bytes are written separately."""


class Receiver(Protocol):
    """Resolves the references in a value that is being loaded."""

    #: How many GPUs this process has as a worker. None in a client.
    gpus: int | None

    def open_handle(self, handle_id: str) -> Fd: ...

    def resolve(self, *reference: Any) -> object: ...


class _Loading(threading.local):
    receiver: Receiver | None = None


loading = _Loading()


def gpus_of_receiver() -> int | None:
    return None if loading.receiver is None else loading.receiver.gpus


class Generator(Protocol):
    #: The module that must have been imported for this generator to exist.
    module: str

    def mark(self) -> object:
        """A value that changes with the state. It is read twice a call, so it must be cheap."""

    def get(self) -> Any:
        """The state, in built-in types only."""

    def set(self, state: Any) -> None: ...

    def seed(self, seed: int) -> None: ...

    def draw(self) -> int: ...

    def place(self) -> object:
        """Its place in its block of numbers. A draw changes that, and `divert` does not."""

    def divert(self) -> Callable[[], None]:
        """Switches to numbers that are unrelated to the next ones. Returns what switches back."""

    def set_on_device(self, state: Any) -> None:
        """Takes only that part of a state from which a GPU draws."""
