"""Sends a call of plain arguments by a shorter way, as a training step's batch mostly is.

Plain are numbers, short texts, tuples, lists, dicts, handles of data, and small arrays that are
nothing but their values. They get links as any argument does. But nothing is hashed, since the tray
still has what crossed, and the worker forgets at once what the call has neither changed nor kept.
"""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Callable
from typing import Any

from gpud._adapters import Recipe
from gpud._links import addresses, arrivals, changes, kinds
from gpud._links.client_side import ClientSide, Sent
from gpud._links.link import DATA, Link
from gpud._system.datagrams import INLINE_BYTES
from gpud._wire import tray
from gpud._wire.tray import Tray

_MOST_PARTS = 128


class Direct:
    """One call's arguments, in a client."""

    def __init__(self, side: ClientSide, reduce_handle: Callable[[object], Any]) -> None:
        """`reduce_handle` gives None for any but a handle that is only its id."""
        self._side, self._reduce_handle = side, reduce_handle
        #: By id, how to pickle each array and handle, and their classes.
        self._ways: dict[int, Any] = {}
        self._classes: set[type] = set()
        self._has_handles = False
        #: By id, holders before their parts.
        self._links: dict[int, Link] = {}
        #: For each array's link: its layout, its place on the tray, its address and its size.
        self._arrays: dict[Link, tuple[Any, int, int, int]] = {}
        self._filled = 0
        self.tray: Tray | None = None

    def pack(
        self, message: object, arguments: list[Any], get_tray: Callable[[], Tray | None]
    ) -> bytes | None:
        """None, with nothing done, unless the arguments are plain and new to the worker."""
        if not self._find(arguments) or (len(self._arrays) > 1 and self._overlap()):
            return None
        side, links = self._side, list(self._links.values())
        containers = [link for link in links if link.items is not None]
        # A container's link would need one for a handle in it.
        if containers and self._has_handles:
            return None
        if self._arrays and (found := get_tray()) is None:
            return None
        sent = Sent(next(side.serials), True, links, list(links), list(links))
        sent.numbers = range(side.next_number, side.next_number + len(links))
        data = self._pickle((message, sent.serial, side.next_number, [e.obj for e in links]))
        if data is None or addresses.are_in(data, self._links, side.links.by_id):
            return None
        # Another thread may have put something else in a container meanwhile.
        if not all(changes.are_same(e.obj, e.items) for e in containers):
            return None
        for _, place, address, nbytes in self._arrays.values():
            assert found is not None
            found.put(place, address, nbytes)
            self.tray = found
        for number, link in zip(sent.numbers, links, strict=True):
            link.number = number
        side.next_number += len(links)
        sent.as_sent = self._as_sent
        side.sent.append(sent)
        side.links.add(links)
        return data

    def _find(self, arguments: list[Any]) -> bool:
        pending, linked = list(arguments), self._side.links.by_id
        for each in pending:
            cls = type(each)
            if cls is int or cls is float or cls is bool or each is None or id(each) in self._links:
                continue
            if cls is str or cls is bytes:
                if len(each) > INLINE_BYTES:
                    return False
            elif cls is tuple or cls is list or cls is dict:
                if len(pending) + len(each) > _MOST_PARTS or id(each) in linked:
                    return False
                if cls is not tuple:
                    if self._side.copies and self._side.copies.knows(each):
                        return False
                    link = self._links[id(each)] = Link(each, kinds.of(cls), DATA)
                    link.note_parts()
                    each = link.items
                pending += [*each, *each.values()] if cls is dict else each
            elif id(each) in linked or not (self._add_array(each) or self._add_handle(each)):
                return False
        return True

    def _add_handle(self, obj: object) -> bool:
        if (way := self._reduce_handle(obj)) is None:
            return False
        self._ways[id(obj)], self._has_handles = way, True
        self._classes.add(type(obj))
        return True

    def _add_array(self, obj: Any) -> bool:
        kind = kinds.of(type(obj))
        if kind.array is None or (plain := kind.array.as_plain(obj)) is None:
            return False
        layout, address, nbytes = plain
        if self._filled + nbytes > tray.CAPACITY:
            return False
        # It must become a view of what the worker has.
        for spans in (self._side.links.spans, self._side.copies.spans):
            if spans and spans.around(address, address + nbytes):
                return False
        link = self._links[id(obj)] = Link(obj, kind, DATA)
        link.attributes = kind.array.fields_of_plain(obj)
        self._arrays[link] = layout, self._filled, address, nbytes
        self._ways[id(obj)] = arrivals.from_tray, (kind.array.library, layout, self._filled, nbytes)
        self._classes.add(type(obj))
        self._filled += nbytes
        return True

    def _overlap(self) -> bool:
        spans = sorted(each[2:] for each in self._arrays.values())
        return any(start + size > later for (start, size), (later, _) in itertools.pairwise(spans))

    def _pickle(self, arguments: tuple[Any, ...]) -> bytes | None:
        pickler, ways = pickle.Pickler(file := io.BytesIO(), 5), self._ways
        pickler.dispatch_table = dict.fromkeys(self._classes, lambda obj: ways[id(obj)])
        try:
            pickler.dump(Recipe(arrivals.finish_direct, arguments))
        except Exception:
            return None
        return file.getvalue() if file.tell() <= INLINE_BYTES else None

    def _as_sent(self, link: Link) -> Any:
        """A copy of an array as it crossed, if it has been changed here since. Otherwise None."""
        if (array := link.kind.array) is None or self.tray is None:
            return None
        layout, place, address, nbytes = self._arrays[link]
        is_in_place = array.as_plain(link.obj) == (layout, address, nbytes)
        if is_in_place and self.tray.has(place, address, nbytes):
            return None
        made, address = array.blank(layout)
        self.tray.take(place, address, nbytes)
        return made
