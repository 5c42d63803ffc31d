"""Tells whether any of many small objects has changed, in a few loops that run in C."""

from __future__ import annotations

import ctypes
import itertools
import operator
import struct
from typing import Any

from gpud._adapters.contents import Contents
from gpud._links.kinds import CONTAINERS
from gpud._links.link import Link
from gpud._pickling import anatomy

_POINTER = struct.calcsize("P")
#: In a list, the address of its items follows the header of every object and its length.
_ITEMS_OFFSET = object.__basicsize__ + struct.calcsize("n")
#: It ends each object's parts, so that a part which moves on to the next object shows.
_END = itertools.repeat([object()])
_DICT = itertools.repeat("__dict__")
_object_of = operator.attrgetter("obj")


class Bundle:
    def __init__(self, array: Contents | None) -> None:
        """It takes small arrays of this kind, or else containers and instances."""
        self.array = array
        self.links: list[Link] = []
        #: What `read` gave when none had changed.
        self.stamp: object = None
        self._instances: list[Link] = []
        self._mappings: list[Link] = []
        self._notes: list[Any] = []

    def reset(self) -> None:
        """Call this when one of its links changes or leaves."""
        self.stamp, self._notes = None, []

    def sort(self) -> None:
        self.reset()
        self.links = [each for each in self.links if each.bundle is self]
        others = (each for each in self.links if type(each.obj) not in CONTAINERS)
        self._instances = [each for each in others if anatomy.dictionary(each.obj) is not None]
        self._mappings = [each for each in self.links if each.kind.base in anatomy.MAPPINGS]

    def read(self) -> object:
        objects = list(map(_object_of, self.links))
        if self.array is not None:
            return self.array.stamp_many(objects, self._notes)
        dicts: list[Any] = list(
            map(object.__getattribute__, map(_object_of, self._instances), _DICT)
        )
        holders = zip(itertools.chain(objects, dicts), _END, strict=False)
        parts = anatomy.referents(*itertools.chain.from_iterable(holders))
        # The collector is not told of keys that are strings.
        parts += itertools.chain(*map(dict.keys, [*dicts, *map(_object_of, self._mappings)]))
        # Addresses are enough, since the links keep the earlier parts from being freed.
        items = ctypes.c_void_p.from_address(id(parts) + _ITEMS_OFFSET)
        return ctypes.string_at(items, len(parts) * _POINTER) if parts else b""
