"""Deals with an object's `id` that is in the same pickle as the object.

A list, set or dict that begins with such a number is a table of ids, as in
`{id(p) for p in head.parameters()}`. It gets the ids of the copies.

Any other such number may be a mere name, as in `learn.cache(id(batch), batch)`, and then it must
not change. Or it may be compared with the copy's `id`, which is another. Only the receiver's code
shows which. So the number stays as it is, and what raises is the user's `id(copy)`.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Container, Iterable
from typing import TYPE_CHECKING, Any

from gpud._adapters import Recipe
from gpud._pickling import anatomy
from gpud._system import memory, origins
from gpud._system.errors import TransferError
from gpud._system.memfds import Bytes

if TYPE_CHECKING:
    from gpud._pickling.pickling import Pickler

#: How pickle writes a number of 48 bits. Matches may overlap, since other data can look the same.
_NUMBER = re.compile(rb"\x8a(?=(?:\x06|\x07(?=.{6}\x00))(.{5}[\x10-\xff]))", re.DOTALL)
#: A longer piece of a stream is a single text or buffer.
_LONGEST_FRAME = 256 << 10
_TABLES = (set, *anatomy.MAPPINGS, *anatomy.SEQUENCES)
#: These use an `id` for their own purpose, and never compare it with one that has been kept.
_HARMLESS = frozenset({"__hash__", "__repr__", "__str__", "__deepcopy__"})

#: By id, the copies whose `id` is refused.
watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_is_listening = False


def addresses_in(stream: Iterable[Bytes]) -> list[int]:
    """The numbers in a pickle that look like addresses, each as often as it is there."""
    return [
        int.from_bytes(number, "little")
        for frame in stream
        if len(frame) <= _LONGEST_FRAME
        for number in _NUMBER.findall(frame)
        if not number[0] % 8
    ]


def add_repairs(pickler: Pickler) -> None:
    """Makes the pickle that has just been written translate its tables and watch its other ids."""
    stream = pickler.parts.stream
    numbers = addresses_in(stream)
    # A megabyte of floats has such a number by chance, and the memo is dear to copy.
    if not any(map(memory.is_mapped, numbers)):
        return
    memo, find = pickler.memo.copy(), pickler.find_linked
    found = {n: memo[n][1] if n in memo else find and find(n) for n in set(numbers)}
    if not (objects := {n: each for n, each in found.items() if each is not None}):
        return
    others = (each for _, each in memo.values()) if pickler.translates_ids else ()
    tables = [each for each in others if _begins_with_one_of(objects, each)]
    in_tables = [n for each in tables for n in anatomy.members(each) if _is_one_of(objects, n)]
    # An id that is also elsewhere stays in the tables too, or the two would no longer be equal.
    elsewhere = collections.Counter(numbers) - collections.Counter(in_tables)
    if copies := {n: objects[n] for n in in_tables if n not in elsewhere}:
        _append(pickler, stream, Recipe(translate, (tables, copies)))
    add_watch(pickler, stream, [objects[n] for n in elsewhere if n in objects])


def _is_one_of(ids: Container[int], value: object) -> bool:
    return type(value) is int and value in ids


def _begins_with_one_of(ids: Container[int], obj: Any) -> bool:
    base = anatomy.layout(type(obj)).base
    return base in _TABLES and _is_one_of(ids, next(base.__iter__(obj), None))


def add_watch(pickler: pickle.Pickler, stream: list[Bytes], objects: Iterable[Any]) -> None:
    """Makes the pickle that has just been written end with a `watch` of these objects' copies."""
    # As text, since a snapshot would translate the numbers.
    if found := {str(id(each)): each for each in objects if _can_be_watched(type(each))}:
        _append(pickler, stream, Recipe(watch, (found,)))


def _can_be_watched(cls: type) -> bool:
    # Every figure has tables of ids, which matplotlib itself mends.
    return bool(cls.__weakrefoffset__) and not str(cls.__module__).startswith("matplotlib.")


def _append(pickler: pickle.Pickler, stream: list[Bytes], step: Recipe) -> None:
    """Two pickles become one, which gives the first one's value."""
    stream[-1] = bytes(stream[-1])[:-1] + pickle.NONE
    pickler.dump(step)
    stream[-1] = bytes(stream[-1])[:-1] + pickle.POP * 2 + pickle.STOP


def translate(tables: list[Any], copies: dict[int, Any]) -> None:
    """Takes the copies by their originals' ids."""
    for table in tables:
        old = anatomy.members(table)
        anatomy.set_members(table, [id(copies[e]) if _is_one_of(copies, e) else e for e in old])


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
