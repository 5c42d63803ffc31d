"""Chooses how to send an instance, so that it arrives with the state that a snapshot would keep.

1. What exists to communicate stays with the caller, and Python's own objects have their own ways.
2. A class that has its own pickling is asked first, since it may know what is too large to send.
   What that drops is put back if it can be sent.
3. Any other object is left to pickle, unless pickle would run its class's code while it is empty.
"""

from __future__ import annotations

import collections
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpud import _adapters
from gpud._pickling import anatomy, classes, compiled, instances, sentinels, standard, tied
from gpud._pickling.way import Optional
from gpud._system import origins

if TYPE_CHECKING:
    from gpud._pickling.pickling import Pickler

Reducer = Callable[[Any, "Pickler"], Any]

_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")
_PROTOCOL = ("__setstate__", "__getnewargs__", "__getnewargs_ex__")
#: pickle runs these on an object that has no attributes yet.
_RUN_EARLY = ("__getattr__", "__getattribute__")
_SMALL = (int, float, bool, type(None))
_EMPTY = (dict, list, set, collections.OrderedDict)

#: By the id of a class, with a weak reference that removes the entry.
_reducers: dict[int, tuple[Reducer, object]] = {}
#: By id, the classes whose instances are left to pickle, and whether an empty one is an exception.
plain: dict[int, bool] = {}


def reducer_of(cls: type) -> Reducer:
    if (known := _reducers.get(key := id(cls))) is None:
        forget = functools.partial(_forget, _reducers, plain, key)
        known = _reducers[key] = _choose(cls), weakref.ref(cls, forget)
        is_usual = _adapters.for_type(cls) is None and not hasattr(cls, "__del__")
        if (
            known[0] in (_by_pickle, _unless_empty)
            and is_usual
            and anatomy.is_written_in_python(cls)
        ):
            plain[key] = known[0] is _unless_empty
    return known[0]


def _forget(reducers: dict[int, Any], others: dict[int, bool], key: int, _: object) -> None:
    reducers.pop(key, None)
    others.pop(key, None)


def _choose(cls: Any) -> Reducer:
    if (special := tied.reducer_of(cls)) is not None:
        return special
    if (find := standard.finder(cls)) is not None:
        return lambda obj, _: instances.as_reduced(find(obj))
    if issubclass(cls, enum.Enum):
        return _by_pickle if _is_installed(cls) else classes.reduce_member
    if cls.__module__ == compiled.HOME and cls.__name__ == "OptimizeContext":
        return lambda obj, _: instances.as_reduced(compiled.of_context(obj))
    parsing = sys.modules.get("argparse")
    if parsing and issubclass(cls, (parsing.Action, parsing._ActionsContainer)):
        return _of_parser
    library = getattr(_adapters.for_type(cls), "module", None)
    if library == "torch":
        from gpud._pickling import torch_objects

        if (special := torch_objects.reducer_of(cls, _general(cls))) is not None:
            return special
    # Arrays, tables and figures are values, whose own pickling is complete.
    return _general(cls) if library in (None, "torch", "fastcore.basics") else _by_pickle


def _general(cls: Any) -> Reducer:
    # What gpud's own classes leave out of their pickles must stay out.
    if not anatomy.is_written_in_python(cls) or str(cls.__module__).startswith("gpud."):
        return _by_pickle
    base, slots, dictionary = anatomy.layout(cls)
    if (method := _own_pickling(cls)) is not None:
        is_users = not origins.is_library(method.__code__.co_filename)
        # Another package's pickling cannot know a subclass's attributes, so it did not choose.
        is_chosen = is_users or _package(method) == _package(cls)
        return functools.partial(_by_its_class, is_users=is_users, is_chosen=is_chosen)
    if _is_standard(cls) and (instances.has_own_pickling(cls) or not hasattr(cls, "__getattr__")):
        is_named = cls.__module__ == "typing" and instances.defines(cls, "__reduce__")
        return _by_name if is_named else _unless_empty if _is_bare(cls) else _by_pickle
    if not anatomy.is_transparent(cls):
        return _by_its_class if dictionary is not None or slots else _by_pickle
    if instances.defines(cls, *_PROTOCOL):
        return _by_pickle
    if base is not object:
        return _real_state if dictionary is not None or slots else _by_pickle
    if instances.defines(cls, *_RUN_EARLY) or (slots and instances.defines(cls, "__setattr__")):
        return _real_state
    if any(_is_written_by_user(getattr(cls, name)) for name in ("__new__", "__hash__")):
        return _real_state
    if dictionary is None and not slots:
        return sentinels.reduce_empty
    return _unless_empty if _is_bare(cls) else _by_pickle


def _is_bare(cls: type) -> bool:
    """Whether an instance is nothing but its `__dict__`."""
    base, slots, dictionary = anatomy.layout(cls)
    has_hooks = instances.defines(cls, *_PICKLING, *_RUN_EARLY)
    return base is object and dictionary is not None and not slots and not has_hooks


def _own_pickling(cls: type) -> types.FunctionType | None:
    """The method that pickles it, if that is in Python and not the standard library's."""
    methods = (getattr(cls, name, None) for name in _PICKLING)
    own = [m for m in methods if isinstance(m, types.FunctionType) and not _is_standard(m)]
    users = filter(_is_written_by_user, (*own, getattr(cls, "__setstate__", None)))
    return next(users, own[0] if own else None)


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _is_standard(definition: Any) -> bool:
    return _package(definition) in sys.stdlib_module_names


def _is_installed(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return isinstance(file, str) and origins.is_library(file) and classes.is_importable(cls)


def _is_written_by_user(method: object) -> bool:
    """Not one that a dataclass has generated, which keeps to pickle's faster way."""
    if not isinstance(method, types.FunctionType):
        return False
    is_generated = "__create_fn__" in getattr(method.__code__, "co_qualname", method.__qualname__)
    return not (is_generated or origins.is_library(method.__code__.co_filename))


def _by_pickle(obj: object, pickler: Pickler) -> Any:
    return NotImplemented


def _unless_empty(obj: Any, pickler: Pickler) -> Any:
    return NotImplemented if obj.__dict__ else sentinels.reduce_empty(obj, pickler)


def _real_state(obj: Any, pickler: Pickler) -> Any:
    if type(obj) in pickler.dispatch_table:
        return NotImplemented
    return instances.as_reduced(instances.real_state(obj, is_recursive=True))


def _of_parser(obj: Any, pickler: Pickler) -> Any:
    """argparse's sentinel is a text, and an equal copy would not pass for it."""
    parsing = sys.modules["argparse"]
    marker = _adapters.Recipe(getattr, (parsing, "SUPPRESS"))
    own = {name: marker for name, each in vars(obj).items() if each is parsing.SUPPRESS}
    return instances.then(obj.__reduce_ex__(5), instances.set_attributes, own)


def _by_name(obj: Any, pickler: Pickler) -> Any:
    return _named(obj, obj.__reduce_ex__(5))


def _named(obj: Any, reduced: Any) -> Any:
    """An object that pickles as its name is a sentinel if no import would give it that name."""
    if isinstance(reduced, str) and anatomy.is_transparent(type(obj)):
        return reduced if classes.home_of(obj, reduced) else sentinels.reduce_named(obj)
    return reduced


def _by_its_class(
    obj: Any, pickler: Pickler, is_users: bool = False, is_chosen: bool = True
) -> Any:
    cls: Any = type(obj)
    if cls in pickler.dispatch_table:
        return NotImplemented
    try:
        reduced = cls.__reduce_ex__(obj, 5)
    except (RuntimeError, TypeError):
        # A library may refuse only because plain pickle would fail, as for a parametrised module.
        if is_users or not anatomy.is_transparent(cls):
            raise
        return _real_state(obj, pickler)
    if isinstance(reduced, str):
        return _named(obj, reduced)
    own, state = anatomy.attributes(obj), reduced[2] if len(reduced) > 2 else None
    state = state if type(state) is dict else {}
    # What a library changes stands. The user's class may also lose what is in its state.
    if not own or (not is_users and own.keys() <= state.keys()) or instances.is_value(cls):
        return reduced
    stale = instances.of_this_process(obj)
    saved = {
        name: (each,)
        if type(each) in _SMALL or state.get(name) is each
        else Optional(each, is_chosen)
        for name, each in own.items()
        if name not in stale and (is_users or name not in state)
    }
    return instances.then(reduced, _put_back, cls, saved, is_users and not stale)


def _put_back(obj: Any, cls: type, saved: dict[str, tuple[Any, ...]], replaces: bool) -> None:
    """Unless all of them replace the class's own work, it only fills what that has left vacant."""
    if type(obj) is not cls:
        return
    present, replaces = anatomy.attributes(obj), replaces and all(saved.values())
    for name, value in instances.kept_attributes(saved).items():
        if replaces or name not in present or (type(present[name]) in _EMPTY and not present[name]):
            anatomy.set_attribute(obj, name, value)
