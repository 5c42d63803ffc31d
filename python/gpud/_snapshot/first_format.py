"""Holds the functions that only snapshots of format 1 name."""

from __future__ import annotations

import importlib
import io
import sys
import types
import weakref
from typing import Any


def _globals_of(name: str) -> dict[str, Any]:
    # No file holds the module of a typed model's source.
    if name == "gpud_model":
        return vars(sys.modules.setdefault(name, types.ModuleType(name)))
    return vars(importlib.import_module(name))


def _weak_reference(target: object) -> weakref.ref[Any]:
    return weakref.ref(set() if target is None else target)


def _closed_file() -> io.BytesIO:
    with io.BytesIO() as file:
        return file
