"""Tells the user's own code from installed libraries."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import sys
from typing import Any

#: How the path of each of gpud's own files begins.
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
#: It may lie beside gpud in any folder, as after `pip install --target`.
_PICKLER = os.path.join(os.path.dirname(os.path.dirname(PACKAGE)), "cloudpickle", "")
#: Matched by name and not by `site`'s list, since sys.path may include another environment's.
SITE_FOLDERS = frozenset({"site-packages", "dist-packages"})
# fmt: off
#: Each process has its own of these. They run the process itself, or their state mirrors a
#: driver's or a compiler's in this process, and is built again on first use.
_OF_THE_PROCESS = (
    "gpud.", "cloudpickle.", "IPython.", "ipykernel.", "zmq.", "threading.", "multiprocessing.",
    "asyncio.", "importlib.", "_frozen_importlib.", "_frozen_importlib_external.", "os.", "typing.",
    "torch.cuda.", "torch.accelerator.", "torch.distributed.distributed_c10d.", "torch._dynamo.",
    "torch._inductor.", "torch._ops.", "torch._library.", "torch.library.", "torch.jit._state.",
    "torch.utils._device.", "triton.", "jax._src.", "jaxlib.",
    "executing.", "stack_data.", "asttokens.", "pure_eval.", "jedi.", "parso.", "debugpy.",
)
# fmt: on


def is_of_the_process(module: object) -> bool:
    return f"{module}.".startswith(_OF_THE_PROCESS)


def main() -> dict[str, Any]:
    """The notebook's or the script's namespace."""
    return vars(sys.modules["__main__"])


def is_library(path: str) -> bool:
    """Whether a file or folder is installed, as against part of the user's project."""
    is_in_site = not SITE_FOLDERS.isdisjoint(path.split(os.sep))
    is_known = is_in_site or (path + os.sep).startswith((_STANDARD, PACKAGE, _PICKLER))
    return is_known or (os.path.isabs(path) and _is_recorded(os.path.normpath(path)))


@functools.lru_cache(4096)
def _is_recorded(path: str) -> bool:
    """Whether an installer put it, or a folder above it, there, as `pip install --target` does."""
    folder, name = os.path.split(path)
    return bool(name) and (name in _installed_in(folder) or _is_recorded(folder))


@functools.cache
def _installed_in(folder: str) -> set[str]:
    found = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with contextlib.suppress(OSError), open(record, "rb") as lines:
            found |= {os.fsdecode(line.partition(b",")[0].partition(b"/")[0]) for line in lines}
    return found


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module in the user's project."""
    file = namespace.get("__file__")
    return isinstance(file, str) and os.path.isabs(file) and not is_library(file)


def is_users_function(function: object) -> bool:
    """Whether a function, a method or a `partial` is from a module in the user's project."""
    while isinstance(function, functools.partial):
        function = function.func
    return is_users(getattr(function, "__globals__", {}))
