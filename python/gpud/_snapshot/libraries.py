"""Names the libraries that write a checkpoint, and compares them with those that restore it."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from gpud._pickling import anatomy
from gpud._system import origins
from gpud._system.errors import DaemonError
from gpud._version import __version__

_PYTHON = "{}.{}".format(*sys.version_info)


def describe(saved: Iterable[Any]) -> dict[str, Any]:
    """A checkpoint's facts. Only the libraries that its objects come from must match later."""
    owners = {id(each): each for each in map(_owner, saved)}
    packages = {_module_of(each).partition(".")[0] for each in owners.values()}
    # Tensors and arrays are saved by gpud's own functions, and these two compute the results.
    packages |= {"numpy", "torch"} & sys.modules.keys()
    versions = {name: _version(name) for name in sorted(packages) if _is_library(name)}
    return {"gpud": __version__, "python": _PYTHON, "libraries": versions}


def _owner(obj: Any) -> Any:
    is_named = issubclass(type(obj), type | types.FunctionType | types.ModuleType)
    return obj if is_named else type(obj)


def _module_of(obj: Any) -> str:
    if issubclass(type(obj), types.ModuleType):
        return str(anatomy.attributes(obj).get("__name__"))
    return str(getattr(obj, "__module__", ""))


def _is_library(package: str) -> bool:
    if package in ("gpud", "cloudpickle", *sys.stdlib_module_names) or package not in sys.modules:
        return False
    file = anatomy.attributes(sys.modules[package]).get("__file__")
    return type(file) is str and origins.is_library(file)


def _version(package: str) -> str | None:
    version = anatomy.attributes(sys.modules[package]).get("__version__")
    return str(version) if isinstance(version, str) else None


def check_python(facts: dict[str, Any], path: str) -> None:
    if facts["python"] != _PYTHON:
        raise DaemonError(
            f"{path} holds code for Python {facts['python']}, and {sys.executable} is {_PYTHON}",
            f"restore it with Python {facts['python']}",
        )


def differences(facts: dict[str, Any]) -> list[str]:
    """Call it after the checkpoint's imports, whose order may matter."""
    found = []
    for name, was in facts["libraries"].items():
        try:
            importlib.import_module(name)
        except Exception as error:
            found.append(f"{name} {was or ''}".strip() + f" (here it cannot be imported: {error})")
            continue
        # What follows a plus is the build, as in 2.5.1+cpu, and any device will do.
        if str(now := _version(name)).partition("+")[0] != str(was).partition("+")[0]:
            found.append(f"{name} {was} (here {now})")
    return found
