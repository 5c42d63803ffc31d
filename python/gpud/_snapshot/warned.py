"""Saves which warnings have been given, so that the next worker does not repeat them.

Python notes them in each module, and forgets them whenever the filters get a new version.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

from gpud._pickling import anatomy

_REGISTRY = "__warningregistry__"


def read() -> dict[str, Any]:
    version, found = _version(), {}
    for name, module in list(sys.modules.items()):
        registry = (anatomy.dictionary(module) or {}).get(_REGISTRY)
        if type(registry) is dict and registry.get("version") == version:
            found[name] = dict(registry)
    return found


def apply(saved: dict[str, Any]) -> None:
    for name, registry in saved.items():
        if (own := anatomy.dictionary(sys.modules.get(name))) is not None:
            own[_REGISTRY] = registry | {"version": _version()}


def _version() -> object:
    """Only a warning shows it. The usual way to ignore one would change the version."""
    filters: Any = warnings.filters
    registry: dict[Any, Any] = {}
    filters.insert(0, ("ignore", None, Warning, None, 0))
    try:
        warnings.warn_explicit("", Warning, "", 0, registry=registry)
    finally:
        del filters[0]
    return registry.get("version")
