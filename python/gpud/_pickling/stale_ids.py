"""Refuses the `id` of a copy whose original's `id` has come along, as a number or in a text.

Such a number may be a mere name, as in `learn.cache(id(batch), batch)`, and then it must not
change. Or it may be compared with the copy's `id`, which is another. Only the receiver's code shows
which. So the number stays as it is, and what raises is the user's `id(copy)`. A number that equals
an `id` by chance, as it can in a Python whose heap is low, is therefore never changed either.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from gpud._adapters import Recipe
from gpud._pickling import anatomy
from gpud._system import memory, origins
from gpud._system.errors import TransferError
from gpud._system.memfds import Bytes

if TYPE_CHECKING:
    from gpud._pickling.pickling import Pickler

#: How pickle writes a number of 48 bits. Matches may overlap, since other data can look the same.
_NUMBER = re.compile(rb"\x8a(?=[\x06\x07](.{5}[\x10-\xff]))", re.DOTALL)
#: As `hex` writes one. The "at 0x..." of a `repr` is only for people to read.
_HEX = re.compile(rb"0x(?<!at 0x)([0-9a-f]{12})")
#: Once every digit is a 0: a whole run of 14 to 16, which is not a fraction.
_RUN_OF_ZEROS = re.compile(b"0" * 14 + rb"(?<!0{15})(?<!0\.0{14})0{0,2}(?!0)")
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
#: A longer piece of a stream is a single text or buffer.
_LONGEST_FRAME = 256 << 10
#: These use an `id` for their own purpose, and never compare it with one that has been kept.
_HARMLESS = frozenset({"__hash__", "__repr__", "__str__", "__deepcopy__"})

#: By id, the copies whose `id` is refused.
watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_is_listening = False


def addresses_in(stream: Iterable[Bytes]) -> list[int]:
    """The numbers in a pickle that look like addresses, each as often as it is there."""
    found: list[int] = []
    for frame in _frames(stream):
        found += (int.from_bytes(n, "little") for n in _NUMBER.findall(frame) if not n[0] % 8)
        found += _in_text(frame)
    return found


def addresses_in_text(stream: Iterable[Bytes]) -> list[int]:
    return [each for frame in _frames(stream) for each in _in_text(frame)]


def _frames(stream: Iterable[Bytes]) -> list[bytes]:
    return [bytes(each) for each in stream if len(each) <= _LONGEST_FRAME]


def _in_text(frame: bytes) -> list[int]:
    found = [int(each, 16) for each in _HEX.findall(frame)]
    # A pattern for digits would take longer than the pickling, unless it begins with a constant.
    for run in _RUN_OF_ZEROS.finditer(frame.translate(_DIGITS_TO_ZEROS)):
        # The byte before a text is its length, which may look like a digit.
        found += (int(frame[run.start() : run.end()][-length:]) for length in (14, 15))
    return found and [each for each in found if anatomy.is_address(each) and memory.is_mapped(each)]


def named_in(pickler: Pickler) -> list[Any]:
    """The objects that the receiver will have, and whose `id` is in the pickle too."""
    stream, found = pickler.parts.stream, {}
    if numbers := addresses_in(stream):
        memo, find = pickler.memo.copy(), pickler.find_linked
        left = collections.Counter(numbers) - collections.Counter(pickler.translated)
        found = {n: memo[n][1] if n in memo else find and find(n) for n in left}
    for cls in pickler.low_classes:
        forms = pickle.dumps(id(cls), 2)[2:-1], b"%d" % id(cls), b"%#x" % id(cls)
        if any(form in frame for frame in _frames(stream) for form in forms):
            found[id(cls)] = cls
    return list(found.values())


def add_watch(pickler: pickle.Pickler, stream: list[Bytes], objects: Iterable[Any]) -> None:
    """Makes the pickle that has just been written end with a `watch` of these objects' copies."""
    # As text, since a snapshot would translate the numbers.
    if found := {str(id(each)): each for each in objects if _can_be_watched(type(each))}:
        # Two pickles become one, which gives the first one's value.
        stream[-1] = bytes(stream[-1])[:-1] + pickle.NONE
        pickler.dump(Recipe(watch, (found,)))
        stream[-1] = bytes(stream[-1])[:-1] + pickle.POP * 2 + pickle.STOP


def _can_be_watched(cls: type) -> bool:
    # Every figure has tables of ids, which matplotlib itself mends.
    return bool(cls.__weakrefoffset__) and not str(cls.__module__).startswith("matplotlib.")


def is_low(cls: type) -> bool:
    """Whether a class is on a low heap, where its `id` looks like any number."""
    return not anatomy.is_address(id(cls)) and anatomy.is_on_the_heap(cls)


def watch(copies: dict[str, Any]) -> None:
    """Takes the copies by their originals' ids."""
    global _is_listening
    for number, each in copies.items():
        if int(number) != id(each):
            with contextlib.suppress(TypeError):
                watched[id(each)] = each
    # A hook stays for good and slows every `id`, so most processes must never get it.
    if watched and not _is_listening:
        _is_listening = True
        sys.addaudithook(_hook(watched.data))  # type: ignore[attr-defined]


def _hook(ids: dict[int, Any]) -> Callable[[str, tuple[Any, ...]], None]:
    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "builtins.id" and arguments[0] in ids and (frame := sys._getframe().f_back):
            _refuse(watched.get(arguments[0]), frame.f_code.co_filename, frame.f_code.co_name)

    return listen


def _refuse(copy: object, file: str, function: str) -> None:
    is_librarys = file.startswith("<frozen ") or origins.is_library(file)
    if copy is not None and not is_librarys and function not in _HARMLESS:
        name = f"class {copy.__name__}" if issubclass(type(copy), type) else type(copy).__name__  # type: ignore[attr-defined]
        raise TransferError(
            f"this {name} has come from another process along with its `id` there, "
            "which its `id` here would not match",
            "keep the object and not its id, as in `self.kept = obj` and `obj is self.kept`",
        )
