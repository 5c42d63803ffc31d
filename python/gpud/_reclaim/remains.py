"""Empties a destroyed object in place, so that no reference to it keeps anything alive."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, Generic, NoReturn, TypeVar

from gpud._memory import inspection
from gpud._reclaim import methods
from gpud._system import errors

_CLASS = vars(object)["__class__"]
_T = TypeVar("_T")


class LearnerDestroyed(errors.LearnerDestroyed, AttributeError):
    """`hasattr` must answer: a fastai callback asks its old learner as it joins a new one."""


class DestroyedObject:
    """What is left of a model, an optimiser or a trainer."""

    _gpud_name = "object"
    destroy = methods.destroy

    def __repr__(self) -> str:
        return f"<destroyed {self._gpud_name}>"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise LearnerDestroyed(f"this {self._gpud_name} has been destroyed", "make a new one")

    __call__ = __getitem__ = __setitem__ = __iter__ = __len__ = __enter__ = _refuse
    __getattr__ = __reduce_ex__ = _refuse

    def __bool__(self) -> bool:
        return True

    def _gpud_reduce_(self, pickler: object) -> Any:
        return _remains, (self._gpud_name,)


# Python changes an object's class only to one that begins with the same base.
class _DestroyedAbstract(abc.ABC, DestroyedObject):
    pass


class _DestroyedGeneric(Generic[_T], DestroyedObject):
    pass


def _remains(name: str) -> DestroyedObject:
    made = DestroyedObject()
    made._gpud_name = name
    return made


def set_class(obj: object, cls: type) -> bool:
    """False if the two are laid out differently, as a list is, or an object with slots."""
    with contextlib.suppress(TypeError):
        _CLASS.__set__(obj, cls)
    return type(obj) is cls


def empty(objects: list[Any]) -> None:
    """Ends each as the collector would, by its `__del__`, and then takes all that it has."""
    changes = [(each, cls) for each in objects if (cls := _class_for(each))]
    for each, _ in changes:
        # Python too ignores the errors of a `__del__`.
        with contextlib.suppress(Exception):
            type(each).__del__(each)
    for each, cls in changes:
        name = inspection.name_of(type(each))
        set_class(each, cls)
        # A new dict, since objects may share one.
        each.__dict__ = {"_gpud_name": name}


def _class_for(obj: object) -> type | None:
    own = type(obj)
    for cls in (DestroyedObject, _DestroyedAbstract, _DestroyedGeneric):
        if set_class(obj, cls):
            set_class(obj, own)
            return cls
    return None
