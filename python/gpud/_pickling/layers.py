"""Saves the layers of an open file, each with its position."""

from __future__ import annotations

import codecs
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from gpud._pickling import anatomy, instances, standard
from gpud._pickling.way import Way

_NEWLINES = ("", "\n", "\r", "\r\n")


def way(file: Any, raw: Callable[[Any], tuple[Any, ...]]) -> Way:
    """`raw` reduces the lowest layer, which has the descriptor."""
    cls, base = type(file), anatomy.layout(type(file)).base
    if name := standard.standard_stream(file):
        return Way((_standard, (name,)))
    attributes = anatomy.attributes(file) or None
    if file.closed:
        layers = [file]
        while inner := getattr(layers[-1], "buffer", None) or getattr(layers[-1], "raw", None):
            layers.append(inner)
        facts = getattr(file, "name", None), getattr(layers[-1], "mode", "rb+")
        kinds = [anatomy.layout(type(each)).base for each in layers]
        arguments = [each for each in kinds if each in standard.FILES], *facts
        return instances.of_reduced((_closed, arguments, attributes))
    if base is io.FileIO:
        return instances.of_reduced((*raw(file), attributes))
    if file.writable():
        file.flush()
    if base is not io.TextIOWrapper:
        return instances.of_reduced((layer, (cls, file.raw, (), place_in(file)), attributes))
    options = file.encoding, file.errors, _newline(file), file.line_buffering, file.write_through
    text = cls, file.buffer, options, _place_in_text(file)
    return instances.of_reduced((layer, text, attributes))


def place_in(file: Any) -> int | None:
    return int(file.tell()) if file.seekable() else None


def _place_in_text(file: Any) -> Any:
    try:
        return place_in(file)
    except OSError:
        pass
    # A text file that is being iterated will not tell. Count what is left of it instead.
    options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline(file)}
    if not isinstance(getattr(file.buffer, "raw", None), io.FileIO):
        raise TypeError("a compressed text file that is being iterated has no position")
    with open(f"/proc/self/fd/{file.fileno()}", **options) as twin:
        # The twin goes first, so that a decoding error leaves the learner's file as it was.
        done = _count_rest(twin) - _count_rest(file)
        twin.seek(0)
        while done > 0 and (count := len(twin.read(min(done, 1 << 20)))):
            done -= count
        file.seek(place := twin.tell())
    return place


def _count_rest(file: Any) -> int:
    return sum(map(len, iter(lambda: file.read(1 << 20), "")))


def _newline(file: Any) -> str | None:
    """The `newline` that a text file was opened with, which only the collector can see."""
    inside = gc.get_referents(file)
    texts = [each for each in inside if type(each) is str and each in _NEWLINES]
    decoder: Any = next((d for d in inside if type(d) is io.IncrementalNewlineDecoder), None)
    if decoder is None:
        return texts[0] if texts else None
    if "" not in texts:
        return None
    # That may be its `newline`, or only what is left of the text that it has decoded.
    state = decoder.getstate()
    decoder.reset()
    try:
        return "" if "\r" in decoder.decode(codecs.encode("\r\n", file.encoding), True) else None
    finally:
        decoder.setstate(state)


def _standard(name: str) -> Any:
    return getattr(sys, name)


def layer(cls: Any, inner: Any, options: tuple[Any, ...], place: int | None) -> Any:
    base = anatomy.layout(cls).base
    file = base.__new__(cls)
    base.__init__(file, inner, *options)
    if place is not None:
        base.seek(file, place)
    return file


def _closed(kinds: list[Any], name: Any, mode: Any) -> Any:
    file: Any = io.FileIO(os.devnull, mode.replace("x", "w") if isinstance(mode, str) else "rb+")
    file.name = name
    for kind in reversed(kinds):
        if kind is not io.FileIO:
            file = kind(file, "utf-8") if kind is io.TextIOWrapper else kind(file)
    file.close()
    return file
