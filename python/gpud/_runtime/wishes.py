"""Holds what a cell of the gpud kernel has asked for, since a worker is replaced between cells."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Wishes:
    #: Whether to park the notebook when the cell ends.
    park: bool = False
    #: Whether that may drop what a snapshot cannot hold.
    force: bool = False
    #: Whether to go back to the snapshot that a crash has left.
    recover: bool = False
    #: The `CheckpointRequest` for a file to write, and the `Restore` of one to go on from.
    checkpoint: dict[str, object] | None = None
    restore: dict[str, object] | None = None
    #: Sentences to show with the receipt, such as what a destroy has kept and why.
    remarks: list[str] = field(default_factory=list)


#: None outside the gpud kernel.
current: Wishes | None = None
#: Lists the named learners that would end with this process. gpud's client sets it.
named_learners: Callable[[], list[str]] = list
