"""Counts each storage in a heap once, puts it in a group, and charges it to one holder."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from gpud._memory import heap as kinds
from gpud._memory import inspection, storages
from gpud._memory.heap import UNREACHED, Heap, Roots
from gpud._memory.paths import Paths
from gpud._memory.report import Holder
from gpud._memory.storages import Span, Torch, loaded
from gpud._system import overhead
from gpud._system.collector import without_collections

T = TypeVar("T")

#: Libraries' arrays below this size are left out. There are hundreds, and they do not matter.
_LIBRARY_TABLE_BYTES = 1 << 20
#: A holder is reported under the name of one of its parts if that part has this share of its bytes.
_NEARLY_ALL = 0.9


@dataclass(slots=True)
class Block:
    """A stretch of memory, and the numbers of the tensors and arrays that use it, in order."""

    span: Span
    users: list[int]
    group: str = "other"


def look(
    roots: Roots,
    question: Callable[[Survey], T],
    libraries: bool,
    seconds: float = math.inf,
    weighs: bool = False,
) -> T:
    """Surveys the heap and returns `question`'s result, which must hold none of its objects.

    If it `weighs`, the heap also has the sizes of strings and numbers.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(overhead.uncharged())
        # A collection would run finalizers, and free what is being asked about.
        stack.enter_context(without_collections())
        torch = Torch() if loaded("torch", "Tensor") else None
        if torch:
            stack.enter_context(torch.unobserved())
        return question(Survey(Heap(roots, torch, libraries, seconds, weighs)))


class Survey:
    def __init__(self, heap: Heap) -> None:
        self.heap, self.paths = heap, Paths(heap)
        #: Largest first.
        self.blocks = _merge(*self._spans())
        self._gradients = {c for (_, c), labels in heap.labels.items() if storages.GRAD in labels}
        #: The ids of parameters that may be plain tensors.
        self._optimized = {
            id(heap.objects[child])
            for (_, child), labels in heap.labels.items()
            if labels[0].startswith(storages.SCRIPT_PARAMETER)
        }
        self._state: set[int] = set()
        for number in heap.of_kind(kinds.OPTIMIZER):
            self._read_optimizer(heap.objects[number])
        #: For each object, whether it was found through a graph.
        self.in_graph = bytearray(len(heap.kinds))
        for number in range(heap.of_libraries.stop, len(heap.kinds)):
            if (parent := heap.parents[number]) >= 0:
                self.in_graph[number] = self.in_graph[parent] or heap.kinds[parent] == kinds.NODE
        self._put_in_groups()

    def _spans(self) -> tuple[list[Span], list[int]]:
        """Every span, and the number of the object that has each."""
        heap, torch = self.heap, self.heap.torch
        tensors = heap.of_kind(kinds.TENSOR)
        objects = list(map(heap.objects.__getitem__, tensors))
        spans, numbers = torch.spans_of_all(objects, tensors) if torch else ([], [])
        for kind in (kinds.STORAGE, kinds.BYTES, kinds.ARRAY):
            for number in heap.of_kind(kind):
                if kind == kinds.STORAGE:
                    found = torch.storage_spans(heap.objects[number]) if torch else []
                elif kind == kinds.BYTES:
                    found = storages.bytes_spans(heap.objects[number])
                else:
                    found = storages.array_spans(heap.objects[number], torch)
                    if number in heap.of_libraries:
                        found = [each for each in found if each.nbytes >= _LIBRARY_TABLE_BYTES]
                spans += found
                numbers += [number] * len(found)
        return spans, numbers

    def _read_optimizer(self, optimizer: object) -> None:
        state: Any = dict.get(inspection.attributes(optimizer), "state")
        if issubclass(type(state), dict):
            self._optimized.update(map(id, list(dict.keys(state))))
            pending = list(dict.values(state))
            while pending:
                if id(value := pending.pop()) not in self._state:
                    self._state.add(id(value))
                    if issubclass(type(value), dict | list | tuple | collections.deque):
                        pending += gc.get_referents(value)

    def _put_in_groups(self) -> None:
        heap, parameter = self.heap, loaded("torch.nn", "Parameter")
        parameters, state = set(), set()
        is_parameter = {key: issubclass(cls, parameter) for key, cls in heap.tensor_classes.items()}
        for number in heap.of_kind(kinds.TENSOR):
            if (
                is_parameter[id(type(tensor := heap.objects[number]))]
                or id(tensor) in self._optimized
            ):
                parameters.add(number)
            elif id(tensor) in self._state:
                state.add(number)
        # A later group outranks an earlier one.
        for block in self.blocks:
            if self.in_graph[block.users[0]]:
                block.group = "graphs"
        for group, members in (
            ("optimizer state", state),
            ("gradients", self._gradients),
            ("parameters", parameters),
        ):
            for block in self.blocks if members else ():
                if not members.isdisjoint(block.users):
                    block.group = group

    def weights(self, blocks: list[Block]) -> tuple[list[int], list[int]]:
        """The bytes and the storages below each object. A storage is below its first holder."""
        parents = self.heap.parents
        nbytes, counts = [0] * len(parents), [0] * len(parents)
        for block in blocks:
            nbytes[block.users[0]] += block.span.nbytes
            counts[block.users[0]] += 1
        # `compress` reads each count as it comes to it, by when the object's children are in it.
        for number in itertools.compress(reversed(range(len(parents))), reversed(counts)):
            if (parent := parents[number]) >= 0:
                nbytes[parent] += nbytes[number]
                counts[parent] += counts[number]
        return nbytes, counts

    def holders(self, blocks: list[Block], most: int) -> list[Holder]:
        """The attributes, globals and variables that hold the most."""
        heap, (nbytes, counts) = self.heap, self.weights(blocks)
        children = collections.defaultdict(list)
        for number in itertools.compress(range(len(counts)), counts):
            children[heap.parents[number]].append(number)
        found, pending = [], children[-1].copy()
        while pending:
            number = pending.pop()
            if self._is_scope(number, children[number]):
                pending += children[number]
            else:
                found.append(number)
        # Weights and optimiser state are not narrowed down to a layer. Only other tensors are.
        others = [each for each in blocks if each.group in ("graphs", "other")]
        loose = nbytes if len(others) == len(blocks) else self.weights(others)[0]
        holders = []
        for number in sorted(found, key=lambda number: -nbytes[number])[:most]:
            whole = nbytes[number]
            while heap.kinds[number] != kinds.TENSOR:
                part = max(children[number], key=loose.__getitem__, default=None)
                if part is None or loose[part] < _NEARLY_ALL * whole or self.in_graph[part]:
                    break
                number = part
            holders.append(Holder(self.paths.name(number), nbytes[number], counts[number]))
        return sorted(holders, key=lambda holder: -holder.nbytes)

    def _is_scope(self, number: int, children: list[int]) -> bool:
        """Whether the object is a root or a namespace, and so too broad to name as a holder."""
        heap = self.heap
        if heap.kinds[number] == kinds.ORIGIN:
            return heap.root_names[number] != UNREACHED
        if not children or heap.kinds[number] == kinds.TENSOR:
            return False
        is_large = issubclass(type(heap.objects[number]), list | dict) and len(children) > 100
        is_root = heap.parents[number] < 0
        return (is_root and not is_large) or self.paths.is_namespace(number)


def _merge(spans: list[Span], numbers: list[int]) -> list[Block]:
    """Joins spans that overlap in address, as storages made from one array or buffer do."""
    # Several stable sorts by plain keys take a fraction of the time of one by tuples.
    order = sorted(range(len(spans)), key=numbers.__getitem__)
    for field in ("address", "device"):
        order.sort(key=list(map(operator.attrgetter(field), spans)).__getitem__)
    blocks: list[Block] = []
    device, end = "", 0
    for at in order:
        span, number = spans[at], numbers[at]
        if span.address >= end or span.device != device:
            blocks.append(Block(span, [number]))
            device, end = span.device, span.address + span.nbytes
            continue
        last, users = blocks[-1].span, blocks[-1].users
        # The largest view gives the shape and dtype. Among equals, the first found does.
        is_better = (span.seen_bytes, -number) > (last.seen_bytes, -users[0])
        end = max(end, span.address + span.nbytes)
        looks = (span if is_better else last)[3:]
        blocks[-1].span = Span(device, last.address, end - last.address, *looks)
        users.append(number)
    for block in blocks if len(blocks) < len(spans) else ():
        block.users.sort()
    blocks.sort(key=lambda block: block.users[0])
    blocks.sort(key=operator.attrgetter("span.nbytes"), reverse=True)
    return blocks
