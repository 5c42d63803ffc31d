"""Says where the elements of an array lie, and where the same elements lie in a copy of it."""

from __future__ import annotations

from typing import NamedTuple


class Layout(NamedTuple):
    """That of an array which is not empty. All is in bytes but the shape."""

    #: The address of its first element.
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def axes(self) -> list[tuple[int, int]]:
        """The size and stride of each axis that has more than one element."""
        return [each for each in zip(self.shape, self.strides, strict=True) if each[0] > 1]

    def bounds(self) -> tuple[int, int]:
        """The address of its first byte, and of the one after its last."""
        first = last = self.start
        for size, stride in self.axes():
            if stride < 0:
                first += (size - 1) * stride
            else:
                last += (size - 1) * stride
        return first, last + self.itemsize

    def is_gapless(self) -> bool:
        """Whether it has each byte within its bounds once, in any order of its axes."""
        expected = self.itemsize
        for stride, size in sorted((stride, size) for size, stride in self.axes()):
            if stride != expected:
                return False
            expected *= size
        return True


def translate(view: Layout, here: Layout, there: Layout) -> Layout | None:
    """For a view within `here`: the same elements of `there`, which is a copy or the original.

    None if no strides describe them, as for a flat view of rows that lie apart there.
    """
    if (here.shape, here.itemsize) != (there.shape, there.itemsize):
        return None
    if here.axes() == there.axes():
        return view._replace(start=there.start + view.start - here.start)
    if view.itemsize != here.itemsize or (first := _index(here, view.start)) is None:
        return None
    lowest, highest, strides = list(first), list(first), []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if (second := _index(here, view.start + (stride if size > 1 else 0))) is None:
            return None
        step = [after - before for before, after in zip(first, second, strict=True)]
        for axis, each in enumerate(step):
            (highest if each > 0 else lowest)[axis] += each * (size - 1)
        strides.append(_offset(there, step))
    # Otherwise the view runs on from the end of one row to the start of the next.
    if min(lowest, default=0) < 0 or any(map(int.__ge__, highest, here.shape)):
        return None
    return view._replace(start=there.start + _offset(there, first), strides=tuple(strides))


def _offset(layout: Layout, index: list[int]) -> int:
    return sum(map(int.__mul__, index, layout.strides))


def _index(layout: Layout, address: int) -> list[int] | None:
    """That of the element at this address, if there is one."""
    index, rest = [0] * len(layout.shape), address - layout.start
    for axis in sorted(range(len(index)), key=lambda each: -layout.strides[each]):
        if layout.shape[axis] > 1 and layout.strides[axis] > 0:
            index[axis], rest = divmod(rest, layout.strides[axis])
            if not 0 <= index[axis] < layout.shape[axis]:
                return None
    return None if rest else index
