"""Saves the functions, classes and modules that an import would not bring back."""

from __future__ import annotations

import abc
import builtins
import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from cloudpickle import cloudpickle

from gpud._pickling import definitions
from gpud._snapshot import anatomy, compiled, instances
from gpud._snapshot.graph import Way
from gpud._snapshot.instances import Optional
from gpud._system import origins

_abc: Any = abc
_cloudpickle: Any = cloudpickle
_OF_FUNCTIONS = "__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __dict__"
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def home_of(obj: Any, name: str) -> str | None:
    """The module, other than `__main__`, in which this name leads to the object."""
    found = _cloudpickle._lookup_module_and_qualname(obj, name)
    return found and _cloudpickle._whichmodule(obj, name)  # type: ignore[no-any-return]


def named(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def globals_used(function: types.FunctionType) -> dict[str, Any]:
    names, home = _cloudpickle._extract_code_globals(function.__code__), function.__globals__
    return {name: home[name] for name in names if name in home}


def function(obj: Any, home: object, used: dict[str, Any]) -> Way:
    """`home` is saved as its globals, and `used` are put there. Cells stay shared."""
    attributes = tuple((name, getattr(obj, name)) for name in _OF_FUNCTIONS.split())
    contents = attributes, tuple(used.items()), Optional(obj.__annotations__)
    fill = definitions._fill, (_fill_function, contents)
    return Way((_function, (obj.__code__, home, obj.__closure__)), fill, is_first=True)


def _function(code: types.CodeType, home: dict[str, Any], cells: Any) -> Any:
    home.setdefault("__builtins__", vars(builtins))
    return types.FunctionType(code, home, None, None, cells)


def _fill_function(obj: Any, contents: Any) -> None:
    attributes, used, annotations = contents
    for name, value in (*attributes, *(("__annotations__", each) for each in annotations)):
        setattr(obj, name, value)
    obj.__globals__.update(used)


def virtual_bases() -> dict[int, list[type]]:
    """By its id, the abstract classes with which each class has been registered."""
    found: dict[int, list[type]] = {}
    classes, seen = [object], set()
    for cls in classes:
        for each in type.__subclasses__(cls):
            if id(each) not in seen:
                seen.add(id(each))
                classes.append(each)
        for virtual in _abc._get_dump(cls)[0] if "_abc_impl" in vars(cls) else ():
            found.setdefault(id(virtual()), []).append(cls)
    return found


def in_order(classes: list[Any]) -> list[Any]:
    """So that `__subclasses__`, which often serves as a registry, lists them as it did."""
    bases = {id(each.__base__): each.__base__ for each in classes}.values()
    places = {id(c): at for base in bases for at, c in enumerate(type.__subclasses__(base))}
    return sorted(classes, key=lambda each: (len(each.__mro__), places[id(each)]))


def class_(cls: Any, registered_with: list[type]) -> Way:
    """A copy of the class as it is. Its metaclass and its bases' hooks have had their turn."""
    if not anatomy.is_written_in_python(cls):
        raise TypeError("its module cannot be imported again")
    members = dict(vars(cls))
    made = [k for k, v in members.items() if type(v) in _DESCRIPTORS and v.__objclass__ is cls]
    start = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    slots = [name for name in made if name not in ("__dict__", "__weakref__")]
    if "__slots__" in members and (slots or "__dict__" not in made):
        start["__slots__"] = tuple(made)
    for name in {"__dict__"}.intersection(members).difference(made):
        start[name] = members.pop(name)
    virtual = [each() for each in _abc._get_dump(cls)[0]] if "_abc_impl" in members else []
    contents = tuple(each for each in members.items() if each[0] not in (*made, "_abc_impl"))
    pairs = (*((cls, each) for each in virtual if each), *((each, cls) for each in registered_with))
    fill = definitions._fill, (_fill_class, (contents, pairs))
    # By this token, a class that a client sends again is known to be the same one.
    token = _cloudpickle._get_or_create_tracker_id(cls)
    return Way(
        (_class, (type(cls), cls.__name__, cls.__bases__, start, token)), fill, is_first=True
    )


def _class(meta: Any, name: str, bases: tuple[type, ...], start: Any, token: str) -> Any:
    native = anatomy.layout(meta).base
    with _without_hooks(bases):
        cls = native.__new__(meta, name, bases, dict(start))
        native.__init__(cls, name, bases, dict(start))
    if issubclass(meta, abc.ABCMeta):
        _abc._abc_init(cls)
    return _cloudpickle._lookup_class_or_track(token, cls)


@contextlib.contextmanager
def _without_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    name, owners = "__init_subclass__", (each for base in bases for each in base.__mro__)
    hooks = [
        (each, vars(each)[name])
        for each in owners
        if name in vars(each) and anatomy.is_written_in_python(each)
    ]
    for owner, _ in hooks:
        _set(owner, name, classmethod(lambda cls: None))
    try:
        yield
    finally:
        for owner, hook in hooks:
            _set(owner, name, hook)


def _set(cls: Any, name: str, value: object) -> None:
    anatomy.layout(type(cls)).base.__setattr__(cls, name, value)


def _fill_class(cls: Any, contents: Any) -> None:
    members, virtual = contents
    for name, value in members:
        _set(cls, name, value)
    for base, subclass in virtual:
        abc.ABCMeta.register(base, subclass)


def module(obj: Any, listed_as: str | None) -> Way:
    """A library's keeps the variables that can be saved. Those that its functions use must be."""
    variables = anatomy.attributes(obj)
    keep = (lambda value: (value,)) if origins.is_users(variables) else Optional
    saved = {
        name: keep(value)
        for name, value in variables.items()
        if name not in ("__builtins__", "__warningregistry__") and not compiled.ADDED.match(name)
    }
    return Way((_module, (type(obj), listed_as)), (_fill_module, saved))


def _module(cls: Any, listed_as: str | None) -> Any:
    made = types.ModuleType.__new__(cls)
    types.ModuleType.__init__(made, listed_as or "")
    if listed_as is not None:
        sys.modules[listed_as] = made
    return made


def _fill_module(obj: Any, saved: dict[str, tuple[Any, ...]]) -> None:
    instances.set_attributes(obj, {name: each[0] for name, each in saved.items() if each})
