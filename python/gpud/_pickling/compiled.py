"""Saves what `torch.compile` has made as how to make it. It compiles again when it is called."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from gpud._pickling.way import Way

HOME = "torch._dynamo.eval_frame"


def of_function(function: Any) -> Way:
    context = inspect.getclosurevars(function).nonlocals.get("self")
    original = vars(function).get("_torchdynamo_orig_callable")
    if context is None or original is None:
        raise TypeError("it is a part of torch's compiler")
    return Way((context, (inspect.getclosurevars(function).nonlocals.get("fn", original),)))


def of_context(obj: Any) -> Way | None:
    """Its real state is tied to this process, and its own pickling drops options."""
    cls = type(obj)
    if cls is not vars(sys.modules[HOME]).get("OptimizeContext"):
        return None
    own = {name.lstrip("_"): value for name, value in vars(obj).items()}
    names = own.keys() & inspect.signature(cls).parameters.keys()
    return Way((_context, (cls, tuple((name, own[name]) for name in sorted(names)))))


def _context(cls: Any, options: Any) -> Any:
    return cls(**dict(options))
