"""Lists a report's tensors in columns, which are quick to make and to send."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpud._memory.report import MemoryReport, TensorInfo


class Listing(NamedTuple):
    """Many `TensorInfo`s, as a list for each field. They cross to a client ten times as fast so."""

    nbytes: list[int]
    shape: list[tuple[int, ...]]
    dtype: list[str]
    device: list[str]
    group: list[str]
    paths: list[list[str]]
    is_view: list[bool]

    def tensors(self) -> list[TensorInfo]:
        made = []
        for nbytes, shape, dtype, device, group, paths, is_view in zip(*self, strict=True):
            # A frozen class's constructor would take most of the time.
            made.append(tensor := object.__new__(TensorInfo))
            own = tensor.__dict__
            own["nbytes"], own["shape"], own["dtype"] = nbytes, shape, dtype
            own["device"], own["group"], own["paths"] = device, group, paths
            own["is_view"] = is_view
        return made


def whole(report: MemoryReport, listing: Listing) -> MemoryReport:
    """Joins a report that lacks its tensors with their listing."""
    return replace(report, tensors=listing.tensors())
