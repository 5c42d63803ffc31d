"""Refuses a keyword of `gpud.learner` that may have been meant for the model."""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from gpud._client.request import label_of
from gpud._remote.protocols import is_factory
from gpud._system import origins
from gpud._system.errors import InvalidRequest

P = ParamSpec("P")
R = TypeVar("R")
_Parameter = inspect.Parameter


class InvalidKeyword(InvalidRequest, TypeError):
    """Also what Python raises for a keyword that it cannot place."""


def checked(learner: Callable[P, R]) -> Callable[P, R]:
    """A wrapper, since `learner` itself cannot tell `gpus=1` from its default."""
    options = {*(learner.__kwdefaults__ or ())} - {"kwargs"}

    @functools.wraps(learner)
    def check(*args: P.args, **given: P.kwargs) -> R:
        model = args[0] if args else given.get("model")
        names = [name for name in given if name != "kwargs" and (args or name != "model")]
        if names and is_factory(model):
            own: Any = given.get("kwargs") or {}
            free = _free_parameters(model, len(args[1:]), own)
            shared = [n for n in names if n in free and not _is_default(given[n], free[n])]
            if given.get("seed") is not None and "seed" not in own and _takes_any_keyword(model):
                shared = list(dict.fromkeys([*shared, "seed"]))
            if "device" in shared and str(given["device"]) == "cpu":
                # This means the same to both.
                shared.remove("device")
                given["kwargs"] = {**own, "device": given["device"]}
            if unknown := [name for name in names if name not in options]:
                message = f"gpud.learner has no option `{unknown[0]}`"
                line = _line(model, args, given, unknown)
                raise InvalidKeyword(message, f"to give it to {label_of(model)}, write {line}")
            if shared:
                raise _ambiguous(model, args, given, shared)
        return learner(*args, **given)

    return check


def _free_parameters(factory: Any, positional: int, named: Any) -> dict[str, Any]:
    """The defaults of the parameters that have a keyword, and have been given no value."""
    while isinstance(factory, functools.partial):
        positional, named = positional + len(factory.args), {**factory.keywords, **named}
        factory = factory.func
    found: dict[str, Any] = {}
    for parameters in _signatures(factory):
        for at, each in enumerate(parameters):
            is_given = at < positional and each.kind is _Parameter.POSITIONAL_OR_KEYWORD
            if is_given or each.name in named:
                named = {*named, each.name}
            elif each.kind in (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY):
                found.setdefault(each.name, each.default)
        if not parameters or parameters[-1].kind is not _Parameter.VAR_KEYWORD:
            break
        # Only what `*args` takes can be passed on.
        kinds = [each.kind for each in parameters]
        has_rest = _Parameter.VAR_POSITIONAL in kinds
        positional = positional - kinds.index(_Parameter.VAR_POSITIONAL) if has_rest else 0
    return found


def _takes_any_keyword(factory: Any) -> bool:
    """Whether it is a function of the user's with `**kwargs` and no `seed`.

    Classes and libraries have `**kwargs` mostly to pass them on, so theirs do not count.
    """
    function = inspect.unwrap(factory)
    if not inspect.isfunction(function) or origins.is_library(function.__code__.co_filename):
        return False
    parameters = inspect.signature(function).parameters
    kinds = [each.kind for each in parameters.values()]
    return _Parameter.VAR_KEYWORD in kinds and "seed" not in parameters


def _signatures(factory: Any) -> Iterator[list[inspect.Parameter]]:
    """The factory's parameters, and then those of the bases to which `**kwargs` would lead."""
    bases = factory.__mro__[1:] if isinstance(factory, type) else ()
    for each in (factory, *(base for base in bases if "__init__" in vars(base))):
        try:
            yield list(inspect.signature(each).parameters.values())
        except (TypeError, ValueError):
            return


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) in (str, int) and value == default)


def _keywords(given: dict[str, Any]) -> list[str]:
    return [f"{name}={_text(value)}" for name, value in given.items()]


def _text(value: object) -> str:
    return reprlib.repr(value) if isinstance(value, str | int | float | None) else "..."


def _line(model: Any, args: tuple[Any, ...], given: dict[str, Any], moved: list[str]) -> str:
    own = {**(given.get("kwargs") or {}), **{name: given[name] for name in moved}}
    kept = {name: value for name, value in given.items() if name not in (*moved, "kwargs", "model")}
    parts = [label_of(model), *map(_text, args[1:]), f"kwargs=dict({', '.join(_keywords(own))})"]
    return f"gpud.learner({', '.join(parts + _keywords(kept))})"


def _ambiguous(
    model: Any, args: tuple[Any, ...], given: dict[str, Any], shared: list[str]
) -> InvalidKeyword:
    label = label_of(model)
    inner = ", ".join([*map(_text, args[1:]), *_keywords(given.get("kwargs") or {})])
    outer = _keywords({n: v for n, v in given.items() if n not in ("kwargs", "model")})
    return InvalidKeyword(
        f"`{shared[0]}` is ambiguous: it is an option of gpud.learner, and {label} takes it too",
        f"for {label}, write {_line(model, args, given, shared)}; "
        f"for gpud, write gpud.learner(lambda: {label}({inner}), {', '.join(outer)})",
    )
