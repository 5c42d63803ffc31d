"""Saves a TorchScript module as torch does, but with its own tensors, which others may hold too."""

from __future__ import annotations

import io
from typing import Any

import torch

from gpud._system import grant

_jit: Any = torch.jit


def reduce(module: Any) -> Any:
    code = io.BytesIO()
    _jit.save(module, code)
    tensors = [
        (path, name, tensor)
        for path, part in module.named_modules(remove_duplicate=False)
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
    ]
    return _load, (code.getvalue(),), tensors or None, None, None, _adopt


def _load(code: bytes) -> Any:
    return _jit.load(io.BytesIO(code), map_location=None if grant.gpus() else "cpu")


def _adopt(module: Any, tensors: list[tuple[str, str, Any]]) -> None:
    parts = dict(module.named_modules(remove_duplicate=False))
    for path, name, tensor in tensors:
        parts[path]._c.setattr(name, tensor)
