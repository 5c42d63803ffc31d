"""Turns the texts of `--arg name=value` into the keyword arguments of the user's function."""

from __future__ import annotations

import ast
import contextlib
import inspect
import json
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from gpud._system.errors import InvalidRequest
from gpud._wire.faults import listing

#: For a parameter of each type, the types of the literals that suit it.
_SUITING: dict[str, tuple[type, ...]] = {"bool": (bool, int), "int": (int,), "float": (int, float)}


def read(function: Callable[..., Any], texts: Mapping[str, str], title: str) -> dict[str, Any]:
    """Refuses arguments that the function does not take, and a call that lacks one."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # written in C
        return {name: _literal(text) for name, text in texts.items()}
    try:
        signature.bind(**texts)
    except TypeError as error:
        raise InvalidRequest(
            f"{title} cannot be called: {error}",
            f"it takes {listing(signature.parameters)}; give each as name=value, "
            "as with --arg, --data-arg or --valid-arg",
        ) from None
    return {name: _value(text, signature.parameters.get(name)) for name, text in texts.items()}


def _value(text: str, parameter: inspect.Parameter | None) -> Any:
    value = _literal(text)
    if parameter is None:
        return value
    types = _types(parameter)
    if value is None and ("None" in types or not types & {"str", "Path"}):
        return None
    if types - {"None"} == {"str"} or {"str", "Path"} <= types:
        return text
    if types - {"None"} == {"Path"}:
        return Path(text)
    is_declared = parameter.annotation is not parameter.empty
    for name in types & _SUITING.keys() if types - {"None"} <= _SUITING.keys() else ():
        if isinstance(value, _SUITING[name]):
            return value
    # "no" would count as true. Any other default says little: `size=0` may also take "auto".
    if types == {"bool"} or (is_declared and types and types - {"None"} <= _SUITING.keys()):
        hint = "give true or false" if "bool" in types else "give a number, such as 3 or 0.5"
        message = f"{parameter.name}={text} is not of the type {' or '.join(sorted(types))}"
        raise InvalidRequest(message, hint)
    return value


def _types(parameter: inspect.Parameter) -> set[str]:
    """The names in its annotation, which may be text, else its default's type."""
    declared, default = parameter.annotation, parameter.default
    if declared is parameter.empty:
        if default is parameter.empty or default is None:
            return set()
        declared = Path if isinstance(default, PurePath) else type(default)
    text = declared.__name__ if type(declared) is type else str(declared)
    names = set(re.findall(r"(\w+)\b(?!\.)", text.replace("Optional", "None")))
    return names - {"Union"}


def _literal(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return parse(text)
    return text
