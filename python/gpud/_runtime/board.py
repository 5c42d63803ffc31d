"""Shows the daemon what this worker is working on, in the page of memory that they share.

`daemon/src/workers/board.rs` reads it.
"""

from __future__ import annotations

import json
import time
from typing import Any

#: Flags, as bytes of the page.
_TAKES_WORK, _IS_SUBMITTED, _IS_UNCOLLECTED, _HAS_BEGUN_WORK = range(256, 260)
#: Numbers, as words of the page. The daemon writes `_CANCELLED`.
_BEGAN, _BAR_DRAWN, _STEP_TAKEN, _CANCELLED, _OUTPUT_FROM, _OUTPUT_UNTIL = range(33, 39)
#: Texts: where each begins, and how long it may be.
_TITLE, _BAR, _STEP = (512, 200), (1024, 400), (2048, 2000)

_page = memoryview(bytearray(4096))
_words = _page.cast("Q")
_title = ""


def install(page: memoryview) -> None:
    global _page, _words
    _page, _words = page, page.cast("Q")
    _page[_TAKES_WORK] = 1


def begin() -> None:
    _words[_BEGAN] = time.monotonic_ns()


def name(title: str) -> None:
    global _title
    if title != _title:
        _write(*_TITLE, _title := title)


def name_call(operation: str, arguments: list[Any]) -> None:
    name(title_of(operation, arguments))


def title_of(operation: str, arguments: list[Any]) -> str:
    if operation == "method":
        return str(arguments[1])
    if operation not in ("apply", "create", "run"):
        return operation
    function = arguments[operation == "apply"]
    # Any other object may compute its attributes.
    is_named = type(function) is type(title_of) or issubclass(type(function), type)
    return str((function if is_named else type(function)).__name__)


def show_bar(text: str) -> None:
    _write(*_BAR, text)
    _words[_BAR_DRAWN] = time.monotonic_ns()


def show_step(progress: dict[str, Any]) -> None:
    _write(*_STEP, json.dumps(progress))
    _words[_STEP_TAKEN] = time.monotonic_ns()


def show_submitted(is_running: bool) -> None:
    _page[_IS_SUBMITTED], _page[_HAS_BEGUN_WORK] = is_running, True


def show_outcome(is_uncollected: bool, output_from: int, output_until: int) -> None:
    _page[_IS_UNCOLLECTED] = is_uncollected
    _words[_OUTPUT_FROM], _words[_OUTPUT_UNTIL] = output_from, output_until


def is_cancelled(submitted: int) -> bool:
    """Whether `gpud cancel` has come since this time of the monotonic clock."""
    return _words[_CANCELLED] >= submitted


def _write(at: int, most: int, text: str) -> None:
    data = text.encode(errors="replace")[:most] + b"\0"
    _page[at : at + len(data)] = data
