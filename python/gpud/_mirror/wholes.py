"""Follows a value of a module's that is too large to be followed part by part."""

from __future__ import annotations

import contextlib
import functools
import itertools
import marshal
import weakref
import zlib
from typing import Any

from gpud._adapters.contents import Contents
from gpud._links import kinds
from gpud._mirror import stamps
from gpud._mirror.holders import PLAIN, has_content, is_open, items_of, watch_attributes
from gpud._mirror.variables import ATOMS
from gpud._mirror.watch import Watch, base_of
from gpud._pickling import anatomy

#: By the id of its value, the latest `Whole`.
_latest: weakref.WeakValueDictionary[int, Whole] = weakref.WeakValueDictionary()


class _SmallArrays:
    def __init__(self, array: Contents, arrays: list[Any]) -> None:
        self._read = functools.partial(array.stamp_many, arrays, [])
        self._stamp = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._stamp


class Whole:
    """Tells whether anything in a large value has changed, but not what."""

    @classmethod
    def of(cls, obj: Any, skips_models: bool) -> Whole:
        if (found := _latest.get(id(obj))) is None or found.has_changed():
            found = _latest[id(obj)] = cls(obj, skips_models)
        return found

    def __init__(self, obj: Any, skips_models: bool) -> None:
        self._obj, self._top, self.inside = obj, Watch(), Watch()
        #: The ids of its parts' types, other than those of plain values.
        self.types: set[int] = set()
        base = base_of(obj)
        #: What it holds, if it is a container that can change.
        self.items = None if base in (None, tuple) else items_of(obj)
        if self.items is None:
            self._watch_all([obj], set(), skips_models)
        else:
            self._top.add(obj)
            held = self.items.values() if base is dict else self.items
            self._watch_all(held, {id(obj)}, skips_models)

    def _watch_all(self, level: Any, seen: set[int], skips_models: bool) -> None:
        small: dict[Contents, list[Any]] = {}
        while fresh := {id(e): e for e in level if type(e) not in ATOMS and id(e) not in seen}:
            seen.update(fresh)
            plain = [each for each in fresh.values() if type(each) in PLAIN]
            self.inside.add_many(plain)
            level = anatomy.referents(*plain)
            for each in (each for each in fresh.values() if type(each) not in PLAIN):
                self.types.add(id(type(each)))
                if issubclass(type(each), tuple):
                    level += tuple.__iter__(each)
                elif skips_models and kinds.is_model(each):
                    continue
                elif (array := kinds.of(type(each)).array) and array.is_small(each):
                    small.setdefault(array, []).append(each)
                elif has_content(each):
                    self.inside.others += filter(None, [stamps.of(each)])
                elif is_open(each, "") or base_of(each) or kinds.is_model(each):
                    level += watch_attributes(each, self.inside).values()
                    if base_of(each):
                        self.inside.add(each)
                        level += anatomy.referents(items_of(each))
        self.inside.others += itertools.starmap(_SmallArrays, small.items())

    def has_changed(self) -> bool:
        return self._top.has_changed() or self.inside.has_changed()

    @functools.cached_property
    def fingerprint(self) -> tuple[str, int] | None:
        """As for a stamp. None unless all of it is of built-in types, in an order that counts."""
        with contextlib.suppress(ValueError):
            if base_of(self._obj) is not set:
                return "", zlib.crc32(marshal.dumps(self._obj, 2))
        return None
