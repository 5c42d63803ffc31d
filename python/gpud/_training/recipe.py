"""Holds what a training call asks for beyond plain steps: the proto's `Recipe`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Recipe:
    schedule: str | None = None
    warmup_steps: int | None = None
    schedule_steps: int | None = None
    clip: float | None = None
    accumulate: int = 1
    metrics: Sequence[str] = ()
    checkpoint: str | None = None
    checkpoint_steps: int | None = None
    best: str | None = None
    best_by: str = "loss"
    restart: bool = False

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> Recipe:
        given = request.get("recipe") or {}
        names = (each.name for each in fields(cls))
        return cls(**{n: given[n] for n in names if given.get(n) not in (None, "unspecified")})
