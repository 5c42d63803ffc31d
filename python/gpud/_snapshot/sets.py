"""Keeps the order of sets, on which a vocabulary made with `enumerate` depends.

A set's order is that of the slots in its table, which depends on how it was built. Python offers no
way to choose it, so this reads the table and writes it again. The trial does so first.
"""

from __future__ import annotations

import array
import collections
import ctypes
import functools
import math
import zlib
from typing import Any

from gpud._pickling import anatomy

_WORD = ctypes.sizeof(ctypes.c_ssize_t)
#: A table this small lies inside the set.
_SMALL = 8
_EMPTY, _USED, _REMOVED = range(3)
_allocate = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))


class _Fields(ctypes.Structure):
    """CPython's `PySetObject`, after the header of every object."""

    _fields_ = [
        (name, ctypes.c_ssize_t)
        for name in ("fill", "used", "mask", "table", "hash", "finger", "small")
    ]


def _fields(obj: Any) -> Any:
    return _Fields.from_address(id(obj) + object.__basicsize__)


def _slots(obj: Any) -> list[tuple[int, int]]:
    """The address and the hash in each slot."""
    words = array.array("l", _table(obj))
    return list(zip(words[::2], words[1::2], strict=True))


def _table(obj: Any) -> bytes:
    fields = _fields(obj)
    return ctypes.string_at(fields.table, (fields.mask + 1) * 2 * _WORD)


def _loads_alike(obj: Any) -> bool:
    """Whether adding its members in order, as loading does, builds the same table."""
    if type(obj) is not set or _fields(obj).finger or not {int, str}.issuperset(map(type, obj)):
        return False
    return _table(obj) == _table(set(iter(obj)))


@functools.cache
def _removed() -> int | None:
    """What marks a slot whose member is gone. None unless sets are laid out as expected."""
    probe = {1, 2}
    probe.remove(2)
    fields = _fields(probe)
    own = id(probe) + object.__basicsize__ + _Fields.small.offset
    if (fields.fill, fields.used, fields.mask, fields.table) != (2, 1, _SMALL - 1, own):
        return None
    _, kept, removed, *_ = _slots(probe)
    return removed[0] if kept == (id(1), 1) and removed[1] == -1 else None


def layout(obj: Any) -> tuple[bytes, bytes, int] | None:
    """Which slots are in use, the members' hashes in order, and where `pop` goes on."""
    if _removed() is None or _fields(obj).fill < 2 or _loads_alike(obj):
        return None
    slots = _slots(obj)
    marks = bytes(_EMPTY if not key else _REMOVED if code == -1 else _USED for key, code in slots)
    codes = array.array("l", [code for key, code in slots if key and code != -1])
    return zlib.compress(marks, 1), codes.tobytes(), _fields(obj).finger


def arrange(obj: Any, packed: bytes, packed_codes: bytes, finger: int) -> None:
    """Does nothing if the hashes have changed, as those of objects without a `__hash__` do."""
    marks, codes = zlib.decompress(packed), array.array("l", packed_codes)
    if (removed := _removed()) is None:
        return
    found = [(code, key) for key, code in _slots(obj) if key and code != -1]
    if (now := collections.Counter(code for code, _ in found)) != collections.Counter(codes):
        # A NaN's hash is its address. It equals nothing, so it can do with its old one.
        nans = {
            id(each) for each in anatomy.members(obj) if type(each) is float and math.isnan(each)
        }
        now -= collections.Counter(code for code, key in found if key in nans)
        spare = list((collections.Counter(codes) - now).elements())
        if len(spare) != len(nans):
            return
        found = [(spare.pop() if key in nans else code, key) for code, key in found]
    # Members with one hash share a path through the table, so any of them may take any such slot.
    keys: dict[int, list[int]] = {}
    for code, key in reversed(found):
        keys.setdefault(code, []).append(key)
    words, order = array.array("l"), iter(codes)
    for mark in marks:
        code = next(order) if mark == _USED else -1 if mark == _REMOVED else 0
        words.extend((keys[code].pop() if mark == _USED else removed if mark else 0, code))
    _install(obj, words, len(marks) - marks.count(_EMPTY), finger)


def _install(obj: Any, words: Any, fill: int, finger: int) -> None:
    fields, nbytes = _fields(obj), len(words) * _WORD
    own = id(obj) + object.__basicsize__ + _Fields.small.offset
    table = own if len(words) == 2 * _SMALL else _allocate(nbytes)
    if not table:
        raise MemoryError
    ctypes.memmove(table, words.tobytes(), nbytes)
    old = fields.table
    fields.table, fields.mask, fields.fill, fields.finger = table, len(words) // 2 - 1, fill, finger
    if old != own:
        ctypes.pythonapi.PyMem_Free(ctypes.c_void_p(old))
