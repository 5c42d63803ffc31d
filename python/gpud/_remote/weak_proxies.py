"""Defines a proxy that does not keep its learner alive, for a variable that a call has filled."""

from __future__ import annotations

from typing import Any

from gpud._remote import classes
from gpud._remote.protocols import SPECIAL_METHODS
from gpud._remote.proxy import Proxy, _proxy_class
from gpud._system.errors import LearnerDestroyed


class WeakProxy(Proxy):
    """Its state is a `Claim` of `_mirror/lazy_models.py`, which finds the learner at each use."""

    __slots__ = ()
    _gpud_state: Any

    def __repr__(self) -> str:
        try:
            return super().__repr__()
        except LearnerDestroyed:
            return f"<gpud proxy of a {self._gpud_state.type_name} whose learner has ended>"

    def _gpud_reduce_(self, pickler: object) -> Any:
        return self._gpud_state.as_value().reduced


def class_like(proxy: Proxy) -> type[Proxy]:
    special = tuple(name for name in SPECIAL_METHODS if name in vars(type(proxy)))
    return _proxy_class(WeakProxy, special, classes.is_tensor(proxy._gpud_state.type_name))


def is_one(value: object) -> bool:
    return issubclass(type(value), WeakProxy)


def as_sent(owner: object, name: str, value: Any, side: object) -> Any:
    """What a worker gets for an attribute of a notebook's class, or with no owner for a global."""
    return value._gpud_state.as_member(owner, name, side) if is_one(value) else value
