"""Holds one adapter for each library that gpud knows, loaded only after that library is."""

from __future__ import annotations

import gc
import importlib
import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpud._adapters.protocols import Generator, Pickler

#: For each top-level package, the module here whose `ADAPTER` knows it.
_MODULES = {
    "torch": "torch.adapter",
    "numpy": "numpy",
    "jax": "arrays",
    "jaxlib": "arrays",
    "cupy": "arrays",
    "pandas": "data",
    "polars": "data",
    "scipy": "data",
    "PIL": "data",
    "fastcore": "fastai",
    "fastai": "fastai",
    "matplotlib": "matplotlib",
    "optuna": "optuna",
}


class Recipe:
    """An object that pickles as the given `__reduce__` value."""

    def __init__(self, *reduced: Any) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Any:
        return self.reduced


def same(value: object) -> object:
    """Returns its argument. `__reduce__` must name a function even if there is nothing to build."""
    return value


class Adapter:
    #: The module that must have been imported before `apply_settings` can work.
    module = ""

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        """How to pickle one of the library's objects, or NotImplemented for the usual way."""
        return NotImplemented

    def is_data(self, cls: type) -> bool:
        """Whether a worker returns this type as a copy, and not as a proxy."""
        return False

    def elements(self, obj: Any) -> list[Any] | None:
        """The list inside a library's container, whose elements are each copied or proxied."""
        return None

    def is_model(self, obj: Any) -> bool:
        """Whether training changes it, as it does a module, a weight or an optimiser."""
        return False

    def is_optimizer(self, obj: Any) -> bool:
        return False

    def expose_resets(self, obj: Any) -> None:
        """Changes a stale optimiser, to no effect, so that a reset of it would be a change."""

    def is_scratch(self, obj: Any, name: str) -> bool:
        """Whether the library sets this attribute anew at each use, so that any call's will do."""
        return False

    def has_twins(self, cls: type) -> bool:
        """Whether `_remote/twins.py` keeps its instances alike on both sides, so links must not."""
        return False

    def hidden_parts(self, obj: Any) -> Iterable[Any]:
        """The objects that it holds in native code, where the collector does not see them."""
        return ()

    def summary(self, obj: Any, is_exact: bool) -> object:
        """Describes an array alike on any device. If `is_exact`, that covers its values too."""
        return None

    def is_sent_as(self, obj: Any, copy: Any) -> bool:
        """For one that cannot change and arrives as another type: whether this equals its copy."""
        return False

    def snapshot(self, obj: Any) -> object:
        """Records a copy of a worker's mutable data for `edit_since`. None if that is not done."""
        return None

    def edit_since(self, obj: Any, snapshot: Any) -> str | None:
        """If the copy has changed, whether to "overwrite" or to "replace" the worker's."""
        return None

    def overwrite(self, target: Any, source: Any) -> None:
        target[...] = source

    def setters(self, value: Any) -> tuple[Callable[..., None], Callable[..., None]]:
        """What a worker runs to assign this value to an attribute, and to an item."""
        return setattr, operator.setitem

    def settings(self) -> dict[str, Any]:
        """The library's global settings, which follow the caller. Read before every call."""
        return {}

    def apply_settings(self, changed: dict[str, Any]) -> None:
        """Applies in a worker the settings that the caller has changed."""

    def is_tracing(self) -> bool:
        """Whether `check_untraced` may raise."""
        return False

    def check_untraced(self, obj: Any) -> None:
        """Raises if it is an array that a tracer here would have to follow into a worker."""

    def leave_blocks(self) -> AbstractContextManager[object] | None:
        """Suspends any block of the caller's that would alter the objects which a worker loads."""
        return None

    def generator(self) -> Generator | None:
        """The library's global random generator."""
        return None

    def remember(self, saved: Iterable[Any]) -> object:
        """For a snapshot that has these objects: the library's state that it would not see."""
        return None

    def recall(self, remembered: Any) -> None:
        """Puts that state back, once those objects have loaded."""

    def registered(self) -> Iterable[str]:
        """Names what Python code has registered in the library's native code."""
        return ()

    def hide_gpus(self) -> None:
        """Keeps the library off CUDA, in a client that has called `gpud.hide_gpus`."""

    def holds_a_context(self) -> bool:
        """Whether the library has initialised CUDA in this process."""
        return False

    def preload(self) -> None:
        """In a fork server: imports what the library would otherwise import in every worker."""

    def fork_hazard(self) -> str | None:
        """In a throwaway child of a fork server: why the library would not work there."""
        return None

    def reseed(self) -> None:
        """Reseeds a forked worker, whose generators are copies of its siblings'."""

    def context_is_ruined(self, message: str) -> bool:
        """After an error with this text: whether the device can no longer be used."""
        return False

    def release_cache(self) -> None:
        """Frees the library's cached device memory, after an out-of-memory error."""


_by_type: weakref.WeakKeyDictionary[type, Adapter | None] = weakref.WeakKeyDictionary()


def _load(module: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"{__name__}.{module}").ADAPTER
    return adapter


def for_type(cls: type) -> Adapter | None:
    """The adapter of the library that defines this type or one of its bases."""
    try:
        return _by_type[cls]
    except KeyError:
        packages = [str(base.__module__).partition(".")[0] for base in reversed(cls.__mro__)]
        module = next((_MODULES[package] for package in packages if package in _MODULES), None)
        adapter = _by_type[cls] = None if module is None else _load(module)
        return adapter
    except TypeError:  # its metaclass makes it unhashable
        return None


def summary(obj: Any, is_exact: bool) -> object:
    adapter = for_type(type(obj))
    return None if adapter is None else adapter.summary(obj, is_exact)


_active: tuple[int, list[Adapter]] = (0, [])


def active() -> list[Adapter]:
    """The adapters of the libraries that this process has imported."""
    global _active
    if _active[0] != len(sys.modules):
        # Another thread may be in the middle of importing one of the libraries.
        ready = {package: _is_imported(package) for package in _MODULES if package in sys.modules}
        adapters = [_load(module) for module in {_MODULES[p]: None for p in ready if ready[p]}]
        _active = (len(sys.modules) if all(ready.values()) else 0, adapters)
    return _active[1]


def _is_imported(package: str) -> bool:
    module = sys.modules[package]
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def outside_blocks() -> AbstractContextManager[object]:
    """Wraps a worker's loading of what its caller has sent."""
    for adapter in active():
        if (found := adapter.leave_blocks()) is not None:
            return found
    return nullcontext()


def registered() -> set[str]:
    return {name for adapter in active() for name in adapter.registered()}


def for_module(module: str) -> Adapter:
    return _load(_MODULES[module.partition(".")[0]])


def ruin(messages: Iterable[str]) -> str | None:
    """The first line of the first error that has left the device unusable, if any has."""
    for message in messages:
        if any(adapter.context_is_ruined(message) for adapter in active()):
            return message.strip().partition("\n")[0]
    return None


def free_memory() -> None:
    """Frees garbage and caches. Call it after running out of memory, once the frames are gone."""
    gc.collect()
    for adapter in active():
        adapter.release_cache()
