"""Which of the worker's `__main__` a snapshot takes, and the patches that go with it."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

from gpud._client import patches as search
from gpud._wire import definitions, origins, patches
from gpud._worker import cells
from gpud._worker.caller import Caller

_DEFINITIONS = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)


def of_the_shell() -> set[str]:
    """The names that a notebook's worker has from its own shell, as its successor will."""
    shell = getattr(sys.modules.get("gpud._worker.notebook"), "shell", None)
    main, hidden = origins.main(), getattr(shell, "user_ns_hidden", {})
    return {name for name, value in hidden.items() if main.get(name) is value}


def variables() -> dict[str, Any]:
    shells = of_the_shell()
    return {
        name: value
        for name, value in origins.main().items()
        if name not in shells and not (name.startswith("__") and name.endswith("__"))
    }


def wanted(callers: Iterable[Caller], lossless: bool) -> dict[str, Any]:
    """The variables to take even if no code that the learner reaches uses them."""
    main = variables()
    names = cells.names()
    if lossless:
        # Those that no client could send again, because the worker has made or changed them.
        copies = [caller.copies for caller in callers]
        elsewhere = {n for each in copies for n in each.unchanged_globals() + each.shared_globals()}
        names |= {n for n, v in main.items() if not issubclass(type(v), _DEFINITIONS)} - elsewhere
    return {name: value for name, value in main.items() if name in names}


def find_patches() -> list[tuple[str, Any, str, Any]]:
    """Those that clients sent, and those that the worker's own code has made."""
    found = {}
    for patch in (*patches.applied.values(), *search._Finder().find()):
        if patch.how == "register":
            found[patch.key] = patch[:4]
        elif patch.how == "assign" and patch.name in vars(patch.owner):
            found[patch.key] = (*patch[:3], vars(patch.owner)[patch.name])
    return list(found.values())


def describe(reached: dict[int, Any]) -> dict[str, Any]:
    """What is known of these definitions besides their contents."""
    return {
        "names": {name: value for name, value in variables().items() if id(value) in reached},
        "tokens": {token: f for token, f in definitions.functions.items() if id(f) in reached},
        "homes": [(cls, home) for cls, home in definitions.homes.items() if id(cls) in reached],
    }


def adopt(described: dict[str, Any]) -> None:
    origins.main().update(described["names"])
    definitions.functions.update(described["tokens"])
    definitions.homes.update(described["homes"])
