"""Lists the ways to save each object, best first.

1. What the next worker's imports will make is saved as where to find it.
2. What is tied to a process or a device, such as a lock, a file or a tensor, has a way of its own.
3. Any other object is saved by its real state.
4. If a part of that cannot be saved, its class's own pickling may know how to do without it.
"""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
import mmap
import pickle
import sys
import types
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, ClassVar, TypeVar

from gpud import _adapters
from gpud._adapters import Recipe, same
from gpud._pickling import (
    anatomy,
    classes,
    compiled,
    instances,
    layers,
    old_names,
    raised,
    sentinels,
    standard,
)
from gpud._pickling.pickling import Pickler
from gpud._pickling.way import Optional, Way, kept
from gpud._remote.protocols import SPECIAL_METHODS
from gpud._remote.proxy import Lease, Proxy, make_proxy
from gpud._runtime.caller import Caller
from gpud._snapshot import (
    concurrency,
    definitions,
    ended,
    event_writers,
    files,
    namespace,
    notebook,
    paths,
    regions,
)
from gpud._snapshot.archive import Form
from gpud._snapshot.changes import Changes
from gpud._snapshot.mappings import Mappings
from gpud._snapshot.regions import Regions, Span
from gpud._system import memory, origins

Attempt = Callable[[], Way]

_SAMPLERS = "torch.utils.data.sampler"


class Ways:
    #: The module and name of each of an older gpud's own definitions, by id. See `_parking`.
    old_definitions: ClassVar[dict[int, tuple[str, str]]] = {}

    def __init__(self, changes: Changes, missing: Container[str], form: Form) -> None:
        """`missing` names the modules that the next worker's imports will not bring back."""
        self._changes, self._missing = changes, missing
        self._shells = namespace.of_the_shell()
        self._modules = changes.every_module
        self._names = {id(each): name for name, each in reversed(list(sys.modules.items()))}
        #: Stand-ins for the globals of functions that belong to no module, by id.
        self._homes: dict[int, Recipe] = {}
        self._of_shell = {} if notebook.current is None else notebook.current.shell.paths
        #: The ids of objects that a restore finds, and does not make.
        self.found_again = set(changes.pairs)
        self.found_again.update(self._modules, self._of_shell)
        self.held = files.Held(form)
        self._mappings = Mappings(self.held)
        self.regions = Regions(self._mappings)
        #: How a call would pickle what has no real state to see.
        self.usual = Pickler()
        self.usual.keep_devices, self.usual.snapshot = True, self
        self.storages: dict[object, Span] = {}
        #: The storages that must not follow the learner to a GPU.
        self.on_host: set[object] = set()
        #: The objects already searched for such storages, by id.
        self.searched: dict[int, object] = {}
        #: See `scripts.Owners`. They are found at the first script module.
        self.script_owners: dict[int, dict[Any, str]] | None = None
        #: Tensors whose autograd graphs are left behind.
        self.tensors_with_graphs: list[Any] = []

    def store(self, storage: Any, stays_on_host: bool = False) -> object:
        from gpud._snapshot import storages

        return storages.store(storage, stays_on_host, self)

    def of(self, obj: Any) -> Iterator[Attempt]:
        """An attempt raises to pass to the next."""
        cls = type(obj)
        if cls is Optional:
            yield lambda: Way((kept, (obj.value,)))
            yield lambda: Way((kept, ()))
        elif issubclass(cls, Recipe):
            yield lambda: instances.of_reduced(obj.reduced)
        elif id(obj) in self._of_shell:
            yield lambda: Way((notebook.find, (self._of_shell[id(obj)],)))
        elif id(obj) in self._modules:
            yield lambda: Way((anatomy.dictionary, (self._modules[id(obj)],)))
        elif issubclass(cls, types.ModuleType):
            yield partial(self._module, obj)
        elif cls is types.FunctionType or issubclass(cls, type):
            yield from self._of_definition(obj)
        elif id(obj) in self._changes.pairs:
            yield partial(self._path, obj)
        elif issubclass(cls, BaseException):
            yield from (partial(_with_links, each, obj) for each in self._of_instance(obj))
        else:
            yield from self._of_instance(obj)

    def is_record(self, cls: Any) -> bool:
        """Whether every instance is saved by its real state, and that is just a dict or a tuple."""
        base, slots, dictionary = anatomy.layout(cls)
        if slots or _adapters.for_type(cls) or str(cls.__module__).startswith("gpud."):
            return False
        if base is tuple:
            return hasattr(cls, "_fields") and dictionary is None
        is_usual = not instances.defines(cls, "__del__", "__getattribute__")
        packages = {str(each.__module__).partition(".")[0] for each in cls.__mro__[:-1]}
        is_standard = not packages.isdisjoint(sys.stdlib_module_names)
        has_own_way = instances.has_own_pickling(cls) or is_standard
        return base is object and dictionary is not None and is_usual and not has_own_way

    def _path(self, obj: Any) -> Way:
        return Way((paths.find, (paths.path_of(self._changes.pairs[id(obj)]),)))

    def _module(self, obj: Any) -> Way:
        name = self._names.get(id(obj))
        if name is not None and name not in self._missing:
            return Way((importlib.import_module, (name,)))
        if (path := self._changes.unlisted.get(id(obj))) is not None:
            return Way((paths.find, (path,)))
        return definitions.module(obj, name)

    def _of_definition(self, obj: Any) -> Iterator[Attempt]:
        if id(obj) in self.old_definitions:
            yield lambda: Way((old_names.find, self.old_definitions[id(obj)]))
            return
        if self._has_name(obj):
            yield lambda: Way(None)
        elif id(obj) in self._changes.pairs:
            yield partial(self._path, obj)
        elif type(obj) is types.FunctionType:
            yield from self._of_function(obj)
        elif anatomy.is_written_in_python(obj) or obj.__module__ in self._missing:
            yield lambda: classes.way(obj, self._virtual_bases.get(id(obj), []))
        else:
            yield partial(self._as_usual, obj)

    def _has_name(self, obj: Any) -> bool:
        """Whether its name will lead to this function or class in the next worker."""
        # A wrapper of the user's may have taken the name of the library function that it wraps.
        if type(obj) is types.FunctionType and obj.__globals__ is origins.main():
            return False
        home = classes.home_of(obj, obj.__qualname__)
        is_imported = home is not None and home not in self._missing
        return is_imported and self._changes.is_found_by_name(obj)

    @functools.cached_property
    def _virtual_bases(self) -> dict[int, list[type]]:
        return definitions.virtual_bases()

    def _of_function(self, obj: Any) -> Iterator[Attempt]:
        home, used = obj.__globals__, definitions.globals_used(obj)
        if home.get("__name__") == compiled.HOME:
            yield partial(compiled.of_function, obj)
        elif home is origins.main():
            used = {name: each for name, each in used.items() if name not in self._shells}
            yield partial(definitions.function, obj, home, used)
        elif (module := self._modules.get(id(home))) is not None:
            name = self._names.get(id(module))
            is_imported = name is not None and name not in self._missing
            yield partial(definitions.function, obj, home, {} if is_imported else used)
        else:
            yield partial(definitions.function, obj, home, used)
            stand_in = self._homes.setdefault(id(home), Recipe(dict, ()))
            yield partial(definitions.function, obj, stand_in, used)

    def _of_instance(self, obj: Any) -> Iterator[Attempt]:
        cls = type(obj)
        try:
            way = self._own_way(obj)
        except Exception as error:
            yield partial(_raise, error)
            return
        if way is not None:
            yield lambda: way
        elif not anatomy.is_transparent(cls):
            yield partial(self._by_its_class, obj, False)
        elif issubclass(cls, enum.Enum) and not (
            self._has_name(cls) or id(cls) in self.found_again
        ):
            # A copy of its class has no member to look up.
            yield partial(instances.real_state, obj)
        elif instances.prefers_own_pickling(obj):
            yield partial(self._by_its_class, obj, not instances.is_value(cls))
            yield partial(instances.real_state, obj)
        else:
            yield partial(instances.real_state, obj)
            if instances.has_own_pickling(cls):
                yield partial(self._by_its_class, obj, True)

    def _own_way(self, obj: Any) -> Way | None:
        cls = type(obj)
        if cls is Caller:
            return Way((_caller, ()))
        if issubclass(cls, Proxy) and isinstance((state := obj._gpud_state).peer, Caller):
            if (form := self.held.form).file is not None and not form.may_lose:
                raise TypeError("it has stayed in its client, and only `with_loss` leaves it out")
            special = tuple(name for name in SPECIAL_METHODS if name in vars(cls))
            return Way((_proxy, (state.peer, state.key, state.type_name, special)))
        if (way := sentinels.way(obj) or ended.way(obj)) is not None:
            return way
        if cls is bytearray and obj:
            address = memory.address(memoryview(obj))
            return Way((regions.whole, (self.regions.add(same, obj, address, len(obj)),)))
        if cls is bytearray or cls is pickle.PickleBuffer:
            return Way(None)
        if cls is TypeVar and obj.__module__ in self._missing:
            return standard.type_variable(obj)
        if cls is mmap.mmap:
            return self._mappings.of_mmap(obj)
        if standard.is_file(obj):
            return layers.way(obj, partial(files.raw, held=self.held))
        if (
            cls is types.GeneratorType
            and obj.gi_frame
            and obj.gi_frame.f_globals.get("__name__") == _SAMPLERS
        ):
            from gpud._snapshot import samplers

            if inspect.getgeneratorstate(obj) == inspect.GEN_SUSPENDED and (
                way := samplers.way(obj)
            ):
                return way
        if (find := standard.finder(cls, concurrency.WAYS)) and (way := find(obj)) is not None:
            return way
        if cls.__module__ == event_writers.MODULE and (way := event_writers.way(obj)) is not None:
            return way
        if cls.__module__ == compiled.HOME and (way := compiled.of_context(obj)) is not None:
            return way
        library = getattr(_adapters.for_type(cls), "module", None)
        if library == "numpy":
            from gpud._snapshot import arrays

            if (way := arrays.way(obj, self.regions)) is not None:
                return way
        # `torch_objects` also handles fastai's loaders.
        if library in ("torch", "fastcore.basics") and "torch" in sys.modules:
            from gpud._snapshot import torch_objects

            if (reduced := torch_objects.reduce(obj, self)) is not NotImplemented:
                return instances.of_reduced(reduced)
        if anatomy.is_transparent(cls) and not hasattr(cls, "_gpud_reduce_"):
            return None
        way = self._as_usual(obj)
        return None if way.make is None else way

    def _as_usual(self, obj: Any) -> Way:
        self.usual.handles.clear()
        reduced = self.usual.reducer_override(obj)
        if self.usual.handles:
            raise TypeError("a handle that the worker made ends with it")
        return Way(None) if reduced is NotImplemented else instances.of_reduced(reduced)

    def _by_its_class(self, obj: Any, replaces: bool) -> Way:
        """With the attributes that this drops. If `replaces`, also with those that it changes."""
        cls: Any = type(obj)
        reduce = self.usual.dispatch_table.get(cls)
        reduced = reduce(obj) if reduce else cls.__reduce_ex__(obj, 4)
        if isinstance(reduced, str):
            if (home := classes.home_of(obj, reduced)) is None or home in self._missing:
                raise TypeError(f"it is saved by its name, {reduced}, which does not lead to it")
            return Way((definitions.named, (home, reduced)))
        stale = instances.of_this_process(obj)
        saved = {k: Optional(v) for k, v in anatomy.attributes(obj).items() if k not in stale}
        way = instances.of_reduced(reduced, (cls, saved, replaces) if saved else None)
        # A built-in iterator or function may rightly come back as one of another class.
        return way._replace(keeps_class=not cls.__module__.endswith("builtins"))


def _raise(error: Exception) -> Way:
    raise error


def _with_links(attempt: Attempt, error: BaseException) -> Way:
    return raised.with_links(attempt(), error)


def _caller() -> Caller:
    return Caller(None)


def _proxy(caller: Caller, key: int, type_name: str, special: tuple[str, ...]) -> Proxy:
    return make_proxy(caller, Lease(key, None), type_name, special)
