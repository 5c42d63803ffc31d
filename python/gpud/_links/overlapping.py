"""Notices a call's write to memory of which its learner has more than one copy.

Arrays that travel together share their memory there too, as does a view that follows its array. But
an array that follows a view of it cannot: the view's copy has memory of its own by then.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from gpud._links.changes import Change, Elements, apply_content
from gpud._links.digests import digest
from gpud._links.link import INERT, MODEL, Link
from gpud._links.table import Links
from gpud._system.errors import Conflict

T = TypeVar("T")
_Bounds = tuple[int, int]


class Overlaps:
    def __init__(self, links: Links) -> None:
        self._links = links
        #: By the number of an array's link. Any that are out of date only waste a comparison.
        self._bounds: dict[int, _Bounds] = {}

    def check(self, incoming: list[Change], new: list[Link]) -> Conflict | None:
        """Call it before the changes are made. It may make some of them.

        `new` are the links that have come with them, which share memory just as they do there.
        """
        links = self._links.by_number
        written = {e.number: e.content for e in incoming if e.content is not None and not e.move}
        if not any(_is_data(links[number]) for number in written):
            return None
        fresh = {each.number for each in new}
        self._bounds = {
            number: (number not in written and self._bounds.get(number)) or _bounds(link.obj)
            for number, link in links.items()
            if _is_data(link) and number not in fresh
        }
        for group in _runs(self._bounds.items()):
            # What shares memory in the learner has come back sharing it.
            copies = _runs((n, _bounds(_whole(written[n]))) for n in group if n in written)
            for copy in copies if len(group) > 1 else ():
                others = [links[number] for number in set(group).difference(copy)]
                if others and _reaches([(links[n], written[n]) for n in copy], others):
                    return _conflict()
        return None


def _whole(content: Any) -> Any:
    return content.values if type(content) is Elements else content


def _is_data(link: Link) -> bool:
    return link.kind.array is not None and not link.role & (MODEL | INERT)


def _bounds(array: Any) -> _Bounds:
    """The addresses of its first byte, and of the one after its last."""
    try:
        if hasattr(array, "data_ptr"):
            start, size = array.data_ptr(), array.element_size()
            strides = [each * size for each in array.stride()]
        else:
            start, size, strides = array.ctypes.data, array.itemsize, array.strides
    except (AttributeError, RuntimeError):  # it is sparse, or cannot have views
        return 0, 0
    spans = [(count - 1) * step for count, step in zip(array.shape, strides, strict=True)]
    first, last = (start + sum(end(0, each) for each in spans) for end in (min, max))
    return (first, last + size) if all(array.shape) else (0, 0)


def _runs(bounded: Iterable[tuple[T, _Bounds]]) -> list[list[T]]:
    """Groups those whose bounds overlap."""
    found: list[list[T]] = []
    reach = 0
    for key, (start, end) in sorted(bounded, key=lambda each: each[1]):
        if start >= reach:
            found.append([])
        found[-1].append(key)
        reach = max(reach, end)
    return found


def _reaches(writes: list[tuple[Link, Any]], others: list[Link]) -> bool:
    """Whether these writes change a value of the others. Two columns have none in common."""
    before = list(map(_values, others))
    for link, content in writes:
        if link.obj.shape == _whole(content).shape:
            apply_content(link, content)
    return before != list(map(_values, others))


def _values(link: Link) -> object:
    """A stamp would also show a write to another part of a tensor's storage."""
    array: Any = link.kind.array
    return digest(link.obj if (copy := array.copy(link.obj)) is None else copy, {})


def _conflict() -> Conflict:
    return Conflict(
        "the call has written to an array that overlaps another here, and the learner has a "
        "separate copy of each, so the call may have read old values",
        "send the whole array before any view of it, or send a copy of the view",
    )
