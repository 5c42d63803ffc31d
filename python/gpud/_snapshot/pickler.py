"""Pickles a graph step by step, in the order that `graph` has chosen, and loads it again."""

from __future__ import annotations

import gc
import pickle
import types
from collections.abc import Callable, Container
from typing import Any

from gpud._adapters import Recipe
from gpud._pickling import anatomy, classes, old_names, stale_ids, weak
from gpud._pickling.pickling import Parts
from gpud._snapshot import archive, definitions, graph, paths, plain
from gpud._snapshot.graph import Node, Step
from gpud._system.memfds import Bytes

_STEPS_BETWEEN_CHECKS = 1000


class StepFailed(Exception):
    def __init__(self, node: Node, error: Exception) -> None:
        self.node, self.error = node, error


class _CheckedParts(Parts):
    """Plain data of any size is a single step, in which only its output runs Python code."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def write(self, data: Bytes | pickle.PickleBuffer) -> None:
        self._check()
        super().write(data)


class _Pickler(pickle.Pickler):
    def __init__(self, nodes: dict[int, Node], check: Callable[[], None]) -> None:
        self.parts = _CheckedParts(check)
        super().__init__(self.parts, 5, buffer_callback=self.parts.keep_in_band)
        self.nodes, self._check, self._count = nodes, check, 0
        self.step: Step | None = None

    def reducer_override(self, obj: Any) -> Any:
        if (node := self.nodes.get(id(obj))) is not None:
            assert node.way is not None
            return node.way.make or NotImplemented
        if type(obj) is Step:
            return self._reduce_step(obj)
        if type(obj) is Recipe:
            return obj.reduced
        # Only gpud's own functions, and the records in plain data, have no node.
        return NotImplemented if type(obj) is types.FunctionType else plain.reduce_record(obj)

    def _reduce_step(self, step: Step) -> Any:
        self.step, self._count, node = step, self._count + 1, step.node
        if self._count % _STEPS_BETWEEN_CHECKS == 0:
            self._check()
        assert node.way is not None
        if not step.fills:
            return _done, (node.obj,)
        return _done, (
            node.obj,
            *(node.way.fill or (anatomy.set_members, anatomy.members(node.obj))),
        )

    def stand_in(self, originals: list[Any], stand_ins: list[Any]) -> None:
        """Pickle has one way with a built-in container. So pickle another object in its place."""
        self.dump(stand_ins)
        memo = self.memo.copy()
        for original, other in zip(originals, stand_ins, strict=True):
            # A stand-in may have used the very text that another stands for.
            if id(original) not in memo:
                memo[id(original)] = memo.pop(id(other))[0], original
        self.memo = memo


class _Translating(_Pickler):
    """Saves the `id` of an object as that object's. It is slower, so it is used only if need be."""

    by_id: dict[int, Any]

    def persistent_id(self, obj: Any) -> Any:
        return (self.by_id[obj],) if type(obj) is int and obj in self.by_id else None


def dump(
    root: Node,
    nodes: dict[int, Node],
    found_again: Container[int],
    by_id: dict[int, Any],
    check: Callable[[], None],
) -> tuple[Parts, list[Step]]:
    """`by_id` has the objects whose ids are kept as numbers."""
    early, steps = graph.order(root)
    pickler = (_Translating if by_id else _Pickler)(nodes, check)
    if isinstance(pickler, _Translating):
        pickler.by_id = by_id
    # Paths are followed first, since a change to a module may take one away.
    made = [(node, node.way.make) for node in nodes.values() if node.way and node.way.make]
    first = [n for n, make in made if id(n.obj) in found_again or make[0] is paths.find_owner]
    native = [node for node in first if type(node.obj) in anatomy.CONTAINERS]
    native += (node for node, _ in made if type(node.obj) is bytearray)
    stand_ins = [Recipe(*node.way.make) for node in native if node.way and node.way.make]
    stand_ins += (type(node.obj)() for node in early)
    constants = paths.constants()
    stand_ins += (Recipe(paths.constant, (*place, text.encode())) for text, place in constants)
    originals = [node.obj for node in (*native, *early)] + [text for text, _ in constants]
    pickler.stand_in(originals, stand_ins)
    copied = [node.obj for node, make in made if make[0] is classes._class]
    pickler.dump([node.obj for node in first] + definitions.in_order(copied))
    try:
        pickler.dump(steps)
    except (pickle.PicklingError, RecursionError, TypeError, BufferError) as error:
        assert pickler.step is not None
        raise StepFailed(pickler.step.node, error) from None
    _watch_stale_ids(pickler)
    return pickler.parts, steps


def _watch_stale_ids(pickler: _Pickler) -> None:
    """A copy whose `id` is refused stays so, since the number that came with it is still stale."""
    if stale := list(stale_ids.watched):
        memo = pickler.memo.copy()
        saved = [memo[each][1] for each in stale if each in memo]
        stale_ids.add_watch(pickler, pickler.parts.stream, saved)


def _done(obj: Any, fill: Any = None, *arguments: Any) -> None:
    if fill is not None:
        fill(obj, *arguments)
    archive.current().objects.append(obj)


def load(reader: archive.Reader) -> Any:
    first, last = reader.index["first_buffer"], len(reader.sizes) - 1
    unpickler = old_names.unpickler(reader.peek(last), map(reader.read, range(first, last)))
    archive.restoring = reader
    # Nothing that loads is garbage, and collections would take most of the time.
    collects = gc.isenabled()
    gc.disable()
    try:
        if reader.format == 1:
            return unpickler.load()
        paths.finder = paths.Finder()
        for _ in ("stand-ins", "paths", "steps"):
            unpickler.load()
        return reader.objects[-1]
    except BaseException:
        # Freeing what has loaded would run its finalisers, which may delete the learner's files.
        kept.append((unpickler, reader))
        raise
    finally:
        archive.restoring = paths.finder = None
        if collects:
            gc.enable()
        if reader.is_trial:
            kept.append(unpickler)
        else:
            weak.doomed.clear()


#: What must never be freed. A process that has any of this ends without running finalisers.
kept: list[object] = []
