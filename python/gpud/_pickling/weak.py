"""Saves weak references and finalisers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from gpud._pickling import anatomy, finalisers, instances
from gpud._pickling.way import Optional, Way

_finalize: Any = weakref.finalize
#: Targets for the weak references whose own are gone. Restoring clears this when it has finished.
doomed: list[object] = []


def parts_of(reference: Any) -> tuple[Any, Any]:
    """Its target and its callback, whatever its class has made of them."""
    return weakref.ref.__call__(reference), vars(weakref.ref)["__callback__"].__get__(reference)


def _weak_reference(reference: Any) -> Way:
    target, callback = parts_of(reference)
    arguments = type(reference), Optional(target), callback
    attributes = anatomy.attributes(reference)
    return instances.of_reduced((_new_reference, arguments, attributes or None))


class _Gone:
    pass


def _target(saved: tuple[Any, ...]) -> object:
    if saved and saved[0] is not None:
        return saved[0]
    doomed.append(_Gone())
    return doomed[-1]


def _new_reference(cls: Any, target: tuple[Any, ...], callback: Any) -> Any:
    return weakref.ref.__new__(cls, _target(target), callback)


def target_of(proxy: Any) -> Any:
    try:
        return proxy.__getattribute__.__self__
    except ReferenceError:
        return None


def _weak_proxy(proxy: Any) -> Way:
    return Way((_new_proxy, ((target_of(proxy),),)))


def _new_proxy(target: tuple[Any, ...]) -> Any:
    return weakref.proxy(_target(target))


def _finalizer(finalizer: Any) -> Way:
    return Way((object.__new__, (type(finalizer),)), (_arm, finalizer.peek(), finalizer.atexit))


def _arm(finalizer: Any, task: Any, at_exit: bool) -> None:
    if task is not None:
        finalisers.arm(finalizer, task)
        finalizer.atexit = at_exit


def finalizers() -> dict[int, list[Any]]:
    """The live `weakref.finalize` objects, by the id of the object that each waits for."""
    found: dict[int, list[Any]] = {}
    for finalizer, task in list(_finalize._registry.items()):
        found.setdefault(id(task.weakref()), []).append(finalizer)
    return found


WAYS: dict[type, Callable[[Any], Way | None]] = {
    weakref.ref: _weak_reference,
    weakref.ProxyType: _weak_proxy,
    weakref.CallableProxyType: _weak_proxy,
    weakref.finalize: _finalizer,
}
