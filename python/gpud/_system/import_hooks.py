"""Runs an action when a module has been imported, such as applying a caller's settings to it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, dict[object, Callable[[], None]]] = {}


class _Finder:
    """Finds no module itself, but wraps the real loader to run the actions after the import."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in self._finding or not any(name in (each, _package(each)) for each in _waiting):
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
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
        return spec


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
