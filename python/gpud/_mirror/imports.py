"""Chooses the modules that a fork server preloads, and those a worker imports after its caller."""

from __future__ import annotations

import importlib.util
import itertools
import operator
import os
import subprocess
import sys
from typing import Any

from gpud._mirror import notebook
from gpud._system import origins
from gpud._system.errors import InvalidRequest, warn

#: A fork server imports these if they are installed, unless GPUD_PRELOAD lists others.
_ALWAYS = ("numpy", "torch")
#: Importing parts of these changes other classes, so a worker needs the parts that the caller has.
_PATCHING = ("fastai", "fasttransform")
#: These are slow to import and safe to fork, so a fork server takes the parts that the caller has.
_HEAVY = (
    *_PATCHING,
    "lightning",
    "pytorch_lightning",
    "transformers",
    "torchvision",
    "timm",
    "optuna",
    "sklearn",
)
#: How many workers may import a framework's newer submodules before a new fork server takes them.
_PATIENCE = 3
_SPEC = itertools.repeat("__spec__")


class _Loaded:
    """This process's modules, looked through only when their number has changed."""

    def __init__(self) -> None:
        self._count = 0
        self.heavy: list[str] = []
        self.users: dict[str, Any] = {}
        self._preloaded: list[str] = []
        self._misses = 0

    def refresh(self) -> _Loaded:
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            modules = {n: vars(m) for n, m in list(sys.modules.items()) if isinstance(m, type(sys))}
            # Packages first, since a submodule's import can depend on its package being complete.
            heavy = [
                n for n, m in modules.items() if n.partition(".")[0] in _HEAVY and m.get("__file__")
            ]
            self.heavy = sorted(heavy, key=lambda name: ("." in name, name))
            self.users = {
                n: m for n, m in modules.items() if n != "__main__" and origins.is_users(m)
            }
        return self

    def preload(self) -> list[str]:
        """The modules to preload. New submodules wait a while: a change costs a new server."""
        self._misses += self._preloaded != self.heavy
        packages = [
            [name for name in each if "." not in name] for each in (self._preloaded, self.heavy)
        ]
        if packages[0] != packages[1] or self._misses > _PATIENCE:
            self._preloaded, self._misses = self.heavy, 0
        return self._preloaded


_loaded = _Loaded()


class Imports:
    """What one worker has been told to import."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._heavy: list[str] | None = None
        self._specs: dict[str, object] = {}
        #: The user's modules when they were last looked at, and their specs in the same order.
        self._users: dict[str, Any] | None = None
        self._seen: list[object] = []

    def news(self, title: str) -> list[str]:
        loaded = _loaded.refresh()
        users = loaded.users
        # `map` keeps the loop in C: this runs before every call, over hundreds of modules.
        specs = map(dict.get, users.values(), _SPEC)
        if users is not self._users or not all(map(operator.is_, specs, self._seen)):
            self._warn_of_reloads(users, title)
        if loaded.heavy is self._heavy:
            return []
        self._heavy = loaded.heavy
        wanted = [*notebook.worker_modules(), *(n for n in loaded.heavy if n.startswith(_PATCHING))]
        news = [name for name in wanted if name not in self._told]
        self._told.update(news)
        return news

    def _warn_of_reloads(self, users: dict[str, Any], title: str) -> None:
        specs = [module.get("__spec__") for module in users.values()]
        for name, spec in zip(users, specs, strict=True):
            if self._specs.setdefault(name, spec) is not spec:
                self._specs[name] = spec
                warn(
                    f"{name} was reloaded, but {title} keeps the code that it has imported; "
                    "create it again"
                )
        self._users, self._seen = users, specs


def interpreter(path: list[str]) -> dict[str, object]:
    """The `Python` message for a worker with this `sys.path`."""
    if not os.access(sys.executable or "", os.X_OK):
        raise InvalidRequest(
            f"the interpreter {sys.executable!r} is missing, so no worker can be started with it",
            "restore that environment, or restart Python from one that exists",
        )
    listed = os.environ.get("GPUD_PRELOAD")
    wanted = (
        [*_ALWAYS, *_loaded.refresh().preload()]
        if listed is None
        else listed.replace(",", " ").split()
    )
    packages = {name.partition(".")[0] for name in ("gpud", "cloudpickle", *wanted)}
    homes = {name: _home(name) for name in packages}
    if listed is not None and (missing := [name for name in packages if homes[name] is None]):
        raise InvalidRequest(
            f"GPUD_PRELOAD names {', '.join(missing)}, which cannot be imported",
            "list installed modules, separated by commas",
        )
    # Without the project's own directories, one fork server serves every script and notebook.
    absolute = dict.fromkeys(map(_absolute, path))
    return {
        "executable": os.path.abspath(sys.executable),
        "flags": subprocess._args_from_interpreter_flags(),  # type: ignore[attr-defined]
        "library_path": [
            each for each in absolute if origins.is_library(each) or each in homes.values()
        ],
        "path": path,
        # Libraries decide at import whether they are in a notebook.
        "preload": [
            *notebook.worker_modules(),
            *(n for n in wanted if homes[n.partition(".")[0]] is not None),
        ],
    }


def _absolute(entry: str) -> str:
    try:
        return os.path.abspath(entry)
    except FileNotFoundError:  # the working directory has been deleted
        return entry


def _home(package: str) -> str | None:
    """The entry of sys.path on which a package is found. Nothing is imported to find it."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    directory = os.path.dirname(spec.origin)
    return os.path.dirname(directory) if spec.submodule_search_locations else directory
