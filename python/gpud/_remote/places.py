"""Finds the array whose memory a view lies on, and makes the same view of that array's copy.

It goes by addresses, so it holds for every way to make a view, and between torch and numpy.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from gpud._adapters import layouts
from gpud._adapters.layouts import Layout
from gpud._remote import views

T = TypeVar("T")


def module_of(array: object) -> Any:
    """The adapter's module for its views. None if it is neither an array nor a tensor."""
    return (library := views.library_of(array)) and views.module(library)


def layout_of(array: object) -> Layout | None:
    """None if it is empty, or is more than numbers at these addresses."""
    found: Layout | None = (module := module_of(array)) and module.layout_of(array)
    return found


class Place(NamedTuple):
    """A view and its base, as the sender has them."""

    view: Layout
    base: Layout
    library: str
    #: The rest that its library needs to make it.
    form: Any

    @classmethod
    def of(cls, view: Any, base: Any) -> Place | None:
        """None if the two are for different devices, so that their copies can share nothing."""
        own, library = layout_of(view), views.library_of(view)
        if not (own and library and (under := layout_of(base))):
            return None
        if (module := views.module(library)).gpu_of(view) != module_of(base).gpu_of(base):
            return None
        return cls(own, under, library, module.form_of(view))

    def on(self, base: Any) -> Any:
        """The view, on the receiver's base. None if that is laid out too differently."""
        layout = (there := layout_of(base)) and layouts.translate(self.view, self.base, there)
        return views.module(self.library).lay(base, layout, self.form) if layout else None


class Spans(Generic[T]):
    """Finds which of many arrays has some addresses within its bounds."""

    def __init__(self, layout: Callable[[T], Layout | None]) -> None:
        """`layout` gives that of a member's array, or None to leave the member out."""
        self._layout = layout
        #: Most members leave before anything is looked up.
        self._unsorted: dict[T, None] = {}
        self._bounds: dict[T, tuple[int, int]] = {}
        #: In order of their addresses. None lies within another, so their ends are in order too.
        self._starts: list[int] = []
        self._members: list[T] = []

    def __bool__(self) -> bool:
        return bool(self._members or self._unsorted)

    def add(self, member: T) -> None:
        """Call it again if the array may have moved."""
        self.discard(member)
        self._unsorted[member] = None

    def discard(self, member: T) -> None:
        self._unsorted.pop(member, None)
        if (bounds := self._bounds.pop(member, None)) is not None:
            at = bisect.bisect_left(self._starts, bounds[0])
            del self._starts[at], self._members[at]

    def around(self, start: int, end: int) -> T | None:
        while self._unsorted:
            # The oldest first, so that it stands for any that came later on the same memory.
            pending, self._unsorted = self._unsorted, {}
            for member in pending:
                self._sort(member)
        return self._find(start, end)

    def _find(self, start: int, end: int) -> T | None:
        while (at := bisect.bisect_right(self._starts, start) - 1) >= 0:
            if (bounds := self._bounds[member := self._members[at]])[1] < end:
                break
            if (layout := self._layout(member)) and layout.bounds() == bounds:
                return member
            self.add(member)
        return None

    def _sort(self, member: T) -> None:
        if (layout := self._layout(member)) is None or self._find(*layout.bounds()) is not None:
            return
        start, end = self._bounds[member] = layout.bounds()
        at = bisect.bisect_left(self._starts, start)
        while at < len(self._members) and self._bounds[self._members[at]][1] <= end:
            self.discard(self._members[at])
        self._starts.insert(at, start)
        self._members.insert(at, member)
