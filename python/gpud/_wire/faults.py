"""Exceptions as a gRPC client gets them: a status code, what happened, and what to do."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterable
from typing import Any

from gpud._memory.annotation import is_out_of_memory as is_out_of_memory

INVALID_ARGUMENT, RESOURCE_EXHAUSTED, FAILED_PRECONDITION, ABORTED = 3, 8, 9, 10

#: A status travels in HTTP/2 headers, twice and escaped, and many clients take only 8 KiB of those.
_MOST_BYTES = 1200
_OWN_CODE = os.path.dirname(__file__)


class Refusal(Exception):
    """A failure whose cause is known."""

    def __init__(self, message: str, hint: str, code: int = INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.hint, self.code = hint, code


def describe(error: BaseException, holders: str | None = None) -> dict[str, Any]:
    """The JSON form of a `Fault`."""
    if isinstance(error, Refusal):
        code, message, hint = error.code, str(error), error.hint
    elif is_out_of_memory(error):
        code, message = RESOURCE_EXHAUSTED, f"out of memory: {explain(error)}"
        if holders:
            message = f"{_shorten(message, _MOST_BYTES * 2 // 3)}\n{holders}"
        hint = "use a smaller batch size, or free memory with `gpud destroy` or `gpud rm`"
    else:
        code, message = INVALID_ARGUMENT, explain(error)
        hint = "check the model's code, and that it suits this data"
    return {"code": code, "message": _shorten(message), "hint": _shorten(hint)}


def explain(error: BaseException) -> str:
    """The exception, and the innermost lines of the user's own code that it passed through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_OWN_CODE, "<", os.path.dirname(os.__file__)))
        and "-packages/" not in frame.filename
    ]
    places = (f"{f.filename}, line {f.lineno}, in {f.name}: {f.line}" for f in frames[-3:])
    return "\n".join([_shorten(f"{type(error).__name__}: {error}", _MOST_BYTES // 2), *places])


def messages(error: BaseException | None) -> list[str]:
    """The text of an exception and of those behind it, the first to be raised first."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return [str(each) for each in reversed(chain)]


def listing(names: Iterable[str], most: int = 8) -> str:
    shown = [f'"{name}"' for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"


def _shorten(text: str, most: int = _MOST_BYTES) -> str:
    data = text.encode(errors="replace")
    return text if len(data) <= most else data[:most].decode(errors="ignore") + "..."
