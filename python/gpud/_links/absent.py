"""Defines what takes the place of a value that a change brings, if that value cannot travel."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

from gpud._adapters.protocols import loading
from gpud._pickling import pickling
from gpud._remote.protocols import ROOT
from gpud._system.errors import TransferError


class Absent:
    """Any use of it raises, and says why."""

    __slots__ = ("_gpud_learner", "_gpud_why")

    def __init__(self, message: str, hint: str) -> None:
        self._gpud_why = message, hint
        self._gpud_learner: Any = None

    def _gpud_refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TransferError(*self._gpud_why)

    __call__ = __iter__ = __len__ = __getitem__ = __setitem__ = __contains__ = _gpud_refuse
    __enter__ = __exit__ = __str__ = __next__ = _gpud_refuse

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._gpud_refuse()

    def __repr__(self) -> str:
        return f"<gpud: {self._gpud_why[0]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Absent, self._gpud_why

    def _gpud_reduce_(self, pickler: pickling.Pickler) -> tuple[Any, ...]:
        learner = self._gpud_learner and self._gpud_learner()
        if learner is not None and learner is pickler.destination:
            return pickling.resolve, (ROOT,)
        return self.__reduce__()


def for_unsendable(value: object, error: object, name: str = "") -> Absent:
    what = f"`{name}`" if name else f"this {type(value).__name__}"
    return Absent(
        f"{what} stayed in the process that made it, since it cannot be sent: {error}",
        "create it where it is used",
    )


def for_the_learner(type_name: str) -> Absent:
    """A callback often refers to its learner. A proxy there would keep the learner alive."""
    absent = Absent(f"this {type_name} is the learner itself", "use what gpud.learner returned")
    absent._gpud_learner = weakref.ref(loading.receiver)
    return absent
