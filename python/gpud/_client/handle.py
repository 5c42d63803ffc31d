"""Defines `Handle`: a value that is copied once into host memory, and outlives every worker."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from gpud._adapters import Recipe
from gpud._client import session
from gpud._pickling import classes, pickling, stored_globals
from gpud._system.datagrams import Fd
from gpud._system.errors import HandleReleased, TransferError
from gpud._system.units import format_bytes
from gpud._wire import payload

T = TypeVar("T", covariant=True)


class Handles:
    """Resolves the handles in a value that is loaded in a client."""

    gpus: int | None = None

    def open_handle(self, handle_id: str) -> Fd:
        try:
            with session.current().exchange("open", id=handle_id) as (_, fds):
                return fds[0]
        except session.NotFound as error:
            raise HandleReleased(*error.args) from None

    def resolve(self, *reference: Any) -> object:
        raise TransferError("a shared value cannot hold a proxy")


class Handle(Generic[T]):
    """A value that `gpud.share` has stored in host memory.

        with gpud.share(data) as handle:
            scores = [fold(handle, i) for i in range(5)]

    Passed to a worker or captured by a function, it arrives as the value. Arrays and tensors are
    mapped and not copied, and writes to them stay private. A function in it uses the present
    globals of the process that shared it.

    It lasts until it is released, its `with` block ends, its last reference is dropped, or its
    session ends. After that, using it raises `HandleReleased`.

    Attributes:
        id: Its id, as `gpud handles` shows it.
        nbytes: The size of the stored value.
    """

    def __init__(self, id: str, nbytes: int) -> None:
        self.id = id
        self.nbytes = nbytes
        self._released = False
        self._needs: Sequence[object] = ()
        #: The classes of this process that the value holds copies of.
        self._classes: Sequence[type] = ()
        #: Outlines of the functions of this process's `__main__` that it holds copies of.
        self._functions: Sequence[Any] = ()

    def get(self) -> T:
        """Returns the value in this process. Arrays are mapped, and writes to them stay private."""
        self._check()
        value: T = stored_globals.load_here(self.id, Handles())
        return value

    def release(self) -> None:
        """Frees the memory, once no worker has it mapped. Releasing twice is harmless."""
        self._released, self._needs, self._classes, self._functions = True, (), (), ()
        try:
            session.current().ask("release", id=self.id)
        except session.NotFound:
            return

    def __enter__(self) -> Handle[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        size = "released" if self._released else format_bytes(self.nbytes)
        return f"<gpud handle {self.id}, {size}>"

    def __copy__(self) -> Handle[T]:
        return self

    def __deepcopy__(self, memo: object) -> Handle[T]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the id, for this user's other processes. A copy does not keep the value alive."""
        return Handle, (self.id, self.nbytes)

    def _gpud_reduce_(self, pickler: pickling.Pickler) -> tuple[Any, ...]:
        self._check()
        pickler.handles.append(self)
        reduced: tuple[Any, ...] = pickling.handle_value, (self.id,)
        if self._functions and pickler.define is not None:
            reduced = stored_globals.reduce(self.id, self._functions)
        if self._classes and pickler.define is not None:
            # The stored copies have the globals of their time, so the present classes go first.
            return pickling.with_classes, (self._classes, Recipe(*reduced))
        return reduced

    def _plain_reduce(self) -> tuple[Any, ...] | None:
        """What `_gpud_reduce_` gives for a value that needs none of this process's definitions."""
        is_plain = not (self._released or self._functions or self._classes)
        return (pickling.handle_value, (self.id,)) if is_plain else None

    def _check(self) -> None:
        if self._released:
            raise HandleReleased(f"handle {self.id} has been released", "share the value again")


def store(memfd: Fd, label: str, pickler: pickling.Pickler | None = None) -> Handle[Any]:
    """Stores a memfd with the daemon. The handles that its `pickler` has met are kept alive."""
    owner = session.current()
    needs: Sequence[Any] = pickler.handles if pickler else ()
    try:
        with owner.exchange("store", memfd, label=label) as (stored, _):
            handle: Handle[Any] = Handle(stored["id"], stored["nbytes"])
            handle._needs, handle._classes = needs, classes.named_in(payload.unpack(memfd, 1)[0])
            inner = [function for each in needs for function in each._functions]
            handle._functions = inner + (stored_globals.outlines(pickler) if pickler else [])
            weakref.finalize(handle, owner.notify, "release", handle.id).atexit = False
    finally:
        memfd.close()
    return handle
