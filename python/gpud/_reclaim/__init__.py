"""Takes GPU memory back from ordinary objects, in the process that holds them.

`import gpud` imports this, so the work is imported only when it is asked for, and torch never is.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from gpud._reclaim.methods import install

if TYPE_CHECKING:
    from gpud._reclaim.moving import Moved

__all__ = ["install", "lose_device", "move_to_host", "on_gpu"]


def on_gpu() -> list[tuple[str, int]]:
    """The variables of `__main__` that hold GPU memory, largest first, with all that each holds."""
    if "torch" not in sys.modules:
        return []
    from gpud._reclaim import holders

    return holders.on_gpu()


def move_to_host() -> Moved:
    """Moves this process's GPU tensors to the host in place, until `bring_back`."""
    from gpud._reclaim import moving

    return moving.move_to_host()


def lose_device(reason: str) -> list[str]:
    """Gives up all that is on a GPU whose context is ruined. Returns the variables affected."""
    if "torch" not in sys.modules:
        return []
    from gpud._reclaim import losing

    return losing.lose_device(reason)
