"""Chooses the modules that a fork server preloads, and those a worker imports after its caller."""

from __future__ import annotations

import functools
import importlib.util
import os
import subprocess
import sys
import types

from gpud._mirror import notebook
from gpud._mirror.survey import survey
from gpud._mirror.variables import attributes
from gpud._system import origins
from gpud._system.errors import InvalidRequest

#: A fork server imports these if they are installed, unless GPUD_PRELOAD lists others.
_ALWAYS = ("numpy", "torch")
#: Importing parts of these changes other classes, so a worker needs the parts that the caller has.
_PATCHING = ("fastai", "fasttransform")
#: These are slow to import and safe to fork, so a fork server takes the parts that the caller has.
HEAVY = (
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
_INERT = ("jax", "matplotlib", "matplotlib.pyplot", "pandas", "scipy", "tensorflow")
#: A package with more modules than this is no plugin, and may be slow to import.
_PLUGIN_MODULES = 12
#: These serve the client itself.
_NEVER_REPEATED = ("gpud", "IPython", "ipykernel", "google", "pytest")


class _Loaded:
    """This process's modules, looked through only when their number has changed."""

    def __init__(self) -> None:
        self._count = 0
        self.heavy: list[str] = []
        self._preloaded: list[str] = []
        self._misses = 0

    def refresh(self) -> _Loaded:
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            # Asking a lazy module for anything would load it.
            heavy = [
                name
                for name, module in list(sys.modules.items())
                if name.partition(".")[0] in HEAVY and attributes(module).get("__file__")
            ]
            # Packages first, since a submodule's import can depend on its package being complete.
            self.heavy = sorted(heavy, key=lambda name: ("." in name, name))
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


def forget_preload() -> None:
    """After a request that was only a guess, so that it holds no learner to its modules."""
    _loaded._preloaded, _loaded._misses = [], 0


class Imports:
    """What one worker has been told to import."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._plugins: set[str] = set()
        self._count = 0
        self._seen: tuple[object, object] = (None, None)

    def news(self) -> list[str]:
        loaded = _loaded.refresh()
        if loaded.heavy is self._seen[0] and survey.imports is self._seen[1]:
            return []
        self._seen = loaded.heavy, survey.imports
        patching = (name for name in loaded.heavy if name.startswith(_PATCHING))
        acting = list(filter(_may_act, survey.imports))
        if others := set(filter(_is_own_or_small, survey.mentions.other_unused_imports())):
            # In the order of their imports here, since the last to register a name wins.
            others.update(acting)
            acting = [name for name in list(sys.modules) if name in others] + acting
        wanted = [*notebook.worker_modules(), *patching, *acting]
        news = [name for name in dict.fromkeys(wanted) if name not in self._told]
        self._told.update(news)
        return news

    def plugins(self) -> list[tuple[str, str]]:
        """Each small library that `__main__` has imported, with one that it may have added to."""
        if survey.count == self._count:
            return []
        self._count, imported = survey.count, list(survey.mentions.imported)
        fresh = [name for name in imported if name in sys.modules and name not in self._plugins]
        self._plugins.update(fresh)
        return [(name, host) for name in fresh for host in _hosts(name.partition(".")[0])]


@functools.cache
def _hosts(package: str) -> list[str]:
    """The other libraries that a small one uses. Without them, its import can change nothing."""
    if not _is_third_party(package):
        return []
    used = {
        str(attributes(each).get("__name__" if type(each) is types.ModuleType else "__module__"))
        for module in _modules_if_small(package)
        for each in list(attributes(module).values())
    }
    # Every worker has those that are always preloaded.
    packages = {name.partition(".")[0] for name in used} - {package, *_ALWAYS}
    return sorted(filter(_is_third_party, packages))


def _modules_if_small(package: str) -> list[types.ModuleType]:
    own = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package]
    return own if len(own) <= _PLUGIN_MODULES else []


@functools.cache
def _is_own_or_small(module: str) -> bool:
    if module != "__main__" and origins.is_users(attributes(sys.modules.get(module))):
        return True
    package = module.partition(".")[0]
    # One with hosts is imported after those.
    return _is_third_party(package) and bool(_modules_if_small(package)) and not _hosts(package)


def _is_third_party(package: str) -> bool:
    file = attributes(sys.modules.get(package)).get("__file__")
    is_other = package not in sys.stdlib_module_names and package not in _NEVER_REPEATED
    return is_other and type(file) is str and origins.is_library(file)


def _may_act(module: str) -> bool:
    """Whether an import that nothing uses may be there for its side effect."""
    package = module.partition(".")[0]
    if origins.is_users(getattr(sys.modules.get(module), "__dict__", {})):
        return True
    if package in sys.stdlib_module_names or package in _NEVER_REPEATED:
        return False
    # Each worker would pay seconds for a forgotten import of one of these.
    return module not in (*_ALWAYS, *HEAVY, *_INERT)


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
        # For a lazy module, `find_spec` would load it.
        known = attributes(sys.modules.get(package)).get("__spec__")
        spec = known or importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    directory = os.path.dirname(spec.origin)
    return os.path.dirname(directory) if spec.submodule_search_locations else directory
