"""Defines how a client notices a change to its copy of a worker's tensor, array, table or image."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpud._adapters import Adapter, for_type

#: A function that reads many values in one go, a value for it, and what it reads while unchanged.
Probe = tuple[Callable[[list[Any]], object], Any, object]


class Watch:
    """Compares a value with its adapter's snapshot of it."""

    #: Of the value as the worker had it, if the worker can compute the same.
    checksum: int | None = None

    def __init__(self, adapter: Adapter, before: object) -> None:
        self._adapter, self._before = adapter, before

    def has_changed(self, value: Any) -> bool:
        return self._adapter.edit_since(value, self._before) is not None

    def is_rebuilt(self, value: Any) -> bool:
        """Whether it has another shape or other memory, which no write can repeat."""
        return False

    def has_aliases(self, value: Any) -> bool:
        """Whether the user holds another view of its memory."""
        return False

    def reset(self, value: Any) -> None:
        """Takes the value as it is now for the worker's."""
        self._before = self._adapter.snapshot(value)

    def end(self, value: Any, is_writable: bool) -> None:
        """Undoes what watching has done to the value. The worker's may be read-only."""

    def probe(self, value: Any) -> Probe:
        return _ask_each, (self, value), False


def _ask_each(watched: list[tuple[Watch, Any]]) -> list[bool]:
    return [watch.has_changed(value) for watch, value in watched]


def plain(value: object) -> Watch | None:
    adapter = for_type(type(value)) or Adapter()
    before = adapter.snapshot(value)
    return None if before is None else Watch(adapter, before)
