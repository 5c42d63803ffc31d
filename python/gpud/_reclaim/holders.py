"""Finds the variables that hold GPU memory."""

from __future__ import annotations

from typing import Any

import torch

from gpud._memory import inspection
from gpud._reclaim.census import is_on_gpu, storages_of, walking
from gpud._reclaim.walk import Kind, reach
from gpud._system import origins


def on_gpu() -> list[tuple[str, int]]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call,unused-ignore]
        return []
    found = []
    #: What is known to lead to none, such as a large data set that several variables hold.
    barren: dict[int, Any] = {}
    with walking() as walker:

        def parts(value: object) -> list[Any]:
            is_end = id(value) in barren or walker.kind(value) is Kind.CLASS
            return [] if is_end else walker.parts(value)

        for name, value in inspection.visible(origins.main()).items():
            seen: dict[int, Any] = {}
            held = (t for t in reach([value], parts, seen) if walker.kind(t) is Kind.TENSOR)
            sizes = {s._cdata: s.nbytes() for t in filter(is_on_gpu, held) for s in storages_of(t)}
            if sizes:
                found.append((name, sum(sizes.values())))
            else:
                barren |= seen
    return sorted(found, key=lambda each: -each[1])
