"""Takes a checksum of the pickle of an object whose state shows in no other way."""

from __future__ import annotations

import types
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from gpud._pickling.pickling import Pickler
from gpud._system import writes


@dataclass
class Digest:
    sums: list[int]
    #: What makes the next checksum of a large buffer quick.
    keep: list[object] = field(compare=False)
    #: In a client, the number of the newest link at the time.
    newest: int = field(default=0, compare=False)


class _Digester(Pickler):
    keep_devices = copies_locks = True
    is_loaded = False

    def __init__(self, obj: object, links: Container[int]) -> None:
        self._obj, self._links = obj, links
        super().__init__()
        self.lend = lambda each: (int, (id(each),))

    def persistent_id(self, obj: Any) -> int | None:
        """Changes to these are noticed elsewhere."""
        cls = type(obj)
        if cls is str or cls is int or cls is float or obj is self._obj:
            return None
        is_definition = cls is types.FunctionType or issubclass(cls, type)
        if is_definition or id(obj) in self._links or hasattr(cls, "_gpud_reduce_"):
            return id(obj)
        return None


def digest(obj: object, links: Container[int]) -> Digest | None:
    """None if it cannot be pickled."""
    try:
        parts = _Digester(obj, links).pickle(obj)
    except MemoryError:
        raise
    except Exception:
        return None
    keep: list[object] = []
    pieces = [memoryview(each) for each in parts.stream] + parts.buffers
    return Digest([writes.checksum(piece, keep) for piece in pieces], keep)
