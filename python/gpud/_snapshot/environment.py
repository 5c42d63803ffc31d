"""Saves and restores a worker's directory, variables, imports and logging, in built-in types."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import types
import warnings
from importlib.machinery import ModuleSpec
from typing import Any

from gpud._mirror.environment import current_directory, portable_filters, umask
from gpud._pickling.state import state
from gpud._runtime import context, surroundings
from gpud._runtime import modules as callers_modules
from gpud._system import grant, origins

#: Libraries decide at import whether they are in a notebook.
_FIRST = "gpud._worker.notebook"


def read() -> dict[str, Any]:
    first, now = grant.first_environment, os.environb
    imported = modules()
    return {
        "cwd": current_directory(),
        "changes": {
            "path": [each for each in sys.path if type(each) is str],
            "env": {name: now.get(name) for name, _ in now.items() ^ first.items()},
            "loggers": state.loggers,
            "process": {
                "argv": list(map(str, sys.argv)),
                "umask": umask(),
                "cpus": os.sched_getaffinity(0),
            },
        },
        "own_path": [e for e in sys.path if type(e) is str and not origins.is_library(e)],
        "modules": sorted(imported, key=lambda name: name != _FIRST),
        "files": {
            name: each["__file__"] for name, each in imported.items() if origins.is_users(each)
        },
        "levels": {
            name: int(logger.level)
            for name, logger in (("root", logging.root), *logging.root.manager.loggerDict.items())
            if isinstance(logger, logging.Logger) and logger.level
        },
        "filters": portable_filters(list(warnings.filters)),
        "recursion_limit": sys.getrecursionlimit(),
        "callers": surroundings.save(),
        "callers_modules": callers_modules.save(),
    }


def without_the_users(saved: dict[str, Any]) -> dict[str, Any]:
    """The same, but the user's own Python modules are not imported."""
    own = {name for name, file in saved["files"].items() if file.endswith(".py")}
    # Importing what has no file, such as a folder without `__init__.py`, would import its package.
    left = [n for n in saved["modules"] if n in saved["files"] or n.partition(".")[0] not in own]
    return saved | {"modules": [name for name in left if name not in own]}


def modules() -> dict[str, dict[str, Any]]:
    """The variables of each module that an import has made."""
    # Asking a lazy module for anything would load it.
    found = {
        name: object.__getattribute__(module, "__dict__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), types.ModuleType) and name != "__main__"
    }
    return {
        name: each
        for name, each in found.items()
        if getattr(each.get("__spec__"), "name", None) == name
    }


def enter(saved: dict[str, Any]) -> None:
    """Restores the directory, variables and imports, before any of the learner's objects loads."""
    _enter_directory(saved["cwd"])
    context.apply_environment(saved["changes"])
    sys.setrecursionlimit(saved["recursion_limit"])
    # A snapshot of an earlier release has neither.
    if "callers" in saved:
        surroundings.restore(saved["callers"])
        callers_modules.restore(saved["callers_modules"])
    sys.meta_path.append(_FromFiles(saved["files"]))
    importlib.invalidate_caches()
    # Import every module, since an import can add methods to classes or entries to registries.
    for name in saved["modules"]:
        # Skip gpud's other modules: they may have moved, and are imported when needed.
        if name not in sys.modules and (name == _FIRST or not name.startswith("gpud._")):
            # If the learner needs a module that fails here, loading the learner reports it.
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                importlib.import_module(name)


def settle(saved: dict[str, Any]) -> None:
    """Applies the settings again after loading, since imports and pickles can change them."""
    context.apply_environment(saved["changes"])
    context.filter_warnings(saved["filters"])
    for name, level in saved["levels"].items():
        logging.getLogger(name).setLevel(level)


def _enter_directory(cwd: str | None) -> None:
    if cwd is not None:
        with contextlib.suppress(FileNotFoundError):
            return os.chdir(cwd)
    # The directory was deleted. Enter another deleted one, so that relative paths still fail.
    with tempfile.TemporaryDirectory() as doomed:
        os.chdir(doomed)


class _FromFiles:
    """Finds the user's modules that were loaded from outside `sys.path`, as torch.hub's are."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not os.path.exists(file := self._files.get(name, "")):
            return None
        return importlib.util.spec_from_file_location(name, file)
