"""Shows the state of tqdm's and fastprogress's bars in the status, wherever they are drawn."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from gpud._runtime import board, transcript
from gpud._system import import_hooks

_FASTPROGRESS = "fastprogress.fastprogress"


def install() -> None:
    import_hooks.when_imported("tqdm.std", lambda: _after("tqdm.std", "tqdm", "refresh", _of_tqdm))
    import_hooks.when_imported(_FASTPROGRESS, _watch_fastprogress)


def _watch_fastprogress() -> None:
    _after(_FASTPROGRESS, "ProgressBar", "update_bar", _of_fastprogress)
    _after(_FASTPROGRESS, "NBMasterBar", "write", _note_row)


def _after(module: str, cls: str, name: str, observe: Callable[..., None]) -> None:
    """Another release of the library may lack the method, and a bar must never fail for this."""
    owner = getattr(sys.modules[module], cls, None)
    if (method := getattr(owner, name, None)) is None:
        return

    @functools.wraps(method)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        with contextlib.suppress(Exception):
            observe(*args, **kwargs)
        return result

    setattr(owner, name, observed)


def _of_tqdm(bar: Any, *args: Any, **kwargs: Any) -> None:
    if not bar.disable:
        # With no columns it is only the figures.
        board.show_bar(bar.format_meter(**bar.format_dict | {"ncols": 0}))


def _of_fastprogress(bar: Any, val: int) -> None:
    text = f"{val}/{bar.total or '?'} {bar.comment}".rstrip()
    if (outer := getattr(bar.parent, "main_bar", None)) is not None:
        text = f"{outer.last_v or 0}/{outer.total or '?'}, {text}"
    board.show_bar(text)


def _note_row(bar: Any, line: Any, table: bool = False) -> None:
    """fastai's table of metrics, which in a notebook is only ever HTML."""
    transcript.note("  ".join(map(str, line)) if table else str(line))
