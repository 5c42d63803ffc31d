"""Names the places in a module's variables, and makes an edit to one."""

from __future__ import annotations

import collections
import functools
import pathlib
import pickle
import re
import sys
import types
from typing import Any, Literal, NamedTuple

from gpud._mirror import cached, function_state, stamps
from gpud._mirror.watch import base_of, dict_of
from gpud._pickling import anatomy
from gpud._system import sources

#: Attributes' names, and items' keys as tuples of one.
Path = tuple[Any, ...]

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, pathlib.PosixPath, range})
_DEEPEST = 8
#: A larger container is followed as a whole, and not part by part.
MOST_PARTS = 1000
ABSENT = object()
#: What an import finds out about its process's devices and rank is not true of a worker.
_PER_PROCESS = re.compile(r"device|cuda|gpu|(^|_)(dev|pid|rank|world_size)($|_)", re.IGNORECASE)
_DEVICE = re.compile(r"(cpu|cuda|mps)(:\d+)?")
#: In a worker, by module and path: the definitions whose places an edit has given to others.
_displaced: dict[tuple[str, Path], object] = {}


class Edit(NamedTuple):
    path: Path
    #: "fill" replaces what a list, a set or a dict holds, and "add" adds to a set. "configure"
    #: goes through the owner's own `__setattr__`. "reset" puts back the module's own definition.
    #: "extend" adds many to any container. "write" replaces the content of an array or the like,
    #: "mark" sets a tensor's fields, and "reseed" gives a generator a stream of its own.
    #: "sums" has what a cache's `Ledger` tells: its plain results, and checksums of the others.
    #: "compare" has a worker that imports the module ask how the caller's object differs.
    #: "clear" removes or zeroes a weight's gradient. "follow" asks for a call's changes to a place.
    #: "empty" clears a function's cache, and "order" says which of its results were used last.
    #: "lack" says what one would be if computed again, and "offer" gives it to a cache without it.
    how: (
        Literal["set", "fill", "add", "configure", "reset", "delete"]
        | Literal["extend", "write", "mark", "reseed", "compare", "clear", "follow"]
        | Literal["empty", "order", "lack", "offer", "sums"]
    )
    value: Any = None


def is_atom(value: Any) -> bool:
    cls = type(value)
    return cls in ATOMS or (cls in (tuple, frozenset) and all(map(is_atom, value)))


def is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether it is made of numbers, text and paths, in built-in containers."""
    if type(value) not in (dict, list, set, tuple) or not depth:
        return is_atom(value)
    parts = (*value, *value.values()) if type(value) is dict else value
    return all(is_plain(each, depth - 1) for each in parts)


def is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and is_plain(one) and repr(one) == repr(other))


def is_per_process(step: Any, obj: object) -> bool:
    """Whether the name or the value is that of a device, a rank or a pid."""
    is_device = type(obj) is str and _DEVICE.fullmatch(obj)
    return bool(is_device or _PER_PROCESS.search(str(step[0] if type(step) is tuple else step)))


def attributes(obj: Any) -> dict[str, Any]:
    """An object's own dict, read without running its code."""
    try:
        get: Any = type.__getattribute__ if issubclass(type(obj), type) else object.__getattribute__
        found = dict_of(get(obj, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    return found if issubclass(type(found), dict) else {}


def is_public(name: object) -> bool:
    """Whether it is a program's name, and not one of Python's own notes."""
    return type(name) is str and not name.startswith(("__", "_abc_", "@"))


def members_of(obj: Any) -> dict[str, Any]:
    """The same, with its slots."""
    has_slots = hasattr(type(obj), "__slots__") and not issubclass(type(obj), type)
    return attributes(obj) | anatomy.slots(obj) if has_slots else attributes(obj)


def look_up(obj: Any, path: Path) -> Any:
    for step in path:
        if type(step) is not tuple:
            members = members_of(obj)
            if step not in members:
                members = cached.within(obj) | function_state.parts(obj)
            obj = members.get(step, ABSENT)
        elif cached.is_followed(obj):
            obj = cached.of(obj).results().get(step[0], ABSENT)
        elif issubclass(type(obj), dict):
            obj = dict.get(obj, step[0], ABSENT)
        else:
            is_there = issubclass(type(obj), list | tuple | collections.deque) and step[0] in range(
                len(obj)
            )
            obj = obj[step[0]] if is_there else ABSENT
    return obj


def is_at_home(module: str, path: Path, value: Any) -> bool:
    """Whether it is a definition that is pickled as this very path."""
    is_code = issubclass(type(value), type | types.FunctionType) or sources.wrapped_by(value)
    is_named = is_code and tuple(str(getattr(value, "__qualname__", "")).split(".")) == path
    return bool(is_named and getattr(value, "__module__", None) == module)


def apply(module: types.ModuleType, edit: Edit) -> None:
    """Makes the edit, unless the worker lacks the object that it is to."""
    owner, step, now = look_up(module, edit.path[:-1]), edit.path[-1], look_up(module, edit.path)
    if now is ABSENT and _keep_for_a_result(module, edit):
        return
    if is_at_home(module.__name__, edit.path, now):
        _displaced[module.__name__, edit.path] = now
    if edit.how == "reset":
        if (own := _displaced.pop((module.__name__, edit.path), now)) is not now:
            apply(module, Edit(edit.path, "set", own))
    elif edit.how == "configure":
        if not is_same(getattr(owner, step), edit.value):
            setattr(owner, step, edit.value)
    elif edit.how == "add":
        if issubclass(type(now), set):
            now.add(edit.value)
    elif edit.how in ("fill", "extend"):
        if (base := base_of(now)) not in (None, tuple):
            if edit.how == "fill":
                now.clear()
            # A `Counter`'s own `update` would add.
            base = collections.OrderedDict if isinstance(now, collections.OrderedDict) else base
            getattr(base, "update" if hasattr(base, "update") else "extend")(now, edit.value)
    elif edit.how == "write":
        if not stamps.overwrite(now, edit.value):
            apply(module, edit._replace(how="set"))
    elif edit.how == "mark":
        stamps.set_fields(now, edit.value)
    elif edit.how == "clear":
        stamps.clear_gradient(now, edit.value)
    elif edit.how in ("empty", "order"):
        if cached.is_followed(now):
            now.cache_clear() if edit.how == "empty" else cached.of(now).put_last(edit.value)
    elif edit.how in ("lack", "offer"):
        if edit.how == "offer" and cached.is_followed(owner):
            cached.of(owner).offer(step[0], edit.value)
    elif edit.how == "sums":
        if cached.is_followed(now):
            cached.of(now).note_theirs(module.__name__, edit.path, pickle.loads(edit.value))
    elif edit.how == "reseed":
        stamps.reseed(now, edit.value)
    elif owner is ABSENT or (now is ABSENT if edit.how == "delete" else is_same(now, edit.value)):
        return
    elif function_state.is_step(step):
        is_set = edit.how == "set"
        function_state.put(owner, step, edit.value) if is_set else function_state.remove(
            owner, step
        )
    elif type(step) is not tuple and issubclass(type(owner), type):
        is_set = edit.how == "set"
        type.__setattr__(owner, step, edit.value) if is_set else type.__delattr__(owner, step)
    elif type(getattr(type(owner), str(step), None)) is types.MemberDescriptorType:
        slot = getattr(type(owner), step)
        slot.__set__(owner, edit.value) if edit.how == "set" else slot.__delete__(owner)
    elif type(step) is not tuple:
        _put(attributes(owner), step, edit)
    elif cached.is_followed(owner):
        cache = cached.of(owner)
        cache.put(step[0], edit.value) if edit.how == "set" else cache.remove(step[0])
    elif issubclass(type(owner), dict) or (issubclass(type(owner), list) and now is not ABSENT):
        _put(owner, step[0], edit)


def _keep_for_a_result(module: types.ModuleType, edit: Edit) -> bool:
    """Notes the edit if it is to a result of a cached function that has not been computed here."""
    owner: Any = module
    for at, step in enumerate(edit.path):
        parent, owner = owner, look_up(owner, (step,))
        if owner is ABSENT and type(step) is tuple and cached.is_followed(parent):
            cache, inner = cached.of(parent), edit._replace(path=edit.path[at + 1 :])
            if not inner.path and edit.how in ("set", "delete", "offer"):
                return False
            note = functools.partial(cache.note_lacking, step[0], module.__name__, edit.path[:at])
            if edit.how == "lack":
                note(cached.Again(edit.value))
            elif cached.is_in_worker() and not is_plain(edit.value):
                # It may be large, and never be needed. The client has the outcome.
                note(cached.Again.UNCHANGED)
            else:
                edits = note(cached.Again.ALIKE).edits
                place = inner[:2] if edit.how in ("set", "fill", "write") else object()
                edits.pop(place, None)
                edits[place] = inner
            return True
    return False


def _put(container: Any, key: Any, edit: Edit) -> None:
    bases = collections.OrderedDict, dict, list
    base: Any = next(each for each in bases if issubclass(type(container), each))
    if edit.how == "set":
        base.__setitem__(container, key, edit.value)
    else:
        base.__delitem__(container, key)


def name_of(module: str, path: Path) -> str:
    return module + "".join(f"[{s[0]!r}]" if type(s) is tuple else f".{s}" for s in path)


def title_of(module: str, path: Path) -> str:
    """The same for people, with a call for a result of a cached function."""
    for at, step in enumerate(path):
        if type(step) is tuple and cached.is_followed(look_up(sys.modules.get(module), path[:at])):
            return name_of(name_of(module, path[:at]) + cached.text_of(step[0]), path[at + 1 :])
    return name_of(module, path)
