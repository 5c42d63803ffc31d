"""What gpud knows about each library. An adapter is loaded only once its library has been."""

from __future__ import annotations

import importlib
import sys
import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpud._wire.pickling import Pickler

#: For each top-level package, the module here whose `ADAPTER` knows it.
_MODULES = {
    "torch": "torch",
    "numpy": "numpy",
    "jax": "arrays",
    "jaxlib": "arrays",
    "cupy": "arrays",
    "pandas": "data",
    "polars": "data",
    "scipy": "data",
    "PIL": "data",
}


class Adapter:
    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        """How to pickle one of the library's objects, or NotImplemented for the usual way."""
        return NotImplemented

    def is_data(self, cls: type) -> bool:
        """Whether a worker returns this type as a copy, and not as a proxy."""
        return False

    def preload(self) -> None:
        """In a fork server: imports what the library would otherwise import in every worker."""

    def fork_hazard(self) -> str | None:
        """In a throwaway child of a fork server: why the library would not work there."""
        return None

    def reseed(self) -> None:
        """In a forked worker, whose generators are copies of its siblings'."""

    def context_is_ruined(self, message: str) -> bool:
        """After an error with this text: whether the device can no longer be used."""
        return False

    def release_cache(self) -> None:
        """After running out of memory."""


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


def active() -> list[Adapter]:
    """The adapters of the libraries that this process has imported."""
    modules = {module: None for package, module in _MODULES.items() if sys.modules.get(package)}
    return [_load(module) for module in modules]
