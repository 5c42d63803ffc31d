"""Keeps a copy of a model's buffers, so that a trial or a failed step can be undone."""

from __future__ import annotations

from typing import Any

import torch


class Backup:
    """A forward pass writes to buffers, so one batch with a NaN would spoil them for good."""

    def __init__(self, model: torch.nn.Module, has_all: bool = False) -> None:
        """Unless `has_all`, it leaves out caches and frozen parts, since every step copies it."""
        self._slots = [
            (module._buffers, name)
            for module in model.modules()
            for name, _ in module._buffers.items()  # a TorchScript module's has no `__iter__`
            if has_all or (module.training and name not in module._non_persistent_buffers_set)
        ]
        self._held: list[Any] = []
        self._buffers: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []
        self._forms: list[object] = []

    def save(self) -> None:
        # A model may also put another tensor in a buffer's place, or resize one.
        self._held = [table[name] for table, name in self._slots]
        self._buffers = [each for each in self._held if _is_dense(each)]
        forms: list[object] = [(each.shape, each.dtype) for each in self._buffers]
        if forms != self._forms:
            self._forms, self._copies = forms, [each.detach().clone() for each in self._buffers]
        elif forms:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self._buffers)

    def restore(self) -> None:
        for (table, name), buffer in zip(self._slots, self._held, strict=True):
            if table[name] is not buffer:
                table[name] = buffer
        with torch.no_grad():
            for buffer, copy in zip(self._buffers, self._copies, strict=True):
                if buffer.shape != copy.shape:
                    buffer.data = copy.clone()
                elif not torch.equal(buffer, copy):
                    buffer.copy_(copy)


def _is_dense(buffer: torch.Tensor | None) -> bool:
    if buffer is None or torch.nn.parameter.is_lazy(buffer):
        return False
    return buffer.layout == torch.strided and not buffer.is_meta
