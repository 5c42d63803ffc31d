"""Saves open files, and holds them while the learner is parked.

The daemon keeps a descriptor of each, so a file that is renamed, replaced or deleted meanwhile is
still the one that comes back.
"""

from __future__ import annotations

import codecs
import fcntl
import gc
import io
import os
import stat
import sys
from pathlib import Path
from typing import Any

from gpud._snapshot import anatomy, archive, instances, standard
from gpud._snapshot.graph import Way
from gpud._system.datagrams import Fd

#: `daemon/src/workers/snapshot.rs` has the same figure.
MOST_FILES = 240

_NEWLINES = ("", "\n", "\r", "\r\n")
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_SYNC | os.O_NONBLOCK


class Held:
    """The files that one snapshot holds."""

    def __init__(self) -> None:
        self.fds: list[Fd] = []
        self._numbers: dict[tuple[int, int], int] = {}

    def hold(self, path: str) -> int:
        fd = Fd(os.open(path, os.O_PATH))
        facts = os.fstat(fd.fileno())
        if (identity := (facts.st_dev, facts.st_ino)) not in self._numbers:
            if len(self.fds) == MOST_FILES:
                raise TypeError(f"a snapshot holds at most {MOST_FILES} files")
            self._numbers[identity] = len(self.fds)
            self.fds.append(fd)
        return self._numbers[identity]


def way(file: Any, held: Held) -> Way:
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
        return instances.of_reduced((*_raw(file, held), attributes))
    if file.writable():
        file.flush()
    if base is not io.TextIOWrapper:
        return instances.of_reduced((_layer, (cls, file.raw, (), _place(file)), attributes))
    options = file.encoding, file.errors, _newline(file), file.line_buffering, file.write_through
    layer = cls, file.buffer, options, _place_in_text(file)
    return instances.of_reduced((_layer, layer, attributes))


def _raw(file: Any, held: Held) -> tuple[Any, ...]:
    fd = file.fileno()
    if fd <= 2:
        return _layer, (type(file), fd, (file.mode, False), None)
    kind = os.fstat(fd).st_mode
    if not (stat.S_ISREG(kind) or stat.S_ISCHR(kind)):
        raise TypeError("it is a pipe or a socket, which would close")
    if b"\nlock:" in Path(f"/proc/self/fdinfo/{fd}").read_bytes():
        raise TypeError(f"the lock on {file.name} would be released")
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS
    number = held.hold(f"/proc/self/fd/{fd}")
    return _reopen, (type(file), number, flags, file.mode, _place(file))


def _place(file: Any) -> int | None:
    return int(file.tell()) if file.seekable() else None


def _place_in_text(file: Any) -> Any:
    try:
        return _place(file)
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


def _reopen(cls: Any, number: int, flags: int, mode: str, place: int | None) -> Any:
    return _layer(cls, archive.current().open(number, flags).detach(), (mode,), place)


def _layer(cls: Any, inner: Any, options: tuple[Any, ...], place: int | None) -> Any:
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
