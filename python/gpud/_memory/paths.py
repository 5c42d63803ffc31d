"""Writes the paths to an object as Python expressions, such as `learner.history[412]`."""

from __future__ import annotations

import collections
import gc
import itertools
import re
import types
from collections.abc import Container, Iterator
from typing import Any

from gpud._memory import inspection
from gpud._memory.heap import CLASS, FUNCTION, NAMESPACE, NODE, Heap
from gpud._memory.storages import loaded
from gpud._system import origins

MOST_PATHS = 16
_LONGEST = 240
_LONG_LIST = 100
#: Like NAMESPACE, for a torch module, whose children are attributes only by its `__getattr__`.
_MODULE_NAMESPACE = "\1"
_MARKS = NAMESPACE + _MODULE_NAMESPACE
_REGISTERS = ("_modules", "_parameters", "_buffers")
_NAME_AS_KEY = re.compile(r"\['(\w+)'\]")
_FRAME_OF = {
    id(types.GeneratorType): "gi_frame",
    id(types.CoroutineType): "cr_frame",
    id(types.AsyncGeneratorType): "ag_frame",
}


def _join(path: str, label: str) -> str:
    if path[-1] in _MARKS:
        path, mark = path[:-1], path[-1]
        if not (match := _NAME_AS_KEY.fullmatch(label)):
            label = f".__dict__{label}"
        elif mark == _MODULE_NAMESPACE and match[1] in _REGISTERS:
            label = NAMESPACE
        else:
            label = f"[{match[1]}]" if match[1].isdigit() else f".{match[1]}"
    path = (path + label).removeprefix(".")
    if len(path) > _LONGEST:
        return f"{path[: _LONGEST // 2]} ... {path[5 - _LONGEST // 2 :]}"
    return path


class Paths:
    """Names objects on demand, working out labels only along the paths that are asked for."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._first = dict(heap.root_names)
        self._all = {number: [name] for number, name in heap.root_names.items()}
        self._labels: dict[int, dict[int, list[Any]]] = {}
        self._lists: dict[int, tuple[str, dict[int, int]]] = {}

    def name(self, number: int) -> str:
        return self._first_path(number).rstrip(_MARKS)

    def is_namespace(self, number: int) -> bool:
        return self._first_path(number)[-1] in _MARKS

    def every(self, number: int) -> list[str]:
        """An object's paths: one through each direct holder, then the holders' other paths."""
        if number in self._heap.root_names:
            return [self.name(number)]
        if (path := self._only_path(number)) is not None:
            return [path]
        for holder in self._holders(number):
            for each in self._missing(holder, self._all):
                self._all[each] = self._extend(each)
        return self._extend(number)

    def _only_path(self, number: int) -> str | None:
        """A shortcut for the usual item of a long list, which nothing else refers to."""
        heap = self._heap
        if number in heap.other_parents:
            return None
        if (parent := heap.parents[number]) not in self._lists:
            self._lists[parent] = self._places(parent)
        path, places = self._lists[parent]
        at = places.get(id(heap.objects[number]))
        return None if at is None else f"{path}[{at}]"

    def _places(self, number: int) -> tuple[str, dict[int, int]]:
        """A long list's one path, and its items' places by id. No places if it is not so simple."""
        value = self._heap.objects[number]
        if type(value) is list and len(value) >= _LONG_LIST:
            for each in self._missing(number, self._all):
                self._all[each] = self._extend(each)
            (path, *others), items = self._all[number], value.copy()
            places = dict(zip(map(id, items), itertools.count()))
            is_plain = path[-1] not in _MARKS and len(f"{path}[{len(items)}]") <= _LONGEST
            if is_plain and not others and len(places) == len(items):
                return path, places
        return "", {}

    def _first_path(self, number: int) -> str:
        if number not in self._first:
            for each in self._missing(number, self._first):
                parent = self._heap.parents[each]
                self._first[each] = _join(self._first[parent], self._between(parent, each)[0])
        return self._first[number]

    def _missing(self, number: int, known: Container[int]) -> list[int]:
        """The object and its ancestors not in `known`, top first. Recursion could overflow."""
        chain = []
        while number not in known:
            chain.append(number)
            number = self._heap.parents[number]
        return chain[::-1]

    def _extend(self, number: int) -> list[str]:
        steps = [(p, label) for p in self._holders(number) for label in self._between(p, number)]
        direct = (_join(self._first_path(p), label) for p, label in steps)
        indirect = (_join(way, label) for p, label in steps for way in self._all.get(p, ())[1:])
        found: dict[str, None] = {}
        for path in itertools.chain(direct, indirect):
            found[path] = None
            if len(found) == MOST_PATHS:
                break
        return list(found)

    def _holders(self, number: int) -> list[int]:
        heap = self._heap
        if (others := heap.other_parents.get(number)) is None:
            return [heap.parents[number]]
        apart = (each for each in dict.fromkeys(others) if not self._is_inside(each, number))
        return [heap.parents[number], *itertools.islice(apart, MOST_PATHS)]

    def _is_inside(self, inner: int, outer: int) -> bool:
        """Whether `inner` is a part of `outer`. A reference from a part keeps nothing alive."""
        if self._heap.kinds[outer] == NODE:
            return False
        for _ in range(1000):
            if inner <= outer:
                break
            inner = self._heap.parents[inner]
        return inner == outer

    def _between(self, parent: int, child: int) -> list[str]:
        heap = self._heap
        if (labels := heap.labels.get((parent, child))) is not None:
            return labels[:MOST_PATHS]
        if parent not in self._labels:
            found = self._labels[parent] = {}
            for label, value in _references(heap.objects[parent], heap.kinds[parent]):
                if id(value) in heap.numbers:
                    found.setdefault(id(value), []).append(label)
        value = heap.objects[child]
        known = self._labels[parent].get(id(value)) or [f".<{inspection.name_of(type(value))}>"]
        return [
            each if type(each) is str else self._key(each[0], parent) for each in known[:MOST_PATHS]
        ]

    def _key(self, key: object, dictionary: int) -> str:
        """A key's label. An object, such as an optimiser's parameter, is named by its path."""
        if (text := inspection.literal(key)) is not None:
            return f"[{text}]"
        number = self._heap.numbers.get(id(key), -1)
        is_named = 0 <= number < dictionary
        return f"[{self.name(number)}]" if is_named else f"[<{inspection.name_of(type(key))}>]"


def _references(value: Any, kind: int) -> Iterator[tuple[str | tuple[object], object]]:
    """Yields (label or (key,), child). Containers are copied, as other threads may change them."""
    cls = type(value)
    if kind == CLASS:
        yield from ((NAMESPACE, each) for each in gc.get_referents(value) if type(each) is dict)
        return
    if issubclass(cls, dict):
        # Of the notebook's names for one object, the user's own come first.
        ordered = inspection.visible(value) | value if value is origins.main() else value
        for key, each in list(dict.items(ordered)):
            yield (key,), each
            yield ".<key>", key
    elif issubclass(cls, set | frozenset):
        yield from ((".<member>", each) for each in gc.get_referents(value))
    elif cls is types.CellType:
        yield from (("", each) for each in gc.get_referents(value))
    elif kind == FUNCTION:
        yield from ((f".<closure {name}>", each) for name, each in inspection.closure(value))
    elif cls is types.FrameType or id(cls) in _FRAME_OF:
        yield from _locals(value)
    else:
        yield from _items(value)
    if cls is dict or cls is list or cls is tuple:
        return
    yield from ((f".{name}", each) for name, each in inspection.fields(value))
    if attributes := inspection.attributes(value):
        module = loaded("torch.nn", "Module")
        is_module = module is not None and issubclass(cls, module)
        yield _MODULE_NAMESPACE if is_module else NAMESPACE, attributes
        # Since Python 3.11 an object can hold its attributes with no dictionary in between.
        for name, each in list(dict.items(attributes)):
            if type(name) is str:
                yield NAMESPACE if is_module and name in _REGISTERS else f".{name}", each


def _items(value: Any) -> Iterator[tuple[str, object]]:
    sequence: Any
    for sequence in (list, tuple, collections.deque):
        if issubclass(type(value), sequence):
            items = list(sequence.__iter__(value))
            yield from ((f"[{at}]", each) for at, each in enumerate(items))


def _locals(value: Any) -> Iterator[tuple[str, object]]:
    frame = value if type(value) is types.FrameType else getattr(value, _FRAME_OF[id(type(value))])
    if frame is None:
        return
    if frame is not value:
        yield "", frame
    cells = [each for each in gc.get_referents(value) if type(each) is types.CellType]
    for name, each in inspection.variables(frame).items():
        label = f".<local {name} of {frame.f_code.co_name}()>"
        yield label, each
        for cell in cells:
            if any(inside is each for inside in gc.get_referents(cell)):
                yield label, cell
