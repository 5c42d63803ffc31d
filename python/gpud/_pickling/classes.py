"""Copies a class that an import would not bring back."""

from __future__ import annotations

import abc
import contextlib
import enum
import functools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from cloudpickle import cloudpickle

from gpud._pickling import anatomy, definitions, instances
from gpud._pickling.way import Way
from gpud._system import origins
from gpud._system.memfds import Bytes

_abc: Any = abc
_cloudpickle: Any = cloudpickle
#: How a pickle has the token of a class: as a short text of 32 digits.
_TOKEN = re.compile(rb"\x8c\x20([0-9a-f]{32})")
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def home_of(obj: Any, name: str) -> str | None:
    """The module, other than `__main__`, in which this name leads to the object."""
    found = _cloudpickle._lookup_module_and_qualname(obj, name)
    return found and _cloudpickle._whichmodule(obj, name)  # type: ignore[no-any-return]


def is_importable(definition: object) -> bool:
    """Whether a function, a class or a module is sent as its name."""
    return bool(_cloudpickle._should_pickle_by_reference(definition))


def can_be_copied(cls: type) -> bool:
    if isinstance(cls, enum.EnumMeta) and not anatomy.is_transparent(cls):
        return False
    return anatomy.is_written_in_python(cls)


def reduce(cls: Any) -> Any:
    """For another process, where the libraries that it derives from have yet to hear of it."""
    arguments, (members, virtual) = _parts(cls, [])
    # What a hook would register it under.
    arguments[3].update(
        each for each in members if type(each[1]) in anatomy.ATOMS and each[0][:1] != "_"
    )
    # Python 3.14's lazy annotations hold the class's namespace, and cloudpickle drops them too.
    members = tuple(each for each in members if each[0] != "__annotate_func__")
    return _announced, arguments, (members, virtual, _outer(cls)), None, None, _fill_sent


def _outer(cls: type) -> object:
    """The class in which it is nested, without which its name would not lead to it."""
    first, *rest = cls.__qualname__.split(".")
    found = outer = origins.main().get(first) if rest else None
    for name in rest:
        found = vars(found).get(name) if isinstance(found, type) else None
    return outer if found is cls else None


def _fill_sent(cls: Any, contents: Any) -> None:
    _fill_class(cls, contents[:2])


def named_in(stream: Bytes) -> list[type]:
    """The classes of this process that a pickle has copies of."""
    known = _cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
    tokens = dict.fromkeys(_TOKEN.findall(stream) if known else ())
    return [cls for token in tokens if (cls := known.get(token.decode())) is not None]


def reduce_member(member: Any, pickler: object) -> Any:
    """An enum's member. It is looked up, unless it is on its way into a copy of its class."""
    cls, own = type(member), anatomy.attributes(member)
    if not anatomy.is_transparent(cls):
        return NotImplemented
    way = instances.real_state(member, is_recursive=True)
    assert way.make is not None
    return _member, (own.get("_name_"), *way.make[1]), own, None, None, _fill_member


def _member(name: str | None, cls: Any, contents: Any, simple: Any, slots: Any) -> Any:
    if (members := vars(cls).get("_member_map_")) is None:
        return instances._new(cls, contents, simple, slots)
    # A combination of flags has no name of its own.
    return members[name] if name in members else cls(simple["_value_"])


def _fill_member(member: Any, attributes: dict[str, Any]) -> None:
    if "_member_map_" not in vars(type(member)):
        instances.set_attributes(member, attributes)


def way(cls: Any, registered_with: list[type]) -> Way:
    """A copy of the class as it is. Its metaclass and its bases' hooks have had their turn."""
    arguments, contents = _parts(cls, registered_with)
    return Way((_class, arguments), (definitions._fill, (_fill_class, contents)), is_first=True)


def _parts(cls: Any, registered_with: list[type]) -> tuple[tuple[Any, ...], tuple[Any, Any]]:
    if not anatomy.is_written_in_python(cls):
        raise TypeError("its module cannot be imported again")
    members = dict(vars(cls))
    made = [name for name, member in members.items() if _is_of_layout(cls, name, member)]
    start = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    slots = [name for name in made if name not in ("__dict__", "__weakref__")]
    if "__slots__" in members and (slots or "__dict__" not in made):
        start["__slots__"] = tuple(made)
    for name in {"__dict__"}.intersection(members).difference(made):
        start[name] = members.pop(name)
    virtual = [each() for each in _abc._get_dump(cls)[0]] if "_abc_impl" in members else []
    contents = tuple(each for each in members.items() if each[0] not in (*made, "_abc_impl"))
    pairs = (*((cls, each) for each in virtual if each), *((each, cls) for each in registered_with))
    # By this token, a class that a client sends again is known to be the same one.
    token = _cloudpickle._get_or_create_tracker_id(cls)
    return (type(cls), cls.__name__, cls.__bases__, start, token), (contents, pairs)


def _is_of_layout(cls: type, name: str, member: Any) -> bool:
    """Whether Python made this descriptor with the class."""
    # From Python 3.15 all classes share these two, which say that they are `object`'s.
    owners = (cls, object) if name in ("__dict__", "__weakref__") else (cls,)
    return type(member) in _DESCRIPTORS and any(member.__objclass__ is each for each in owners)


def _class(meta: Any, name: str, bases: tuple[type, ...], start: Any, token: str) -> Any:
    with _without_hooks(bases, lambda owner: True):
        return _cloudpickle._lookup_class_or_track(token, _bare(meta, name, bases, start))


def _bare(meta: Any, name: str, bases: tuple[type, ...], start: Any) -> Any:
    """Makes a class without running its metaclass."""
    native = anatomy.layout(meta).base
    cls = native.__new__(meta, name, bases, dict(start))
    native.__init__(cls, name, bases, dict(start))
    if issubclass(meta, abc.ABCMeta):
        _abc._abc_init(cls)
    return cls


def _announced(meta: Any, name: str, bases: tuple[type, ...], start: Any, token: str) -> Any:
    """Lets an imported base or metaclass see the new class, since it may keep a registry."""
    if (known := _cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)) is not None:
        return known
    try:
        with _without_hooks(bases, lambda owner: _has_no_registry(owner) or _takes_keywords(owner)):
            if _has_no_registry(meta) or issubclass(meta, enum.EnumMeta):
                cls = _bare(meta, name, bases, start)
            else:
                cls = types.new_class(name, bases, {"metaclass": meta}, lambda n: n.update(start))
    except Exception:
        # They wanted what only the class statement had.
        return _class(meta, name, bases, start, token)
    return _cloudpickle._lookup_class_or_track(token, cls)


def _has_no_registry(cls: type) -> bool:
    """A copied class has brought its own along, and the standard library keeps none."""
    is_standard = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
    return is_standard or not is_importable(cls)


def _takes_keywords(owner: type) -> bool:
    """Those of the class statement are lost, and the hook's defaults might not be the same."""
    code = getattr(owner.__init_subclass__, "__code__", None)
    return code is not None and code.co_argcount + code.co_kwonlyargcount > 1


@contextlib.contextmanager
def _without_hooks(bases: tuple[type, ...], is_skipped: Callable[[type], bool]) -> Iterator[None]:
    name, owners = "__init_subclass__", (each for base in bases for each in base.__mro__)
    hooks = [
        (each, vars(each)[name])
        for each in owners
        if name in vars(each) and anatomy.is_written_in_python(each) and is_skipped(each)
    ]
    for owner, _ in hooks:
        _set(owner, name, classmethod(functools.partial(_pass_on, owner)))
    try:
        yield
    finally:
        for owner, hook in hooks:
            _set(owner, name, hook)


def _pass_on(owner: type, cls: Any) -> None:
    super(owner, cls).__init_subclass__()  # type: ignore[arg-type]


def _set(cls: Any, name: str, value: object) -> None:
    anatomy.layout(type(cls)).base.__setattr__(cls, name, value)


def _fill_class(cls: Any, contents: Any) -> None:
    members, virtual = contents
    for name, value in members:
        _set(cls, name, value)
    for base, subclass in virtual:
        abc.ABCMeta.register(base, subclass)
