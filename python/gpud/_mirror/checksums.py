"""Sums up the data in a value, so that two processes can tell whether they have made the same."""

from __future__ import annotations

import contextlib
import hashlib
import zlib
from collections.abc import Iterator
from typing import Any

from gpud._links import kinds
from gpud._mirror import holders, stamps, variables
from gpud._mirror.variables import ATOMS
from gpud._mirror.watch import base_of

#: One of the arrays' types and devices, and one of the data.
Checksum = tuple[int, int]


def name_of(key: object) -> bytes:
    """A short stand-in for a call's arguments, which may be long texts."""
    return hashlib.blake2b(repr(key).encode(errors="replace"), digest_size=8).digest()


def differ(one: Checksum | None, other: Checksum | None) -> bool:
    """What each has made for its own device, as in half precision, cannot be compared."""
    return one is not None and other is not None and one[0] == other[0] and one[1] != other[1]


def of(value: object) -> Checksum | None:
    """Of a model only the weights count, and of a library's object only the arrays.

    The rest of those may tell of the process that made them.
    """
    if type(value) in ATOMS:
        return 0, _of_atom(value)
    # An odd object must not fail the user's call.
    with contextlib.suppress(Exception):
        forms, sums = set[str](), []
        for part in _data(value):
            if type(part) is int:
                sums.append(part)
            elif getattr(part, "is_cuda", False) and not kinds.is_model(part):
                # A GPU rounds in its own way.
                forms.add("on a GPU")
            elif (stamp := stamps.of(part)) and stamp.fingerprint:
                forms.add(stamp.fingerprint[0])
                sums.append(stamp.fingerprint[1])
        return stamps.checksum(sorted(forms)), stamps.checksum(sums)
    return None


def _of_atom(atom: Any) -> int:
    if type(atom) is str and variables.is_per_process("", atom):
        return 0
    return stamps.checksum(atom) if type(atom) is not bytes else zlib.crc32(atom)


def _data(value: object) -> Iterator[Any]:
    """The arrays, and checksums of the other parts."""
    pending, seen = [value], set[int]()
    for obj in pending:
        if type(obj) in ATOMS:
            yield _of_atom(obj)
        elif id(obj) not in seen or type(obj) is tuple:
            seen.add(id(obj))
            base = base_of(obj)
            if kinds.is_model(obj):
                yield from filter(kinds.is_model, _arrays(obj))
            elif _is_array(obj):
                yield obj
            elif base:
                items = holders.items_of(obj)
                pairs = [e for e in items.items() if _counts(e[0])] if base is dict else None
                if pairs is not None and set(map(type, items.values())) <= ATOMS:
                    yield _in_any_order([each for each in pairs if _counts(each[1], True)])
                elif pairs is not None:
                    pending += sorted(pairs, key=lambda each: repr(each[0]))
                elif base is set:
                    yield _in_any_order(list(filter(variables.is_atom, items)))
                elif set(map(type, items)) <= {int, float}:
                    yield stamps.checksum(items)
                else:
                    pending += items
            elif holders.is_open(obj, ""):
                members = variables.members_of(obj)
                pending += [members[name] for name in sorted(members) if _counts(name)]
            elif holders.is_librarys(obj):
                yield from _arrays(obj)


def _counts(atom: Any, is_value: bool = False) -> bool:
    if is_value:
        return not variables.is_per_process("", atom)
    return variables.is_atom(atom) and not variables.is_per_process(atom, None)


def _in_any_order(atoms: list[Any]) -> int:
    return sum(map(zlib.crc32, map(str.encode, map(ascii, atoms))))


def _is_array(obj: object) -> bool:
    return bool((kind := kinds.of(type(obj))).array or kind.is_sealed)


def _arrays(owner: object) -> Iterator[Any]:
    return filter(_is_array, holders.parts_of([owner]).values())
