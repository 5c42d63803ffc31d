"""Chooses the variables of `__main__` and the library patches that a snapshot keeps."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

from gpud._mirror import patch_search as search
from gpud._pickling.state import state
from gpud._snapshot import compiled, notebook
from gpud._system import origins

_DEFINITIONS = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)


def of_the_shell() -> set[str]:
    """The names that the worker's IPython shell defines, which the next worker's will too."""
    if notebook.current is not None:
        return notebook.current.left_out()
    shell = getattr(sys.modules.get("gpud._worker.notebook"), "shell", None)
    main, hidden = origins.main(), getattr(shell, "user_ns_hidden", {})
    return {name for name, value in hidden.items() if main.get(name) is value}


def variables() -> dict[str, Any]:
    shells = of_the_shell()
    return {
        name: value
        for name, value in origins.main().items()
        if name not in shells
        and not (name.startswith("__") and name.endswith("__"))
        and not compiled.ADDED.match(name)
    }


def wanted(needed: Iterable[str]) -> dict[str, Any]:
    """The variables to take even if no code that the learner reaches uses them."""
    main = variables()
    if notebook.current is not None:
        return main
    names = state.assigned | state.given | set(needed)
    # Add the variables that the worker has made, which no client could send again.
    homes = [each for each in state.namespaces.values() if each.variables is origins.main()]
    sent = {n for each in homes for n, v in each.clients.items() if main.get(n) is v}
    names |= {n for n, v in main.items() if not issubclass(type(v), _DEFINITIONS)} - sent
    return {name: value for name, value in main.items() if name in names}


def find_patches() -> list[tuple[str, Any, str, Any]]:
    """The patches that clients have sent, and those that the worker's own code has made."""
    found = {}
    for patch in (*state.patches.values(), *search.Finder().find()):
        if patch.how in ("register", "subclass"):
            found[patch.key] = patch[:4]
        elif patch.how == "assign" and patch.name in vars(patch.owner):
            found[patch.key] = (*patch[:3], vars(patch.owner)[patch.name])
    return list(found.values())
