"""What a worker has taken on since it started, apart from objects: in built-in types only."""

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

from gpud._client import context as client_context
from gpud._client import surroundings as client_surroundings
from gpud._wire import origins
from gpud._worker import context, limit

#: Libraries decide at import whether they are in a notebook.
_FIRST = "gpud._worker.notebook"


def read() -> dict[str, Any]:
    first, now = limit.first_environment, os.environb
    modules = _modules()
    return {
        "cwd": client_surroundings._cwd(),
        "changes": {
            "path": [each for each in sys.path if type(each) is str],
            "env": {name: now.get(name) for name, _ in now.items() ^ first.items()},
            "loggers": context.loggers,
            "process": {
                "argv": list(map(str, sys.argv)),
                "umask": client_surroundings._umask(),
                "cpus": os.sched_getaffinity(0),
            },
        },
        "modules": sorted(modules, key=lambda name: name != _FIRST),
        "files": {
            name: each["__file__"] for name, each in modules.items() if origins.is_users(each)
        },
        "levels": {
            name: int(logger.level)
            for name, logger in (("root", logging.root), *logging.root.manager.loggerDict.items())
            if isinstance(logger, logging.Logger) and logger.level
        },
        "filters": client_context._portable(list(warnings.filters)),
        "recursion_limit": sys.getrecursionlimit(),
    }


def _modules() -> dict[str, dict[str, Any]]:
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
    """Before any of the learner's objects is loaded."""
    _enter_directory(saved["cwd"])
    context.apply_surroundings(saved["changes"])
    sys.setrecursionlimit(saved["recursion_limit"])
    sys.meta_path.append(_FromFiles(saved["files"]))
    importlib.invalidate_caches()
    # All of them, since an import can add methods to classes or entries to registries.
    for name in saved["modules"]:
        if name not in sys.modules:
            # If the learner needs one that fails, loading it says so.
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                importlib.import_module(name)


def settle(saved: dict[str, Any]) -> None:
    """Afterwards, since importing and loading can change these."""
    context.apply_surroundings(saved["changes"])
    context.filter_warnings(saved["filters"])
    for name, level in saved["levels"].items():
        logging.getLogger(name).setLevel(level)


def _enter_directory(cwd: str | None) -> None:
    if cwd is not None:
        with contextlib.suppress(FileNotFoundError):
            return os.chdir(cwd)
    # It has been deleted. Relative paths must fail as they would have, not lead somewhere else.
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
