"""Saves what `torch.compile` has made as how to make it. It compiles again when it is called."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
from typing import Any

from gpud._snapshot.graph import Way

HOME = "torch._dynamo.eval_frame"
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


def of_function(function: Any) -> Way:
    context = inspect.getclosurevars(function).nonlocals.get("self")
    original = vars(function).get("_torchdynamo_orig_callable")
    if context is None or original is None:
        raise TypeError("it is a part of torch's compiler")
    return Way((context, (inspect.getclosurevars(function).nonlocals.get("fn", original),)))


def of_context(obj: Any) -> Way | None:
    """Its real state is tied to this process, and its own pickling drops options."""
    cls = type(obj)
    if cls is not vars(sys.modules[HOME]).get("OptimizeContext"):
        return None
    own = {name.lstrip("_"): value for name, value in vars(obj).items()}
    names = own.keys() & inspect.signature(cls).parameters.keys()
    return Way((_context, (cls, tuple((name, own[name]) for name in sorted(names)))))


def _context(cls: Any, options: Any) -> Any:
    return cls(**dict(options))
