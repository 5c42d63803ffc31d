"""Applies a caller's settings to a library now, or once the user's code has imported it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, dict[object, Callable[[], None]]] = {}


class _Finder:
    """Finds nothing itself, and notes when the loader that does has finished."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._finding:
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
                    # Adapters keep off a library that is still being imported.
                    vars(module.__spec__)["_initializing"] = False
                    if "." in name:
                        setattr(
                            sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], module
                        )
                    for action in _waiting.pop(name, {}).values():
                        action()

            loader.exec_module = execute_then_apply
        return spec


_finder = _Finder()


def waiting() -> list[Callable[[], None]]:
    return [action for actions in _waiting.values() for action in actions.values()]


def when_imported(module: str, action: Callable[[], None], replaces: object = None) -> None:
    """Actions run in order. Of those with the same `replaces`, only the last is kept."""
    if module in sys.modules:
        return action()
    actions = _waiting.setdefault(module, {})
    actions.pop(replaces, None)
    actions[replaces or object()] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
