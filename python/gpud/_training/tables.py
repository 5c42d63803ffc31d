"""Finds the attributes in which a model can keep state besides its weights."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

#: The attributes that every module has, other than its mode.
TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training"}
_NO_RECORDS = (type, torch.Tensor, torch.nn.Module)


def tables_of(
    model: torch.nn.Module, built: Mapping[str, str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The attributes of each module, and of the objects that it was built with, as its config."""
    seen = set()
    for path, module in model.named_modules(prefix="model"):
        yield path, vars(module)
        for name, value in list(vars(module).items()):
            inner = f"{path}.{name}"
            if id(value) not in seen and _is_record(value) and (built is None or inner in built):
                seen.add(id(value))
                yield inner, vars(value)


def _is_record(value: object) -> bool:
    cls = type(value)
    package = cls.__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "numpy", "gpud")
    is_open = not is_foreign or cls.__name__ in ("SimpleNamespace", "Namespace")
    return is_open and bool(cls.__dictoffset__) and not issubclass(cls, _NO_RECORDS)
