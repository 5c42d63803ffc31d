"""Describes a move of a process's GPU tensors to the host, for one that cannot be parked."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Moved:
    nbytes: int = 0
    #: A sentence for each part that is still on the GPU, and why.
    staying: list[str] = field(default_factory=list)
    #: If the GPU has no room, this raises and can be called again. Nothing is lost.
    bring_back: Callable[[], None] = field(default=lambda: None, repr=False)


def move_to_host() -> Moved:
    if "torch" not in sys.modules or not sys.modules["torch"].cuda.is_initialized():
        return Moved()
    from gpud._reclaim import away

    return Moved(*away.send(), away.bring_back)
