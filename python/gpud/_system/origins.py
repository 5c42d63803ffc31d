"""Tells the user's own code from installed libraries."""

from __future__ import annotations

import os
import sys
from typing import Any

_STANDARD = os.path.dirname(os.__file__)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def main() -> dict[str, Any]:
    """The notebook's or the script's namespace."""
    return vars(sys.modules["__main__"])


def is_library(path: str) -> bool:
    return "-packages" in path or path.startswith((_STANDARD, _PACKAGE)) or "lib-dynload" in path


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module in the user's project."""
    file = namespace.get("__file__")
    return isinstance(file, str) and os.path.isabs(file) and not is_library(file)
