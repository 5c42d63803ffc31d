"""Saves an instance by its real state, or failing that by its class's own pickling."""

from __future__ import annotations

import collections
import copyreg
import enum
import os
import re
from typing import Any

from gpud._pickling import anatomy
from gpud._pickling.way import Way
from gpud._system import memory

_REDUCERS = ("__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
_SHORT = 16
_DESCRIPTOR, _OPEN = re.compile(r"(^|_)(fd|fileno)$"), "/proc/self/fd/%d"


def defines(cls: type, *names: str) -> type | None:
    """The base, written in Python, that gives this class one of these methods."""
    bases = filter(anatomy.is_written_in_python, cls.__mro__)
    return next((base for base in bases if any(name in vars(base) for name in names)), None)


def has_own_pickling(cls: type) -> bool:
    is_registered = any(cls is each for each in copyreg.dispatch_table)
    return is_registered or defines(cls, *_REDUCERS, "__getstate__") is not None


def is_value(cls: type) -> bool:
    """Whether its instances may be interned, so that only its own pickling gives the right one."""
    is_hashed = anatomy.hashes_by_value(cls) and defines(cls, *_REDUCERS) is not None
    return is_hashed or cls.__module__ == "typing" or issubclass(cls, enum.Enum)


def prefers_own_pickling(obj: Any) -> bool:
    """Whether the class knows something about its state that cannot be seen from outside."""
    cls = type(obj)
    return has_own_pickling(cls) and (is_value(cls) or bool(of_this_process(obj)))


def of_this_process(obj: Any) -> dict[str, str]:
    """The attributes whose numbers would mean nothing in another process, with what each is."""
    own, found = anatomy.attributes(obj), {}
    for name, value in own.items():
        if type(value) is not int:
            continue
        if _is_pointer(value) and value not in map(id, (obj, *own.values())):
            found[name] = "pointer"
        elif "hash" in str(name):
            found[name] = "hash"
        elif _DESCRIPTOR.search(str(name)) and value > 2 and os.path.lexists(_OPEN % value):
            found[name] = "file descriptor"
    return found


def _is_pointer(value: int) -> bool:
    return anatomy.is_address(value) and memory.is_mapped(value)


def real_state(obj: Any, is_recursive: bool = False) -> Way:
    """`is_recursive` is for a pickler that loads the whole dict before an object that needs it."""
    cls = type(obj)
    base = anatomy.layout(cls).base
    members = anatomy.members(obj)
    for name, kind in of_this_process(obj).items():
        # Without a finaliser, what looks like a pointer is more likely an `id`.
        if kind == "file descriptor" or (kind == "pointer" and defines(cls, "__del__")):
            raise TypeError(f"its {name} is a {kind}, which only this process has")
    contents: tuple[Any, ...] = ()
    if base in anatomy.FIXED_BASES:
        is_container = base in anatomy.CONTAINERS
        contents, members = (members,) if is_container else base.__getnewargs__(obj), []
    elif base is collections.deque:
        contents = (vars(base)["maxlen"].__get__(obj),)
    dictionary, slots = anatomy.dictionary(obj), anatomy.slots(obj)
    # The dict and the simple slots are there from the start, for a hash that is needed early.
    simple = {name: each for name, each in slots.items() if type(each) in anatomy.ATOMS}
    is_early = dictionary is not obj and base not in anatomy.KEEP_THEIR_DICT
    early, late = (dictionary, None) if is_early else (None, dictionary)
    if is_recursive and early is not None:
        early, late = {k: v for k, v in early.items() if _is_simple(v)}, early
    keys = members[::2] if base in anatomy.MAPPINGS else members if base is set else ()
    needs_filling = members or len(slots) > len(simple) or late is not None
    fill = (_fill, late, slots, members) if needs_filling else None
    return Way((_new, (cls, contents, early, simple)), fill, keys, is_exact=True)


def _is_simple(value: Any) -> bool:
    """Whether it surely does not lead back to its owner."""
    is_short = type(value) in (tuple, list) and len(value) <= _SHORT
    return anatomy.ATOMS.issuperset(map(type, value if is_short else [value]))


def _new(cls: Any, contents: tuple[Any, ...], dictionary: Any, slots: dict[str, Any]) -> Any:
    base = anatomy.layout(cls).base
    # A class that is restored in the same cycle has not got its methods yet.
    if abstract := vars(cls).get("__abstractmethods__"):
        type.__setattr__(cls, "__abstractmethods__", frozenset())
    try:
        obj = base.__new__(cls, *(contents if base in anatomy.FIXED_BASES else ()))
    finally:
        if abstract:
            type.__setattr__(cls, "__abstractmethods__", abstract)
    if base is collections.deque:
        base.__init__(obj, (), *contents)
    _fill(obj, dictionary, slots, [])
    return obj


def _fill(obj: Any, dictionary: Any, slots: dict[str, Any], members: list[Any]) -> None:
    if dictionary is not None:
        anatomy.set_dictionary(obj, dictionary)
    for name, value in slots.items():
        anatomy.set_attribute(obj, name, value)
    if members:
        anatomy.set_members(obj, members)


def of_reduced(reduced: tuple[Any, ...], extra: tuple[Any, ...] | None = None) -> Way:
    """The way that a `__reduce__` value describes. `extra` is what `_add_attributes` takes."""
    make, arguments, state, items, pairs, set_state = (reduced + (None,) * 4)[:6]
    items, pairs = list(items or ()), list(pairs or ())
    if state is None and not items and not pairs and extra is None:
        return Way((make, arguments))
    fill = _build, state, items, pairs, set_state, extra
    return Way((make, arguments), fill, [key for key, _ in pairs])


def as_reduced(way: Way | None) -> Any:
    """The `__reduce__` value that describes a way."""
    if way is None or way.make is None:
        return NotImplemented
    return way.make if way.fill is None else (*way.make, way.fill, None, None, _run)


def _run(obj: Any, fill: tuple[Any, ...]) -> None:
    fill[0](obj, *fill[1:])


def then(reduced: tuple[Any, ...], function: Any, *arguments: Any) -> tuple[Any, ...]:
    """A `__reduce__` value that ends by calling `function` with the object and these arguments."""
    make, made_from, state, items, pairs, set_state = (reduced + (None,) * 4)[:6]
    return make, made_from, (state, set_state, (function, *arguments)), items, pairs, _finish


def _finish(obj: Any, rest: tuple[Any, ...]) -> None:
    state, set_state, last = rest
    _build(obj, state, (), (), set_state, None)
    _run(obj, last)


def _build(obj: Any, state: Any, items: Any, pairs: Any, set_state: Any, extra: Any) -> None:
    """Does what pickle does with the rest of a `__reduce__` value."""
    if items and hasattr(obj, "extend"):
        obj.extend(items)
    else:
        for item in items:
            obj.append(item)
    for key, value in pairs:
        obj[key] = value
    if state is not None and (set_state := set_state or getattr(type(obj), "__setstate__", None)):
        set_state(obj, state)
    elif state is not None:
        for part in state if isinstance(state, tuple) else (state,):
            for name, value in (part or {}).items():
                anatomy.set_attribute(obj, name, value)
    if extra is not None:
        _add_attributes(obj, *extra)


def _add_attributes(obj: Any, cls: type, saved: dict[str, tuple[Any, ...]], replace: bool) -> None:
    """Puts back the attributes that a class's own pickling has dropped or changed."""
    if type(obj) is not cls:
        return
    present = anatomy.attributes(obj)
    for name, value in kept_attributes(saved).items():
        if replace or name not in present:
            anatomy.set_attribute(obj, name, value)


def kept_attributes(saved: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Beside something that was left out, a flag that is set may say that it is there."""
    is_whole = all(saved.values())
    return {k: v[0] for k, v in saved.items() if v and (is_whole or v[0] is not True)}


def set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        anatomy.set_attribute(obj, name, value)
