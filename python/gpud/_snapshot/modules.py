"""Says what an outline shows of the imported modules, and of everything that they hold."""

from __future__ import annotations

import collections
import contextvars
import copyreg
import functools
import io
import itertools
import marshal
import operator
import os
import pickle
import sys
import types
import warnings
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._pickling import anatomy, caches, counters, standard
from gpud._snapshot import environment, foreign_functions, outline
from gpud._snapshot.outline import ABSENT, ATTRIBUTE, Pair
from gpud._snapshot.plain import Plain
from gpud._system import origins, sources
from gpud._system.origins import is_of_the_process

# fmt: off
#: Python's own notes in a module or a class, and torch's note of a setting that is saved as such.
_NOISE = frozenset({
    "__annotations__", "__builtins__", "__cached__", "__dict__", "__doc__", "__file__",
    "__loader__", "__path__", "__slotnames__", "__spec__", "__warningregistry__", "__weakref__",
    "_abc_impl", "_GLOBAL_DEVICE_CONTEXT",
})
# fmt: on
#: Most of the standard library's state describes the interpreter. These hold the program's.
_STANDARD_BUT_CARRIED = ("logging", "copyreg", "mimetypes")

#: The keys of entries that stand for a whole container, its entries that have no name, its size,
#: and the state of an object that is not written in Python.
WHOLE, UNNAMED, _SIZE, STATE = ("whole",), ("unnamed",), ("size",), ("state",)
_MANY = 256
#: A pool makes threads or connections as it needs them. Only these attributes of it are state.
_POOLS = {
    "concurrent.futures.thread.ThreadPoolExecutor": ("_max_workers", "_shutdown"),
    "sqlalchemy.pool.impl.QueuePool": (),
}
_REDUCERS: Any = collections.ChainMap({itertools.count: counters.reduce}, copyreg.dispatch_table)


@functools.cache
def _is_installed(file: str) -> bool:
    return origins.is_library(file) and not file.startswith(origins.PACKAGE)


def _is_standard(name: str) -> bool:
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names and package not in _STANDARD_BUT_CARRIED


class _Kind(NamedTuple):
    """What a view has found out about a class."""

    cls: type
    name: str
    base: Any
    is_open: bool
    is_of_the_process: bool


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
        self._kinds: dict[int, _Kind] = {}

    def root(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        return {
            name: _namespace(self.namespaces[name])
            for name in (self.namespaces if names is None else names)
            if name in self.namespaces and (name in self.standard or not is_of_the_process(name))
        }

    def fixed(self, value: Any) -> tuple[Any, Sequence[Any]] | None:
        cls = type(value)
        if cls is dict or cls is type or cls is types.CellType:
            return None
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
            is_of_file = standard.is_file(value.__self__)
            return ("built-in", value.__name__), (value.__self__,) if is_of_file else ()
        if issubclass(cls, types.ModuleType):
            return ("module", str(object.__getattribute__(value, "__dict__").get("__name__"))), ()
        if cls is weakref.ref:
            return ("weak", outline.name_of(type(value()))), ()
        if caches.is_cached_function(value) and not caches.is_users_cached_function(value):
            return "cached", (value.__dict__.get("__wrapped__"),)
        return super().fixed(value)

    def label(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.FunctionType:
            return label_of_function(obj)
        if issubclass(cls, type):
            return "class", outline.name_of(obj)
        _, name, base, is_open, _ = self._kinds.get(id(cls)) or self._kind(cls)
        if is_open:
            return name
        if standard.is_file(obj):
            return name, standard.standard_stream(obj) or self._pid
        if self._is_closed(obj) or cls is types.CellType or cls is contextvars.ContextVar:
            return name
        if base is frozenset:
            return name, len(obj), _digest(sorted(map(repr, map(_named, anatomy.members(obj)))))
        if base in anatomy.FIXED_BASES:
            return name, base.__repr__(obj)
        if caches.is_cached_function(obj):
            return name, label_of_function(obj.__wrapped__), obj.cache_info().currsize
        if (summary := _adapters.summary(obj, is_exact=True)) is not None:
            return name, summary
        if not _takes_state(obj, reduced := reduced_of(obj)):
            return name, _digest(reduced)
        # It must stay this very object, since its library's native code may refer to it.
        arguments = [type(a) if _takes_state(a, reduced_of(a)) else a for a in reduced[1]]
        return name, _digest(arguments)

    def hides_state(self, obj: Any, parent: Pair) -> bool:
        may_hide = self._has_users and is_stateful(obj)
        # A library's object makes its connection again, but no import advances a generator.
        is_kept = is_with_the_user if hasattr(type(obj), "__next__") else is_users
        return may_hide and not self._is_closed(obj) and is_kept(parent)

    @functools.cached_property
    def _has_users(self) -> bool:
        return any(map(origins.is_users, self.namespaces.values()))

    def _kind(self, cls: type) -> _Kind:
        base, module = anatomy.layout(cls).base, getattr(cls, "__module__", "")
        is_open = base is tuple or base in anatomy.OPEN_BASES
        found = _Kind(cls, outline.name_of(cls), base, is_open, is_of_the_process(module))
        return self._kinds.setdefault(id(cls), found)

    def _is_closed(self, obj: Any) -> bool:
        if id(obj) in self._closed:
            return True
        if issubclass(cls := type(obj), type):
            return is_of_the_process(getattr(obj, "__module__", ""))
        return (self._kinds.get(id(cls)) or self._kind(cls)).is_of_the_process

    def entries(self, obj: Any) -> dict[Any, Any] | None:
        cls = type(obj)
        if cls is Namespace:
            return _without_noise(obj.variables)
        if self._is_closed(obj):
            return None
        if issubclass(cls, type):
            is_open = anatomy.is_written_in_python(obj) and not _is_standard(str(obj.__module__))
            return _without_noise(vars(obj)) if is_open else None
        if (kept := _POOLS.get((self._kinds.get(id(cls)) or self._kind(cls)).name)) is not None:
            return {(ATTRIBUTE, name): getattr(obj, name) for name in kept}
        if foreign_functions.is_one(obj):
            return {(ATTRIBUTE, k): v for k, v in foreign_functions.settings(obj).items()}
        if (found := super().entries(obj)) is not None:
            return found
        if standard.is_file(obj) or _adapters.summary(obj, is_exact=False) is not None:
            return None
        reduced = reduced_of(obj)
        return {STATE: _digest(reduced[2])} if _takes_state(obj, reduced) else None

    def _is_plain(self, container: Any) -> bool:
        return self._plain.classes_in(container) is not None

    def items(self, obj: Any) -> dict[Any, Any]:
        if (base := anatomy.layout(type(obj)).base) is object:
            return {}
        if type(obj) in anatomy.CONTAINERS and len(obj) > _MANY and self._is_plain(obj):
            content = sorted(map(repr, obj)) if base in (set, frozenset) else obj
            return {WHOLE: zlib.crc32(marshal.dumps(content, 2))}
        if type(obj) is dict and all(map(operator.is_, map(type, obj), itertools.repeat(str))):
            return obj.copy()
        if base not in (*anatomy.MAPPINGS, set):
            members = anatomy.members(obj) if base is not frozenset else []
            return {_SIZE: len(members), **dict(enumerate(members))} if members else {}
        found, unnamed = {}, 0
        for key, value in pairs_in(obj):
            if (name := key if type(key) is str else outline.key_of(key)) is ABSENT:
                unnamed += 1
            else:
                found[name] = value
        if unnamed:
            found[UNNAMED] = unnamed
        return found


class Namespace:
    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables


#: By the id of their variables, so that a module is the same object in every view.
_namespaces: weakref.WeakValueDictionary[int, Namespace] = weakref.WeakValueDictionary()


def _namespace(variables: dict[str, Any]) -> Namespace:
    return _namespaces.get(id(variables)) or _namespaces.setdefault(
        id(variables), Namespace(variables)
    )


def is_users(pair: Pair) -> bool:
    """Whether it is in a module of the user's, and not inside a library's object there."""
    module, *inside = pair.lineage() or [pair]
    is_own = type(module.obj) is Namespace and origins.is_users(module.obj.variables)
    return is_own and not any(is_librarys(each.obj) for each in inside)


def is_with_the_user(pair: Pair) -> bool:
    """Whether it is in a module of the user's, also inside an instance of a library's class."""
    module, *inside = pair.lineage() or [pair]
    is_own = type(module.obj) is Namespace and origins.is_users(module.obj.variables)
    classes = (each.obj for each in inside if issubclass(type(each.obj), type))
    return is_own and not any(map(is_librarys, classes))


def is_stateful(obj: Any) -> bool:
    """Whether it is a generator, a connection or the like, whose state cannot be compared."""
    cls = type(obj)
    package = str(cls.__module__).partition(".")[0]
    is_code = callable(obj) and package in ("builtins", "ctypes", "_ctypes", "functools")
    if package not in sys.stdlib_module_names or is_code or anatomy.is_transparent(cls):
        return False
    is_seen = cls in (types.CellType, contextvars.ContextVar) or standard.is_file(obj)
    return not is_seen and _digest(obj) is None


def is_librarys(obj: Any) -> bool:
    cls = obj if issubclass(type(obj), type) else type(obj)
    home = getattr(sys.modules.get(str(cls.__module__)), "__dict__", {})
    return cls.__module__ not in ("builtins", "collections") and not origins.is_users(home)


def _without_noise(variables: Any) -> dict[Any, Any]:
    return {k: v for k, v in list(variables.items()) if type(k) is str and k not in _NOISE}


def pairs_in(container: Any) -> Iterator[tuple[Any, Any]]:
    members = anatomy.members(container)
    if issubclass(type(container), set):
        return ((each, None) for each in members)
    return zip(members[::2], members[1::2], strict=True)


def _named(key: Any) -> Any:
    return None if (name := outline.key_of(key)) is ABSENT else name


def label_of_function(function: Any) -> Any:
    if type(function) is not types.FunctionType:
        return None
    code = function.__code__
    if code.co_filename.startswith(origins.PACKAGE):
        return "gpud"
    if not _is_installed(code.co_filename) and origins.is_users(function.__globals__):
        # Its file may have been edited since it was imported.
        return code.co_name, sources.digest(code)
    return code.co_name, code.co_firstlineno


def reduced_of(obj: Any) -> Any:
    try:
        cls: Any = type(obj)
        return counters.reduce(obj) if cls is itertools.count else cls.__reduce_ex__(obj, 4)
    except Exception:
        return None


def _takes_state(obj: Any, reduced: Any) -> bool:
    """Whether the object can be given another's state in place, as a random generator can."""
    cls: Any = type(obj)
    has_state = type(reduced) is tuple and len(reduced) > 2 and hasattr(cls, "__setstate__")
    return has_state and cls.__hash__ is object.__hash__


def _digest(value: Any) -> int | None:
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 4)
    pickler.dispatch_table = _REDUCERS
    try:
        # pickle looks each class up by its name, which may be deprecated.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pickler.dump(value)
    except Exception:
        return None
    return zlib.crc32(stream.getbuffer())


def is_attribute(name: Any) -> bool:
    return type(name) is tuple and name[0] == ATTRIBUTE
