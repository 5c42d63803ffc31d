"""Tracks the libraries' settings that a client and a worker last had in common."""

from __future__ import annotations

import sys
from typing import Any

from gpud import _adapters
from gpud._adapters import Adapter
from gpud._adapters.configs import CONFIGS
from gpud._system import import_hooks

#: What a call sets of these stays in its worker. They are about that process's share of the
#: machine, its screen or its imports, or are blocks that the caller is inside.
STAYING = {
    "torch": ("device", "threads", "blocks"),
    "matplotlib": ("interactive",),
    "fastcore.basics": ("use_cuda", "device", "cpus", "callbacks"),
}

#: A cache: the active adapters, the number of modules, and what has settings among those.
_found: tuple[object, int, dict[str, Adapter]] = (None, 0, {})


def libraries() -> dict[str, Adapter]:
    """The imported libraries that have settings, by module."""
    global _found
    adapters, count = _adapters.active(), len(sys.modules)
    if adapters is not _found[0] or count != _found[1]:
        found = {a.module: a for a in adapters if type(a).settings is not Adapter.settings}
        present = [name for name in CONFIGS if sys.modules.get(name) is not None]
        ready = {name: CONFIGS[name] for name in present if import_hooks.is_complete(name)}
        _found = adapters, count if len(ready) == len(present) else 0, found | ready
    return _found[2]


def apply(module: str, changed: dict[str, Any]) -> None:
    (CONFIGS.get(module) or _adapters.for_module(module)).apply_settings(changed)


def _differs(now: object, before: object) -> bool:
    try:
        return now is not before and bool(now != before)
    except Exception:
        return True


def difference(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    if not _differs(now, before):
        return {}
    return {k: v for k, v in now.items() if k not in before or _differs(v, before[k])}
