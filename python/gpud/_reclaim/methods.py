"""Gives fastai's `Learner` the methods `destroy` and `purge`, which its first release had."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from gpud._system import import_hooks
from gpud._system.errors import InvalidRequest

if TYPE_CHECKING:
    from gpud._system.receipt import Receipt

GET_THE_KERNEL = 'run `gpud kernel install`, and pick the kernel "Python (gpud)"'


def install() -> None:
    import_hooks.when_imported("fastai.learner", _add_them, install)


def _add_them() -> None:
    cls = getattr(sys.modules["fastai.learner"], "Learner", None)
    for method in (destroy, purge):
        if cls is not None and not hasattr(cls, method.__name__):
            setattr(cls, method.__name__, method)


def destroy(self: object) -> Receipt:
    """Frees this learner's memory, and says what was freed: the same as `gpud.destroy`."""
    from gpud._reclaim import destroying

    return destroying.destroy(self)


def purge(self: object) -> None:
    """Frees all of the GPU when the cell ends, and keeps everything: the same as `gpud.park`."""
    ask_for_parking("purge()")


def ask_for_parking(call: str, with_loss: bool = False) -> None:
    from gpud._runtime import wishes

    if wishes.current is None:
        raise outside_the_kernel(call, "gpud.park(learn)")
    wishes.current.park = True
    wishes.current.force |= with_loss


def outside_the_kernel(call: str, instead: str) -> InvalidRequest:
    return InvalidRequest(
        f"{call} acts on a whole notebook, and this process is not the gpud kernel",
        f"{GET_THE_KERNEL}; or write {instead}, with what gpud.learner returned",
    )
