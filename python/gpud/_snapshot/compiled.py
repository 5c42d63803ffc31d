"""Saves the settings and backends of `torch.compile`."""

from __future__ import annotations

import importlib
import re
import sys
from typing import Any

#: The globals that it adds to a module whose code it compiles. It expects those names to be free.
ADDED = re.compile(r"__(builtins_dict|compiled_fn|resume_at|import_|_unnamed_scope)|.*_\d+_c\d+$")
_CONFIGS = ("torch._dynamo.config", "torch._inductor.config")
_REGISTRY = "torch._dynamo.backends.registry"


def read_settings() -> list[tuple[str, str, Any]]:
    """The compiler's settings that are not at their defaults."""
    found = []
    for name in filter(sys.modules.__contains__, _CONFIGS):
        config = sys.modules[name]
        is_default = getattr(config, "_is_default", lambda key: False)
        changed = (key for key in config._config if not is_default(key))
        found += [(name, key, getattr(config, key)) for key in changed]
    return found


def apply_settings(saved: list[tuple[str, str, Any]]) -> None:
    for name, key, value in saved:
        setattr(importlib.import_module(name), key, value)


def read_backends() -> dict[str, Any]:
    """Those that torch has not registered itself."""
    known = getattr(sys.modules.get(_REGISTRY), "_COMPILER_FNS", {})
    homes = {name: str(getattr(f, "func", f).__module__) for name, f in known.items()}
    return {name: known[name] for name, home in homes.items() if not home.startswith("torch.")}


def add_backends(saved: dict[str, Any]) -> None:
    for name, backend in saved.items():
        registry = importlib.import_module(_REGISTRY)
        registry._BACKENDS.setdefault(name, None)
        registry._COMPILER_FNS[name] = backend
