"""Turns exceptions into faults for gRPC clients: a status code, what happened, and what to do."""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from typing import Any

from gpud._system import origins
from gpud._system.errors import (
    FILE_SIZE_LIMIT,
    Error,
    HostMemoryError,
    InvalidRequest,
    without_hint,
)
from gpud._system.out_of_memory import is_out_of_memory

#: The JSON form of the daemon's `Fault`.
Fault = dict[str, Any]

INVALID_ARGUMENT, RESOURCE_EXHAUSTED, FAILED_PRECONDITION, ABORTED = 3, 8, 9, 10
#: The status codes of reasons. Any other error of gpud's is a failed precondition.
_CODES = {"host memory": RESOURCE_EXHAUSTED, "out of memory": RESOURCE_EXHAUSTED, "in use": ABORTED}

#: A status travels in HTTP/2 headers, twice and escaped, and many clients take only 8 KiB of those.
_MOST_BYTES = 1200


def describe(error: BaseException, holders: str | None = None) -> Fault:
    reason = None
    if isinstance(error, HostMemoryError) and error.reason == FILE_SIZE_LIMIT:
        code, message, hint = RESOURCE_EXHAUSTED, without_hint(error), error.hint
    elif isinstance(error, Error) and not isinstance(error, MemoryError):
        reason, message, hint = error.reason, without_hint(error), error.hint
        usual = INVALID_ARGUMENT if isinstance(error, InvalidRequest) else FAILED_PRECONDITION
        code = _CODES.get(reason or "", usual)
    elif is_out_of_memory(error):
        code, reason = RESOURCE_EXHAUSTED, "out of memory"
        message = f"out of memory: {explain(error)}"
        if holders:
            message = f"{_shorten(message, _MOST_BYTES * 2 // 3)}\n{holders}"
        hint = "use a smaller batch size, or free memory with `gpud destroy` or `gpud rm`"
    else:
        code, message = INVALID_ARGUMENT, explain(error)
        hint = "check the model's code, and that it suits this data"
    fault = {"code": code, "message": _shorten(message), "hint": _shorten(hint)}
    return fault | ({"reason": reason} if reason else {})


def explain(error: BaseException) -> str:
    """The exception, and the innermost lines of the user's own code that it passed through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<") and not origins.is_library(frame.filename)
    ]
    places = (f"{f.filename}, line {f.lineno}, in {f.name}: {f.line}" for f in frames[-3:])
    return "\n".join([_shorten(f"{type(error).__name__}: {error}", _MOST_BYTES // 2), *places])


def messages(error: BaseException | None) -> list[str]:
    """The text of an exception and of its causes, in the order in which they were raised."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return [_text(each) for each in reversed(chain)]


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def listing(names: Iterable[str], most: int = 8) -> str:
    shown = [f'"{name}"' for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"


def _shorten(text: str, most: int = _MOST_BYTES) -> str:
    data = text.encode(errors="replace")
    return text if len(data) <= most else data[:most].decode(errors="ignore") + "..."
