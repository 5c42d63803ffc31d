"""Answers questions about the instances that a pickler has met, which few values raise."""

from __future__ import annotations

from typing import Any

from gpud._pickling import anatomy, tied


class Index:
    """Reads each of a growing list's objects only once."""

    def __init__(self, seen: list[Any]) -> None:
        self._seen = seen
        self._ids: set[int] = set()
        self._locks: set[int] = set()
        self._listed = self._searched = 0

    def has(self, obj: object) -> bool:
        self._ids.update(map(id, self._seen[self._listed :]))
        self._listed = len(self._seen)
        return id(obj) in self._ids

    def is_attribute(self, lock: object) -> bool:
        for owner in self._seen[self._searched :]:
            own = vars(owner) if issubclass(type(owner), type) else anatomy.attributes(owner)
            self._locks.update(id(each) for each in own.values() if type(each) in tied.LOCKS)
        self._searched = len(self._seen)
        return id(lock) in self._locks
