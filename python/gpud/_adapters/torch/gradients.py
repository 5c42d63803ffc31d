"""Defines what a client's weight has for a gradient while the real one is in a learner.

With no gradient here, `zero_grad()` would leave no trace, and a step would silently do nothing.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from gpud._system.errors import Conflict

_torch: Any = torch
_aten = _torch.ops.aten
#: These read no values. `model.to(...)` and `.data` use them.
_ALIASING = (_aten.detach, _aten.alias, _aten.clone, _aten._to_copy)


@dataclass
class _Note:
    """What a placeholder and its aliases have in common."""

    #: The gradient that the weight had here.
    displaced: Any
    zeroings: int = 0
    holders: int = 0


class _Placeholder(torch.Tensor):
    __torch_function__ = _torch._C._disabled_torch_function_impl
    note: _Note

    def __new__(cls, like: Any, note: _Note, dtype: Any = None, device: Any = None) -> Any:
        with torch.inference_mode(False), _torch._C.DisableTorchFunction():
            options = {"dtype": dtype or like.dtype, "device": device or like.device}
            made = _torch.Tensor._make_wrapper_subclass(cls, like.shape, **options)
        made.note = note
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return "<gpud: this gradient is in a learner>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, operator, options = args[0], func.overloadpacket, kwargs or {}
        if operator in _ALIASING:
            return cls(first, first.note, options.get("dtype"), options.get("device"))
        if operator is _aten._foreach_zero_:
            for each in first:
                each.zero_()
            return None
        if operator is _aten.zero_:
            first.note.zeroings += 1
            return first
        raise Conflict(
            "this gradient is in the learner that has trained its model, and here it can only be "
            "cleared, as by zero_grad()",
            'use it in the function that you send, or first call gpud.pull(learn, "model")',
        )


def own(gradient: Any) -> Any:
    """The gradient that a weight would have without a placeholder."""
    return gradient.note.displaced if type(gradient) is _Placeholder else gradient


class Hold:
    """Keeps a placeholder on a weight while it exists. Several learners may share one."""

    def __init__(self, weight: Any) -> None:
        self._weight = weakref.ref(weight)
        if type(gradient := self._gradient()) is not _Placeholder:
            self._put(gradient := _Placeholder(weight, _Note(gradient)))
        self._note: _Note = gradient.note
        self._note.holders += 1
        self._zeroings = self._note.zeroings

    def __del__(self) -> None:
        note = self._note
        note.holders -= 1
        if not note.holders and self._is_in_place():
            is_valid = note.displaced is not None and not note.zeroings
            self._put(note.displaced.to(self._weight()) if is_valid else None)

    def clearing(self) -> str | None:
        """Whether the gradient has been "removed" or "zeroed" here."""
        if self._is_in_place():
            return "zeroed" if self._note.zeroings != self._zeroings else None
        # Another learner may have put its own in the emptied place.
        gradient = self._gradient()
        return "removed" if gradient is None or type(gradient) is _Placeholder else None

    def _is_in_place(self) -> bool:
        return type(gradient := self._gradient()) is _Placeholder and gradient.note is self._note

    def _gradient(self) -> Any:
        with _torch._C.DisableTorchFunction():
            return getattr(self._weight(), "grad", None)

    def _put(self, gradient: Any) -> None:
        with _torch._C.DisableTorchFunction():
            self._weight().grad = gradient  # type: ignore[union-attr]
