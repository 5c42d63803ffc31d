"""Chooses a way to save each object that a snapshot reaches, and an order in which to restore them.

An object has ways in order of preference. If a way needs something that cannot be saved, the next
is tried, and an object with none left fails those that need it.

Each object is made empty first and filled after its parts, so that cycles close. A set or a dict
whose keys are in a cycle is filled after all of that cycle, since a hash may read any of it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from gpud._pickling import anatomy
from gpud._pickling.way import Way
from gpud._snapshot.plain import Plain

_MUTABLE = (dict, list, set)
_OBJECTS_BETWEEN_CHECKS = 1000
_DEEPEST = 10


class Node:
    __slots__ = ("error", "needed_by", "obj", "parts", "way", "ways")

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.ways: Iterator[Callable[[], Way]] | None = None
        self.way: Way | None = None
        self.parts: list[Node] = []
        #: The nodes that need this one, each with the way that does.
        self.needed_by: list[tuple[Node, Way | None]] = []
        #: Why its last way failed: an exception, or a part that cannot be saved.
        self.error: BaseException | Node | None = None

    @property
    def is_lost(self) -> bool:
        return self.way is None and self.error is not None

    def cause(self) -> list[Node]:
        """The nodes from this one down to the one that raised."""
        chain = [self]
        while isinstance(chain[-1].error, Node):
            chain.append(chain[-1].error)
        return chain


class Step(NamedTuple):
    node: Node
    #: Whether it fills the object. Otherwise it makes it.
    fills: bool


_BY_PICKLE = Way(None, is_exact=True)


class Graph:
    def __init__(
        self,
        ways: Callable[[Any], Iterator[Callable[[], Way]]],
        special: Container[int],
        plain: Plain,
        check: Callable[[], None],
        is_fatal: Callable[[Exception], bool],
    ) -> None:
        """`special` has the ids of the built-in containers that have ways, as other objects do."""
        self._ways, self._special, self._check, self._is_fatal = ways, special, check, is_fatal
        self._plain = plain
        self.nodes: dict[int, Node] = {}
        #: The integers that look like addresses, with the node that holds each.
        self.addresses: list[tuple[Node, int]] = []
        self._pending: collections.deque[Node] = collections.deque()

    def explore(self, root: Any) -> Node:
        node = self._node(root)
        self._settle()
        return node

    def reject(self, node: Node, error: BaseException) -> None:
        """Moves on from a way that turned out not to work."""
        self._fail(node, error)
        self._settle()

    def _node(self, obj: Any) -> Node:
        if (node := self.nodes.get(id(obj))) is None:
            node = self.nodes[id(obj)] = Node(obj)
            self._pending.append(node)
        return node

    def _settle(self) -> None:
        count = 0
        while self._pending:
            if (count := count + 1) % _OBJECTS_BETWEEN_CHECKS == 0:
                self._check()
            self._advance(self._pending.popleft())

    def is_built_in(self, obj: Any) -> bool:
        cls = type(obj)
        return type(cls) is type and cls in anatomy.CONTAINERS and id(obj) not in self._special

    def _advance(self, node: Node) -> None:
        """Gives the node its next way, or tells those that need it that it has none."""
        if node.ways is None and node.error is None and self.is_built_in(node.obj):
            return self._take(node, _BY_PICKLE, anatomy.members(node.obj))
        if node.ways is None and node.error is None:
            node.ways = self._ways(node.obj)
        for attempt in node.ways or ():
            try:
                way = attempt()
            except Exception as error:
                if self._is_fatal(error):
                    raise
                node.error = node.error or error.with_traceback(None)
                continue
            made = (way.make[0], *way.make[1]) if way.make else ()
            return self._take(node, way, [*made, *(way.fill or ())])
        node.ways, node.error = None, node.error or TypeError("there is no way to save it")
        for parent, way_then in node.needed_by:
            if parent.way is way_then:
                self._fail(parent, node)

    def _take(self, node: Node, way: Way, parts: list[Any]) -> None:
        node.way, node.parts = way, []
        for part in parts:
            cls = type(part)
            if type(cls) is type and cls in anatomy.ATOMS:
                if cls is str or cls is bytes:
                    self._plain.small.append(part)
                elif cls is int and anatomy.is_address(part):
                    self.addresses.append((node, part))
                continue
            is_new = id(part) not in self.nodes
            classes = self._plain.classes_in(part) if is_new and self.is_built_in(part) else None
            if classes is not None:
                parts += classes
                continue
            child = self._node(part)
            if child.is_lost and child.ways is None:
                return self._fail(node, child)
            child.needed_by.append((node, way))
            node.parts.append(child)

    def _fail(self, node: Node, error: BaseException | Node) -> None:
        if node.way is not None:
            node.way, node.parts, node.error = None, [], error
            self._pending.append(node)

    def reached(self, root: Node) -> dict[int, Node]:
        found = {id(root.obj): root}
        pending = [root]
        while pending:
            for part in pending.pop().parts:
                if id(part.obj) not in found:
                    found[id(part.obj)] = part
                    pending.append(part)
        return found


def order(root: Node) -> tuple[list[Node], list[Step]]:
    """The built-in containers to make empty at the start, and the steps after that."""
    early: list[Node] = []
    steps: list[Step] = []
    for group in _cycles(root):
        within = {id(node.obj) for node in group}
        is_cycle = len(group) > 1 or any(part is group[0] for part in group[0].parts)
        last: list[Step] = []
        if is_cycle:
            group.sort(key=lambda node: not _can_go_first(node, within))
        for node in group:
            assert node.way is not None
            keys, fills = node.way.keys, node.way.fill is not None
            if is_cycle and node.way is _BY_PICKLE and type(node.obj) in _MUTABLE:
                early.append(node)
                keys, fills = () if type(node.obj) is list else list(node.obj), True
            else:
                steps.append(Step(node, False))
            if fills:
                must_wait = is_cycle and any(id(k) in within and _has_own_hash(k) for k in keys)
                (last if must_wait else steps).append(Step(node, True))
        steps += last
    return early, steps


def _can_go_first(node: Node, within: set[int]) -> bool:
    assert node.way is not None
    return node.way.is_first and all(_can_be_made(each, within, False) for each in node.parts)


def _can_be_made(node: Node, within: set[int], is_read: bool, depth: int = 0) -> bool:
    """Whether it can be made before its cycle is filled. If `is_read`, a constructor uses it."""
    way = node.way
    assert way is not None
    if id(node.obj) not in within or way.is_first:
        return True
    if way is _BY_PICKLE and type(node.obj) in _MUTABLE:
        return not is_read
    is_read = is_read or not way.is_exact
    needed = set(map(id, (way.make[0], *way.make[1]) if way.make else anatomy.members(node.obj)))
    parts = (each for each in node.parts if id(each.obj) in needed)
    return depth < _DEEPEST and all(_can_be_made(p, within, is_read, depth + 1) for p in parts)


def _has_own_hash(obj: Any) -> bool:
    return anatomy.hashes_by_value(type(obj)) and not issubclass(type(obj), type)


def _cycles(root: Node) -> Iterator[list[Node]]:
    """The strongly connected components by Tarjan's method: parts first, and within each too."""
    numbers = {id(root): 0}
    done = 1 << 62
    finished: list[Node] = []
    # For each node on the path: its parts still to visit, the lowest number that it reaches, and
    # how many nodes were finished before it began.
    path: list[list[Any]] = [[root, iter(root.parts), 0, 0]]
    while path:
        top = path[-1]
        for part in top[1]:
            if (number := numbers.get(id(part))) is None:
                number = numbers[id(part)] = len(numbers)
                path.append([part, iter(part.parts), number, len(finished)])
                break
            top[2] = min(top[2], number)
        else:
            node, _, lowest, start = path.pop()
            finished.append(node)
            if lowest == numbers[id(node)]:
                group, finished[start:] = finished[start:], []
                numbers.update((id(each), done) for each in group)
                yield group
            else:
                path[-1][2] = min(path[-1][2], lowest)
