"""Pickles a worker's objects for a snapshot, keeping what a call's pickler would drop."""

from __future__ import annotations

import contextlib
import importlib
import io
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from gpud import _adapters
from gpud._adapters import Recipe
from gpud._pickling import definitions
from gpud._pickling.pickling import Pickler
from gpud._remote.protocols import SPECIAL_METHODS
from gpud._remote.proxy import Lease, Proxy, make_proxy
from gpud._runtime.caller import Caller
from gpud._snapshot import namespace, placement
from gpud._system import origins

#: The module of a typed model's source, which no file holds.
_MODEL = "gpud_model"
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_OBJECTS_BETWEEN_CHECKS = 1000


class SnapshotPickler(Pickler):
    keep_devices = True

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check, self._count = check, 0
        self._shells = namespace.of_the_shell()
        #: The functions and classes that went by value, by id.
        self.definitions: dict[int, Any] = {}
        #: The globals of `__main__` that those functions use.
        self.globals: set[str] = set()
        #: Objects with an attribute that names a device, by id.
        self.placed: dict[int, tuple[object, dict[str, str]]] = {}
        #: The storages of tensors, whose bytes are left for the caller to write.
        self.storages: dict[object, Any] = {}
        #: The storages that must not follow the learner to a GPU.
        self.on_host: set[object] = set()
        #: The objects already searched for such storages, by id.
        self.searched: dict[int, object] = {}
        #: Tensors whose autograd graphs are left behind.
        self.tensors_with_graphs: list[Any] = []

    @property
    def snapshot(self) -> SnapshotPickler:  # type: ignore[override]
        return self

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.referenced:
            return self.refer(obj)
        self._count += 1
        if self._count % _OBJECTS_BETWEEN_CHECKS == 0:
            self._check()
        cls = type(obj)
        if cls is types.FunctionType or issubclass(cls, type):
            reduced = self._function(obj) if cls is types.FunctionType else self._class(obj)
            if reduced is not NotImplemented:
                self.definitions[id(obj)] = obj
            return reduced
        if (reduced := _reduce_special(obj)) is not NotImplemented:
            return reduced
        if cls.__dictoffset__ and not issubclass(cls, types.ModuleType):
            with contextlib.suppress(AttributeError):
                if named := placement.named_in(object.__getattribute__(obj, "__dict__")):
                    self.placed[id(obj)] = (obj, named)
        # `torch_objects` also handles fastai's objects, such as its loaders.
        adapter = _adapters.for_type(cls)
        if adapter and adapter.module in ("torch", "fastcore.basics") and "torch" in sys.modules:
            from gpud._snapshot import torch_objects

            if (reduced := torch_objects.reduce(obj, self)) is not NotImplemented:
                return reduced
        reduced = super().reducer_override(obj)
        if self.handles:
            raise TypeError("a handle that the worker made ends with it")
        return reduced

    def store(self, storage: Any, stays_on_host: bool = False) -> object:
        from gpud._snapshot import storages

        return storages.store(storage, stays_on_host, self)

    def _class(self, cls: type) -> Any:
        return definitions.track(cls, self.reduce_definition(cls))

    def _function(self, function: types.FunctionType) -> Any:
        """A function that goes by value still shares its module's globals afterwards."""
        home, name = function.__globals__, str(function.__globals__.get("__name__"))
        module = sys.modules.get(name)
        if home is origins.main():
            reduced = self.reduce_into_main(function)
            slots = reduced[2][1]
            used = {k: v for k, v in slots["__globals__"].items() if k not in self._shells}
            slots["__globals__"] = used
            self.globals.update(used)
            return definitions.track(function, reduced)
        is_shared = getattr(module, "__dict__", None) is home and (
            name == _MODEL or home.get("__spec__") is not None
        )
        if is_shared:
            self.globals_ref.setdefault(id(home), Recipe(_globals_of, (name,)))
        reduced = self.reduce_definition(function)
        if reduced is not NotImplemented and is_shared and name != _MODEL:
            reduced[2][1]["__globals__"] = {}
        return definitions.track(function, reduced)


@contextlib.contextmanager
def models_by_value() -> Iterator[None]:
    """Pickles a typed model by value. Rerunning its source repeats effects and resets globals."""
    if (module := sys.modules.get(_MODEL)) is None:
        yield
        return
    cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)  # type: ignore[no-untyped-call]


def _reduce_special(obj: Any) -> Any:
    cls = type(obj)
    if cls is Caller:
        return _caller, ()
    if issubclass(cls, Proxy) and isinstance((state := obj._gpud_state).peer, Caller):
        special = tuple(name for name in SPECIAL_METHODS if name in vars(cls))
        return _proxy, (state.peer, state.key, state.type_name, special)
    if cls is weakref.ref:
        return _weak_reference, (obj(),)
    if cls in _FILES and obj.closed:
        # What `with open(...) as file` leaves behind.
        return _closed_file, ()
    return NotImplemented


def _globals_of(name: str) -> dict[str, Any]:
    if name == _MODEL:
        return vars(sys.modules.setdefault(name, types.ModuleType(name)))
    return vars(importlib.import_module(name))


def _caller() -> Caller:
    return Caller(None)


def _proxy(caller: Caller, key: int, type_name: str, special: tuple[str, ...]) -> Proxy:
    return make_proxy(caller, Lease(key, None), type_name, special)


def _weak_reference(target: object) -> weakref.ref[Any]:
    return weakref.ref(set() if target is None else target)


def _closed_file() -> io.BytesIO:
    with io.BytesIO() as file:
        return file
