"""Counts each storage in a heap once, puts it in a group, and charges it to one holder."""

from __future__ import annotations

import collections
import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from gpud._memory import heap as kinds
from gpud._memory import inspection, storages
from gpud._memory.heap import UNREACHED, Heap, Roots
from gpud._memory.paths import MOST_PATHS, Paths
from gpud._memory.report import Holder, TensorInfo
from gpud._memory.storages import Span, Torch, loaded
from gpud._system import overhead

T = TypeVar("T")

#: Libraries' arrays below this size are left out. There are hundreds, and they do not matter.
_LIBRARY_TABLE_BYTES = 1 << 20
#: A holder is reported under the name of one of its parts if that part has this share of its bytes.
_NEARLY_ALL = 0.9


@dataclass
class Block:
    """A stretch of memory, and the numbers of the tensors and arrays that use it, in order."""

    span: Span
    users: list[int]
    group: str = "other"


def look(
    roots: Roots, question: Callable[[Survey], T], libraries: bool, seconds: float = math.inf
) -> T:
    """Surveys the heap and returns `question`'s result, which must hold none of its objects."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(overhead.uncharged())
        # A collection would run finalizers, and free what is being asked about.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        torch = Torch() if loaded("torch", "Tensor") else None
        if torch:
            stack.enter_context(torch.unobserved())
        return question(Survey(Heap(roots, torch, libraries, seconds)))


class Survey:
    def __init__(self, heap: Heap) -> None:
        self.heap, self.paths = heap, Paths(heap)
        #: Largest first.
        self.blocks = _merge(list(self._spans()))
        self._gradients = {c for (_, c), labels in heap.labels.items() if storages.GRAD in labels}
        #: The ids of parameters that may be plain tensors.
        self._optimized = {
            id(heap.objects[child])
            for (_, child), labels in heap.labels.items()
            if labels[0].startswith(storages.SCRIPT_PARAMETER)
        }
        self._state: set[int] = set()
        for number, kind in enumerate(heap.kinds):
            if kind == kinds.OPTIMIZER:
                self._read_optimizer(heap.objects[number])
        #: For each object, whether it was found through a graph, and whether through no reference.
        self.in_graph, self._unreached = bytearray(len(heap.kinds)), bytearray(len(heap.kinds))
        for number in range(heap.of_libraries.stop, len(heap.kinds)):
            if (parent := heap.parents[number]) < 0:
                self._unreached[number] = heap.root_names[number] == UNREACHED
            else:
                self.in_graph[number] = self.in_graph[parent] or heap.kinds[parent] == kinds.NODE
                self._unreached[number] = self._unreached[parent]
        self._parameter = loaded("torch.nn", "Parameter")
        for block in self.blocks:
            block.group = self._group(block)

    def _spans(self) -> Iterator[tuple[Span, int]]:
        heap, torch = self.heap, self.heap.torch
        for number, kind in enumerate(heap.kinds):
            if kind == kinds.TENSOR and torch:
                spans = torch.spans(heap.objects[number])
            elif kind == kinds.STORAGE and torch:
                spans = torch.storage_spans(heap.objects[number])
            elif kind == kinds.BYTES:
                spans = storages.bytes_spans(heap.objects[number])
            elif kind == kinds.ARRAY:
                spans = storages.array_spans(heap.objects[number], torch)
                if number in heap.of_libraries:
                    spans = [each for each in spans if each.nbytes >= _LIBRARY_TABLE_BYTES]
            else:
                continue
            yield from ((span, number) for span in spans)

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

    def _group(self, block: Block) -> str:
        heap, parameter = self.heap, self._parameter
        tensors = [heap.objects[n] for n in block.users if heap.kinds[n] == kinds.TENSOR]
        if any(issubclass(type(t), parameter) or id(t) in self._optimized for t in tensors):
            return "parameters"
        if not self._gradients.isdisjoint(block.users):
            return "gradients"
        if not self._state.isdisjoint(map(id, tensors)):
            return "optimizer state"
        return "graphs" if self.in_graph[block.users[0]] else "other"

    def describe(self, block: Block) -> TensorInfo:
        # Skip unreached users: torch keeps a view's base alive, but that is no further path.
        users = [n for n in block.users if not self._unreached[n]] or block.users
        ways = [self.paths.every(number) for number in users[:MOST_PATHS]]
        paths = [each[0] for each in ways] + [path for each in ways for path in each[1:]]
        span = block.span
        return TensorInfo(
            nbytes=span.nbytes,
            shape=span.shape,
            dtype=span.dtype,
            device=span.device,
            group=block.group,
            paths=list(dict.fromkeys(paths))[:MOST_PATHS],
            is_view=0 < span.seen_bytes < span.nbytes,
        )

    def weights(self, blocks: list[Block]) -> tuple[list[int], list[int]]:
        """The bytes and the storages below each object. A storage is below its first holder."""
        parents = self.heap.parents
        nbytes, counts = [0] * len(parents), [0] * len(parents)
        for block in blocks:
            nbytes[block.users[0]] += block.span.nbytes
            counts[block.users[0]] += 1
        for number in range(len(parents) - 1, -1, -1):
            if counts[number] and (parent := parents[number]) >= 0:
                nbytes[parent] += nbytes[number]
                counts[parent] += counts[number]
        return nbytes, counts

    def holders(self, blocks: list[Block], most: int) -> list[Holder]:
        """The attributes, globals and variables that hold the most."""
        heap, (nbytes, counts) = self.heap, self.weights(blocks)
        children = collections.defaultdict(list)
        for number, count in enumerate(counts):
            if count:
                children[heap.parents[number]].append(number)
        found, pending = [], children[-1].copy()
        while pending:
            number = pending.pop()
            if self._is_scope(number, children[number]):
                pending += children[number]
            else:
                found.append(number)
        # Weights and optimiser state are not narrowed down to a layer. Only other tensors are.
        loose, _ = self.weights([each for each in blocks if each.group in ("graphs", "other")])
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


def _merge(spans: list[tuple[Span, int]]) -> list[Block]:
    """Joins spans that overlap in address, as storages made from one array or buffer do."""
    blocks: list[Block] = []
    spans.sort(key=lambda each: each[0][:2])
    for span, number in spans:
        last = blocks[-1].span if blocks else None
        if last is None or last.device != span.device or span.address >= last.address + last.nbytes:
            blocks.append(Block(span, [number]))
            continue
        users = blocks[-1].users
        # The largest view gives the shape and dtype. Among equals, the first found does.
        is_better = (span.seen_bytes, -number) > (last.seen_bytes, -users[0])
        nbytes = max(last.nbytes, span.address + span.nbytes - last.address)
        blocks[-1].span = Span(
            last.device, last.address, nbytes, *(span if is_better else last)[3:]
        )
        users.append(number)
    for block in blocks:
        block.users.sort()
    return sorted(blocks, key=lambda block: (-block.span.nbytes, block.users[0]))
