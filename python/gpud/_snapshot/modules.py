"""Finds what has changed in imported modules, by comparing them with a fresh import of the same.

The trial worker imports the learner's modules and outlines them. An object here that has a
counterpart there is saved as its path, so it stays one with what the next worker imports. Each
difference is saved as a change to make after those imports.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import marshal
import os
import pickle
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._snapshot import anatomy, compiled, environment, outline, standard
from gpud._snapshot.outline import ABSENT, ATTRIBUTE, Outline, Pair, Path
from gpud._snapshot.plain import Plain
from gpud._system import origins

# fmt: off
#: The next worker has its own of these. They run the worker itself, or their state mirrors a
#: driver's or a compiler's in this process, and is built again on first use.
_OF_THE_PROCESS = (
    "gpud.", "cloudpickle.", "IPython.", "ipykernel.", "zmq.", "threading.", "multiprocessing.",
    "asyncio.", "importlib.", "_frozen_importlib.", "_frozen_importlib_external.", "os.", "typing.",
    "torch.cuda.", "torch.accelerator.", "torch.distributed.distributed_c10d.", "torch._dynamo.",
    "torch._inductor.", "torch._ops.", "torch._library.", "torch.library.", "torch.jit._state.",
    "triton.", "jax._src.", "jaxlib.",
)
#: Python's own notes in a module or a class.
_NOISE = frozenset({
    "__annotations__", "__builtins__", "__cached__", "__dict__", "__doc__", "__file__",
    "__loader__", "__path__", "__slotnames__", "__spec__", "__warningregistry__", "__weakref__",
    "_abc_impl",
})
# fmt: on
#: Most of the standard library's state describes the interpreter. These hold the program's.
_STANDARD_BUT_CARRIED = ("logging", "copyreg", "mimetypes")
_STREAMS = ("stdout", "stderr")

#: The keys of entries that stand for a whole container, its entries that have no name, its size,
#: and the state of an object that is not written in Python.
WHOLE, _UNNAMED, _SIZE, _STATE = ("whole",), ("unnamed",), ("size",), ("state",)
_MANY, _LONGEST_CONSTANT = 256, 64


def is_of_the_process(module: object) -> bool:
    return f"{module}.".startswith(_OF_THE_PROCESS)


@functools.cache
def _is_installed(file: str) -> bool:
    return origins.is_library(file) and not file.startswith(origins.PACKAGE)


def _is_standard(name: str) -> bool:
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names and package not in _STANDARD_BUT_CARRIED


class Modules(outline.View):
    """The view of the imported modules. Its root has one entry for each."""

    def __init__(self) -> None:
        self.namespaces = environment.modules()
        standard = {
            name: each
            for name, each in self.namespaces.items()
            if _is_standard(name) and not origins.is_users(each)
        }
        self.standard = standard.keys()
        #: Objects that are known by their path, but not looked into.
        self._closed = {id(value) for each in standard.values() for value in each.values()}
        self._closed |= {id(each) for each in (origins.main(), *self.namespaces.values())}
        self._pid, self._plain = os.getpid(), Plain()

    def root(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        return {
            name: _Namespace(self.namespaces[name])
            for name in (self.namespaces if names is None else names)
            if name in self.namespaces and (name in self.standard or not is_of_the_process(name))
        }

    def fixed(self, value: Any) -> tuple[Any, Sequence[Any]] | None:
        cls = type(value)
        if cls is types.FunctionType:
            # Half of all objects are functions that have no state, and that their names lead to.
            has_state = value.__closure__ or value.__dict__ or "<" in value.__qualname__
            if has_state or not _is_installed(value.__code__.co_filename):
                return None
            defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            return (value.__qualname__, value.__code__.co_firstlineno), defaults
        if cls is int and value == self._pid:
            return "pid", ()
        if cls is types.BuiltinFunctionType:
            return ("built-in", value.__name__), ()
        if issubclass(cls, types.ModuleType):
            return ("module", str(object.__getattribute__(value, "__dict__").get("__name__"))), ()
        if cls is weakref.ref:
            return ("weak", outline.name_of(type(value()))), ()
        if standard.is_cached_function(value) and not standard.is_users_cached_function(value):
            return "cached", (value.__dict__.get("__wrapped__"),)
        return super().fixed(value)

    def label(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.FunctionType:
            return _label_of_function(obj)
        if issubclass(cls, type):
            return "class", outline.name_of(obj)
        name, base = outline.name_of(cls), anatomy.layout(cls).base
        if standard.is_file(obj):
            return name, standard.standard_stream(obj) or self._pid
        if self._is_closed(obj) or cls is types.CellType or cls is contextvars.ContextVar:
            return name
        if base is tuple or base in anatomy.OPEN_BASES:
            return name
        if base is frozenset:
            return name, len(obj), _digest(sorted(map(repr, map(_named, anatomy.members(obj)))))
        if base in anatomy.FIXED_BASES:
            return name, base.__repr__(obj)
        if standard.is_cached_function(obj):
            return name, _label_of_function(obj.__wrapped__), obj.cache_info().currsize
        if (summary := _adapters.summary(obj, is_exact=True)) is not None:
            return name, summary
        if not _takes_state(obj, reduced := _reduced(obj)):
            return name, _digest(reduced)
        # It must stay this very object, since its library's native code may refer to it.
        arguments = [type(a) if _takes_state(a, _reduced(a)) else a for a in reduced[1]]
        return name, _digest(arguments)

    def _is_closed(self, obj: Any) -> bool:
        owner = obj if issubclass(type(obj), type) else type(obj)
        return id(obj) in self._closed or is_of_the_process(getattr(owner, "__module__", ""))

    def entries(self, obj: Any) -> dict[Any, Any] | None:
        cls = type(obj)
        if cls is _Namespace:
            return _without_noise(obj.variables)
        if self._is_closed(obj):
            return None
        if issubclass(cls, type):
            is_open = anatomy.is_written_in_python(obj) and not _is_standard(str(obj.__module__))
            return _without_noise(vars(obj)) if is_open else None
        if (found := super().entries(obj)) is not None:
            return found
        if standard.is_file(obj) or _adapters.summary(obj, is_exact=False) is not None:
            return None
        reduced = _reduced(obj)
        return {_STATE: _digest(reduced[2])} if _takes_state(obj, reduced) else None

    def _is_plain(self, container: Any) -> bool:
        return self._plain.classes_in(container) is not None

    def items(self, obj: Any) -> dict[Any, Any]:
        base = anatomy.layout(type(obj)).base
        if type(obj) in anatomy.CONTAINERS and len(obj) > _MANY and self._is_plain(obj):
            content = sorted(map(repr, obj)) if base in (set, frozenset) else obj
            return {WHOLE: zlib.crc32(marshal.dumps(content, 2))}
        if base not in (*anatomy.MAPPINGS, set):
            members = anatomy.members(obj) if base is not frozenset else []
            return {_SIZE: len(members), **dict(enumerate(members))} if members else {}
        found, unnamed = {}, 0
        for key, value in _pairs(obj):
            if (name := key if type(key) is str else outline.key_of(key)) is ABSENT:
                unnamed += 1
            else:
                found[name] = value
        if unnamed:
            found[_UNNAMED] = unnamed
        return found


class _Namespace:
    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables


def _without_noise(variables: Any) -> dict[Any, Any]:
    return {k: v for k, v in list(variables.items()) if type(k) is str and k not in _NOISE}


def _pairs(container: Any) -> Iterator[tuple[Any, Any]]:
    members = anatomy.members(container)
    if issubclass(type(container), set):
        return ((each, None) for each in members)
    return zip(members[::2], members[1::2], strict=True)


def _named(key: Any) -> Any:
    return None if (name := outline.key_of(key)) is ABSENT else name


def _label_of_function(function: Any) -> Any:
    if type(function) is not types.FunctionType:
        return None
    code = function.__code__
    if code.co_filename.startswith(origins.PACKAGE):
        return "gpud"
    if not _is_installed(code.co_filename) and origins.is_users(function.__globals__):
        # Its file may have been edited since it was imported.
        return code.co_name, zlib.crc32(marshal.dumps(_essence(code), 2))
    return code.co_name, code.co_firstlineno


def _essence(code: Any) -> Any:
    if type(code) is frozenset:
        return sorted(map(repr, code))
    if type(code) is not types.CodeType:
        return code
    return code.co_code, code.co_names, code.co_varnames, list(map(_essence, code.co_consts))


def _reduced(obj: Any) -> Any:
    try:
        cls: Any = type(obj)
        return cls.__reduce_ex__(obj, 4)
    except Exception:
        return None


def _takes_state(obj: Any, reduced: Any) -> bool:
    """Whether the object can be given another's state in place, as a random generator can."""
    cls: Any = type(obj)
    has_state = type(reduced) is tuple and len(reduced) > 2 and hasattr(cls, "__setstate__")
    return has_state and cls.__hash__ is object.__hash__


def _digest(value: Any) -> int | None:
    stream = io.BytesIO()
    try:
        pickle.dump(value, stream, 4)
    except Exception:
        return None
    return zlib.crc32(stream.getbuffer())


class Change(NamedTuple):
    """One entry to set or delete in an object that the next worker's imports will make."""

    owner: Pair
    #: The entry's key in the outline, and the container's own key for it.
    name: Any
    key: Any
    value: Any
    #: Whether it is in the user's own objects, so that a snapshot cannot do without it.
    is_users: bool
    #: The id of an object, if the entry matters only to a snapshot that has that object.
    subject: int | None = None


class Changes:
    """How this process's modules differ from the fresh ones in `baseline`."""

    def __init__(self, baseline: Outline, check: Callable[[], None]) -> None:
        self._view = view = Modules()
        comparison = outline.Comparison(view, baseline, check)
        self._baseline = baseline
        self.found: list[Change] = []
        for pair, different in comparison.differences(view.root(baseline[0][1] or ())):
            if pair.parent is not None:
                self.found += self._changes(pair, different)
        self.pairs = comparison.pairs
        self._rebound = {(id(target(each.owner)), each.name) for each in self.found}
        #: By id, the paths of the modules that are variables of others. Extensions make some that
        #: have no name to be imported by.
        self.unlisted = {
            id(value): ((module,), (name,))
            for module, variables in view.namespaces.items()
            if module in (baseline[0][1] or ())
            for name, value in list(variables.items())
            if issubclass(type(value), types.ModuleType)
            and (id(sys.modules[module]), name) not in self._rebound
        }

    def _changes(self, pair: Pair, different: dict[Any, Any]) -> Iterator[Change]:
        lineage, obj = pair.lineage(), pair.obj
        module = lineage[0].steps[0]
        if module in self._view.standard:
            if len(lineage) == 1 and module == "sys":
                yield from (
                    Change(pair, n, n, different[n], True) for n in _STREAMS if n in different
                )
            return
        is_users = origins.is_users(lineage[0].obj.variables) and not any(
            _is_librarys(each.obj) for each in lineage[1:]
        )
        theirs = self._baseline[pair.number][1] or {}
        if _STATE in different:
            yield Change(pair, _STATE, None, _reduced(obj)[2], is_users)
            return
        is_container = type(obj) is not _Namespace and not issubclass(type(obj), type)
        items = {name for name in different if is_container and not _is_attribute(name)}
        if issubclass(type(obj), tuple) and items:
            return
        keys = {}
        if items and (is_users or WHOLE in items or issubclass(type(obj), anatomy.SEQUENCES)):
            yield Change(pair, WHOLE, None, anatomy.members(obj), is_users)
            different = {name: each for name, each in different.items() if name not in items}
        elif items:
            for key, value in _pairs(obj):
                keys[name := outline.key_of(key)] = key
                if name is ABSENT and _UNNAMED in items:
                    # Nothing tells these entries from those that the import makes, if it makes any.
                    subject = _subject(key) if _UNNAMED in theirs else None
                    yield Change(pair, _UNNAMED, key, value, False, subject)
        for name, value in different.items():
            if type(obj) is _Namespace and compiled.ADDED.match(name):
                continue
            if name != _UNNAMED and not self._is_gpuds(value, theirs.get(name)):
                yield Change(pair, name, keys.get(name), value, is_users)

    def _is_gpuds(self, value: Any, token: Any) -> bool:
        """Whether gpud has patched this entry, on either side. Each worker does that for itself."""
        if type(token) is list and "gpud" in str(self._baseline[token[0]][0]).split(".")[0]:
            return True
        if type(value) is types.FunctionType:
            return bool(_label_of_function(value) == "gpud")
        return False

    def is_found_by_name(self, definition: Any) -> bool:
        """Whether its name would lead to the same function or class in the next worker."""
        owner = sys.modules.get(getattr(definition, "__module__", None) or "")
        for name in definition.__qualname__.split("."):
            if (id(owner), name) in self._rebound:
                return False
            owner = getattr(owner, "__dict__", {}).get(name)
        return True


def _is_attribute(name: Any) -> bool:
    return type(name) is tuple and name[0] == ATTRIBUTE


def _is_librarys(obj: Any) -> bool:
    cls = obj if issubclass(type(obj), type) else type(obj)
    home = getattr(sys.modules.get(str(cls.__module__)), "__dict__", {})
    return cls.__module__ not in ("builtins", "collections") and not origins.is_users(home)


def _subject(key: Any) -> int:
    if anatomy.is_address(key):
        return int(key)
    if issubclass(type(key), weakref.ref):
        return id(weakref.ref.__call__(key))
    return id(key)


def target(pair: Pair) -> Any:
    return sys.modules[pair.steps[0]] if type(pair.obj) is _Namespace else pair.obj


def path_of(pair: Pair) -> tuple[Path, ...]:
    return tuple(each.steps for each in pair.lineage())


class Finder:
    """Follows paths in a worker that has made its imports, and no change yet."""

    def __init__(self) -> None:
        self._view = Modules()
        self._entries: dict[int, tuple[Any, dict[Any, Any]]] = {}

    def find(self, path: tuple[Path, ...]) -> Any:
        """ABSENT if the path leads nowhere, since a module has been edited or upgraded."""
        ((module,), *rest) = path
        if module not in self._view.namespaces:
            return ABSENT
        obj: Any = sys.modules[module]
        for depth, (key, *positions) in enumerate(rest):
            if id(obj) not in self._entries:
                entries = self._view.entries(obj) if depth else self._view.namespaces[module]
                self._entries[id(obj)] = obj, entries or {}
            obj = self._entries[id(obj)][1].get(key, ABSENT)
            for at in positions:
                parts = (self._view.fixed(obj) or (None, ()))[1]
                obj = parts[at] if at < len(parts) else ABSENT
            if obj is ABSENT:
                break
        return obj


#: Set while a snapshot loads.
finder: Finder | None = None


def find(path: tuple[Path, ...]) -> Any:
    assert finder is not None
    if (found := finder.find(path)) is ABSENT:
        raise LookupError(f"{name_of_path(path)} is gone, since its module has changed")
    return found


def find_owner(path: tuple[Path, ...]) -> Any:
    """What is gone needs no change, so this does not raise."""
    assert finder is not None
    return finder.find(path)


def constants() -> list[tuple[str, tuple[str, str]]]:
    """Modules' short constants of text, each with its module and name.

    Some are sentinels, such as `argparse.SUPPRESS`, and an equal copy would not pass for one.
    """
    found = {
        id(value): (value, (module, name))
        for module, variables in environment.modules().items()
        for name, value in list(variables.items())
        if type(value) is str and str(name).isupper() and 1 < len(value) <= _LONGEST_CONSTANT
    }
    return [each for each in found.values() if each[0].isascii()]


def constant(module: str, name: str, data: bytes) -> str:
    found = find_owner(((module,), (name,)))
    return found if type(found) is str and found == data.decode() else data.decode()


def name_of_path(path: tuple[Path, ...]) -> str:
    keys = [step[0][1] if _is_attribute(step[0]) else step[0] for step in path]
    return ".".join(str(key) for key in keys if key != "__dict__" and type(key) is not tuple)


def apply(owner: Any, name: Any, key: Any, *value: Any) -> None:
    """Makes one change. Without a value it deletes the entry."""
    cls = type(owner)
    if owner is ABSENT:
        return
    if name == WHOLE:
        anatomy.set_members(owner, *value)
    elif name == _STATE:
        owner.__setstate__(*value)
    elif issubclass(cls, types.ModuleType):
        _put(object.__getattribute__(owner, "__dict__"), name, name, *value)
    elif issubclass(cls, type):
        type.__setattr__(owner, name, *value) if value else type.__delattr__(owner, name)
    elif not _is_attribute(name):
        _put(owner, name, key, *value)
    elif cls is contextvars.ContextVar:
        owner.set(*value)
    elif not value:
        object.__delattr__(owner, name[1])
    elif name[1] == "__dict__":
        anatomy.set_dictionary(owner, *value)
    elif name[1] == "__closure__":
        for cell, other in zip(owner.__closure__, value[0], strict=True):
            cell.cell_contents = other.cell_contents
    elif cls is types.FunctionType or cls is types.CellType:
        setattr(owner, name[1], *value)
    else:
        anatomy.set_attribute(owner, name[1], *value)


def _put(container: Any, name: Any, key: Any, *value: Any) -> None:
    base = anatomy.layout(type(container)).base
    if not value:
        for each in [k for k, _ in _pairs(container) if outline.key_of(k) == name]:
            with contextlib.suppress(KeyError):
                (base.remove if base is set else base.__delitem__)(container, each)
    elif base is set:
        base.add(container, key)
    else:
        base.__setitem__(container, key, *value)
