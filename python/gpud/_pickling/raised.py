"""Saves what raising has added to an exception: its cause, its context and its traceback."""

from __future__ import annotations

import traceback
import types
from collections.abc import Iterator
from typing import Any

from gpud._pickling import exceptions
from gpud._pickling.way import Optional, Way

#: Setting a cause also sets the last of these, so their order matters.
_LINKS = ("__traceback__", "__cause__", "__context__", "__suppress_context__")


def with_links(way: Way, error: BaseException, are_needed: bool = True) -> Way:
    links = {name: vars(BaseException)[name].__get__(error) for name in _LINKS}
    if not are_needed:
        links |= {name: Optional(links[name]) for name in _LINKS[1:3] if links[name] is not None}
    elif links["__suppress_context__"] and links["__context__"] is not links["__cause__"]:
        # `raise ... from None` has disowned it, so it must not stop a parking.
        links["__context__"] = Optional(links["__context__"])
    return way._replace(fill=(_link, way.fill, *links.values()))


def _link(error: BaseException, fill: tuple[Any, ...] | None, *links: Any) -> None:
    if fill is not None:
        fill[0](error, *fill[1:])
    kept = (next(iter(each), None) if type(each) is tuple else each for each in links)
    exceptions.fill(error, dict(zip(_LINKS, kept, strict=True)))


def of_traceback(first: types.TracebackType) -> Way:
    """Only its lines. A frame's variables are what keeps a failed step's tensors alive."""
    lines = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0)
        for frame, line in traceback.walk_tb(first)
    ]
    return Way((_traceback, (lines,)))


def _traceback(lines: list[tuple[str, str, int]]) -> types.TracebackType | None:
    made = None
    for file, name, line in reversed(lines):
        code = _idle.__code__.replace(co_filename=file, co_name=name, co_firstlineno=line)
        # A generator's frame has no caller, so it does not keep the restore's frames alive.
        frame = types.FunctionType(code, {})().gi_frame
        made = types.TracebackType(made, frame, -1, line)
    return made


def _idle() -> Iterator[None]:
    yield
