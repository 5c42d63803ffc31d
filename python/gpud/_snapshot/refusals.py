"""Refuses a parking after which the learner would not go on as it does now."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gpud._snapshot import background, notebook
from gpud._system.errors import DaemonError

_MOST_LISTED = 4


def before_saving(request: dict[str, Any]) -> None:
    if "torch" in sys.modules and not request.get("may_lose_seeds"):
        from gpud._snapshot import losses

        if_any(losses.of_cudnn())


def after_saving(request: dict[str, Any]) -> None:
    """By now the learner's work has finished, and what cannot be saved at all has been named."""
    lost: list[str] = []
    iterators = []
    if "torch" in sys.modules:
        from gpud._snapshot import loaders

        iterators = loaders.running()
        if iterators and not request.get("may_lose_seeds"):
            lost += loaders.lost()
    if not request.get("may_lose_background"):
        lost += background.for_good(iterators)
    if_any(lost)


def if_any(losses: Iterable[str]) -> None:
    if lost := list(dict.fromkeys(losses)):
        more = f", and {len(lost) - _MOST_LISTED} more" if len(lost) > _MOST_LISTED else ""
        what, call = "learner", "call `gpud.park(learner, with_loss=True)`"
        if notebook.current is not None:
            what, call = "notebook", "write `%gpud park --force`"
        raise DaemonError(
            f"parking would lose {', '.join(lost[:_MOST_LISTED])}{more}",
            f"the {what} is as it was; to park it anyway, {call} "
            "or run `gpud park NAME --with-loss`",
        )
