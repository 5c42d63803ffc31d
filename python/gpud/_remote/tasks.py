"""Holds what the worker of an `Executor` runs around the user's function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpud._system.errors import Error


class InitializerFailed(Error):
    pass


def run_after(
    initializer: Callable[..., object],
    initargs: tuple[Any, ...],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    try:
        initializer(*initargs)
    except (Exception, SystemExit) as error:
        raise InitializerFailed(repr(error)) from error
    return function(*args, **kwargs)


def run_chunk(function: Callable[..., Any], rows: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*row) for row in rows]
