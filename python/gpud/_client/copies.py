"""Reads from a parked learner that is not admitted, through a disposable copy of it on `cpu`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from gpud._client.learner import Learner
from gpud._mirror.context import Context
from gpud._remote.proxy import Lease
from gpud._system.errors import NotAdmitted

T = TypeVar("T")


class _Copy(Learner):
    """It passes for the original's client, so that the keys of that one's proxies work."""

    def __init__(self, original: Learner) -> None:
        super().__init__(Context(seeds={}), "create", request={"copy_of": original.id})
        self._original = original
        self.connection.token = original.connection.token
        self._parking.own = self.facts["parkings"]
        with original.connection.lock:
            edits = original._context.copies.take_edits()
            original._context.copies.put_back(edits)
        self._context.copies.put_back(edits)

    def leases(self) -> list[Lease]:
        return self._original.leases()


def read(learner: Learner, call: Callable[[Learner], T]) -> T:
    """Makes a call that changes nothing and returns no proxy."""
    try:
        return call(learner)
    except NotAdmitted:
        # The learner's own code may have raised it.
        if learner.describe()["state"] != "parked":
            raise
    copy = _Copy(learner)
    try:
        return call(copy)
    finally:
        copy.destroy()
