"""Refuses a snapshot after which the learner would not go on as it does now."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gpud._snapshot import background, notebook
from gpud._system.errors import DaemonError

_MOST_LISTED = 4


def before_saving(request: dict[str, Any]) -> None:
    if not request.get("may_lose_seeds"):
        if_any(_of_cudnn())


def after_saving(request: dict[str, Any]) -> None:
    """By now the learner's work has finished, and what cannot be saved at all has been named."""
    lost = [] if request.get("may_lose_seeds") else _of_loaders()
    if not request.get("may_lose_background"):
        lost += background.for_good(_loader_iterators())
    if_any(lost)


def of_random_state() -> list[str]:
    return [*_of_cudnn(), *_of_loaders()]


def losses() -> list[str]:
    """All that a learner's snapshot lacks."""
    return [*of_random_state(), *background.for_good(_loader_iterators())]


def _of_cudnn() -> list[str]:
    if "torch" not in sys.modules:
        return []
    from gpud._snapshot import losses

    return list(losses.of_cudnn())


def _loader_iterators() -> list[Any]:
    if "torch" not in sys.modules:
        return []
    from gpud._snapshot import loaders

    return loaders.running()


def _of_loaders() -> list[str]:
    if not _loader_iterators():
        return []
    from gpud._snapshot import loaders

    return list(loaders.lost())


def listed(lost: list[str]) -> str:
    more = f", and {len(lost) - _MOST_LISTED} more" if len(lost) > _MOST_LISTED else ""
    return ", ".join(lost[:_MOST_LISTED]) + more


def if_any(losses: Iterable[str], is_checkpoint: bool = False) -> None:
    if not (lost := listed(list(dict.fromkeys(losses)))):
        return
    what = "learner" if notebook.current is None else "notebook"
    if is_checkpoint:
        option = "with_loss=True or --with-loss" if notebook.current is None else "--force"
        hint = f"the {what} is as it was; to write it anyway, add {option}"
        raise DaemonError(f"the checkpoint would lack {lost}", hint)
    call = "call `gpud.park(learner, with_loss=True)`"
    if notebook.current is not None:
        call = "write `%gpud park --force`"
    raise DaemonError(
        f"parking would lose {lost}",
        f"the {what} is as it was; to park it anyway, {call} or run `gpud park NAME --with-loss`",
    )
