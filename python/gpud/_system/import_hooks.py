"""Runs an action when a module has been imported, such as applying a caller's settings to it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, dict[object, Callable[[], None]]] = {}


class Watcher:
    """A finder that finds no module itself, but sees what the others find for those it wants."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def wants(self, name: str) -> bool:
        raise NotImplementedError

    def watch(self, spec: ModuleSpec) -> None:
        raise NotImplementedError

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._finding or not self.wants(name):
            return None
        self._finding.add(name)
        try:
            # `importlib.util.find_spec` would wait for a thread that is importing the package, and
            # that thread for the interpreter's import lock, which this one holds.
            for finder in list(sys.meta_path):
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    self.watch(spec)
                    return spec
        finally:
            self._finding.discard(name)
        return None


class _Finder(Watcher):
    """Wraps the real loader to run the actions after the import."""

    def wants(self, name: str) -> bool:
        return any(name in (each, _package(each)) for each in list(_waiting))

    def watch(self, spec: ModuleSpec) -> None:
        name = spec.name
        loader: Any = spec.loader
        if loader is not None and hasattr(loader, "__dict__"):
            execute = loader.exec_module

            def execute_then_apply(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    del loader.exec_module
                    # `_adapters.active` skips a library that is marked as still being imported.
                    vars(module.__spec__)["_initializing"] = False
                    if "." in name:
                        setattr(
                            sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], module
                        )
                    _run_actions(_package(name))

            loader.exec_module = execute_then_apply


_finder = _Finder()


def _package(module: str) -> str:
    return module.partition(".")[0]


def is_complete(module: str) -> bool:
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def _run_actions(package: str) -> None:
    """Runs ready actions. They wait for the package too: numpy 1 imports `numpy.random` early."""
    for module in [each for each in _waiting if _package(each) == package]:
        if is_complete(package) and is_complete(module):
            for action in _waiting.pop(module, {}).values():
                action()


def when_imported(module: str, action: Callable[[], None], replaces: object = None) -> None:
    """Runs `action` now or after the import, in order. It drops one with the same `replaces`."""
    _waiting.get(module, {}).pop(replaces, None)
    if module in sys.modules:
        return action()
    actions = _waiting.setdefault(module, {})
    actions[replaces or object()] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
