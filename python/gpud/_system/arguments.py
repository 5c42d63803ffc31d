"""Checks the whole-number arguments of the memory and sizing functions."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

from gpud._system.errors import InvalidRequest


def count(name: str, value: Any, least: int = 1, hint: str = "") -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    hint = hint or f"give a whole number, {least} or more"
    raise InvalidRequest(f"{name} cannot be {value!r}", hint)
