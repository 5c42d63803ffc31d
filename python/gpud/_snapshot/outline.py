"""Describes a graph of objects in built-in types, and compares another process's graph with that.

It finds what has changed in modules since their import.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gpud._pickling import anatomy

#: By number, each object's label and its entries' tokens by key. Object 0 is the root. A token is a
#: plain value, a tuple of a label and its parts' tokens, or a list of one object's number.
Outline = dict[int, tuple[Any, dict[Any, Any] | None]]
Path = tuple[Any, ...]

#: Begins the key of an attribute, in an object that may also have items.
ATTRIBUTE = "."
#: The value of an entry that one side lacks.
ABSENT = object()

_OBJECTS_BETWEEN_CHECKS = 1000
_LONGEST_TEXT = 200
DEEPEST_PARTS = 12
_PARTS: dict[type, Callable[[Any], Sequence[Any]]] = {
    tuple: lambda each: each,
    types.MethodType: lambda each: (each.__func__, each.__self__),
    staticmethod: lambda each: (each.__func__,),
    classmethod: lambda each: (each.__func__,),
    property: lambda each: (each.fget, each.fset, each.fdel),
    functools.partial: lambda each: (each.func, each.args, each.keywords),
    types.MappingProxyType: gc.get_referents,
}


def name_of(cls: Any) -> str:
    return f"{getattr(cls, '__module__', None)}.{cls.__qualname__}"


def key_of(key: Any) -> Any:
    """What identifies a key in every process, or ABSENT if nothing does."""
    cls = type(key)
    if cls is str or key is None:
        return key
    if cls in anatomy.ATOMS:
        return ABSENT if anatomy.is_address(key) else (cls.__name__, repr(key))
    if cls is tuple:
        parts = tuple(map(key_of, key))
        return ABSENT if ABSENT in parts else ("tuple", *parts)
    if cls is types.FunctionType or issubclass(cls, type):
        return ABSENT if "<" in key.__qualname__ else ("definition", name_of(key))
    return ABSENT


class View:
    """Says what an outline shows of each object."""

    def fixed(self, value: Any) -> tuple[Any, Sequence[Any]] | None:
        """The label and parts of a value that cannot change. None if it has an identity."""
        cls = type(value)
        if cls in anatomy.ATOMS:
            if anatomy.is_address(value):
                return "address", ()
            if cls is str:
                value = value.encode(errors="surrogatepass")
            if cls is str or cls is bytes:
                return (cls.__name__, len(value), zlib.crc32(value)), ()
            return (value,) if cls is int else repr(value), ()
        parts = _PARTS.get(cls) if type(cls) is type else None
        return None if parts is None else (cls.__name__, parts(value))

    def part(self, value: Any, positions: Sequence[int]) -> Any:
        """What lies at these positions within a fixed value, or ABSENT."""
        for at in positions:
            parts = (self.fixed(value) or (None, ()))[1]
            value = parts[at] if at < len(parts) else ABSENT
        return value

    def label(self, obj: Any) -> Any:
        """Two objects correspond only if their labels are equal."""
        raise NotImplementedError

    def hides_state(self, obj: Any, parent: Pair) -> bool:
        """Whether two such objects may differ although their labels are equal."""
        raise NotImplementedError

    def entries(self, obj: Any) -> dict[Any, Any] | None:
        """What the object holds, by key. None if the outline does not look inside it."""
        cls = type(obj)
        if cls is types.FunctionType:
            found = {(ATTRIBUTE, name): value for name, value in obj.__dict__.items()}
            for name in ("__closure__", "__defaults__", "__kwdefaults__"):
                if value := getattr(obj, name):
                    found[ATTRIBUTE, name] = value
            return found
        if cls is types.CellType:
            try:
                return {(ATTRIBUTE, "cell_contents"): obj.cell_contents}
            except ValueError:
                return {}
        if cls is contextvars.ContextVar:
            value = obj.get(ABSENT)
            return {} if value is ABSENT else {(ATTRIBUTE, "value"): value}
        if cls is dict or cls is list:
            return self.items(obj)
        if not anatomy.is_transparent(cls):
            return None
        found = self.items(obj)
        if (dictionary := anatomy.dictionary(obj)) is not None:
            found[ATTRIBUTE, "__dict__"] = dictionary
        for name, value in anatomy.slots(obj).items() if anatomy.layout(cls).slots else ():
            found[ATTRIBUTE, name] = value
        return found

    def items(self, obj: Any) -> dict[Any, Any]:
        raise NotImplementedError


class Pair(NamedTuple):
    """One of this process's objects, which corresponds to one in an outline."""

    obj: Any
    number: int
    parent: Pair | None
    #: The key in the parent, and then the positions within fixed values.
    steps: Path

    def lineage(self) -> list[Pair]:
        """From the root's entry down to this pair."""
        found, pair = [], self
        while pair.parent is not None:
            found.append(pair)
            pair = pair.parent
        return found[::-1]


class Common(NamedTuple):
    """The objects that both processes have from their fork server, each still at its path."""

    #: By id.
    pairs: dict[int, Pair]
    #: By number. Other objects get higher numbers.
    labels: list[Any]
    #: Those whose entries may differ. An outline leaves out the rest.
    changed: list[Pair]


def in_order(pending: collections.deque[Pair]) -> Iterator[Pair]:
    """Empties a queue that may grow meanwhile."""
    # A position says less about an object than a name does, so sequences wait until last.
    sequences: collections.deque[Pair] = collections.deque()
    while pending or sequences:
        if not pending:
            yield sequences.popleft()
        elif issubclass(type((pair := pending.popleft()).obj), anatomy.SEQUENCES):
            sequences.append(pair)
        else:
            yield pair


def describe(view: View, root: dict[Any, Any], common: Common) -> Outline:
    numbers: dict[int, int] = {}
    #: A function is a variable of each module that imports it. Its token is made, and sent, once.
    functions: dict[int, Any] = {}
    objects = [(0, root), *((each.number, each.obj) for each in common.changed)]

    def token(value: Any, depth: int = 0) -> Any:
        if value is None or (type(value) is str and len(value) <= _LONGEST_TEXT):
            return value
        if (pair := common.pairs.get(key := id(value))) is not None:
            return [pair.number]
        if not depth and key in functions:
            return functions[key]
        if (number := numbers.get(key)) is None:
            if (fixed := view.fixed(value)) is not None:
                parts = fixed[1] if depth < DEEPEST_PARTS else ()
                made = (fixed[0], *[token(p, depth + 1) for p in parts]) if parts else fixed[:1]
                if not depth and type(value) is types.FunctionType:
                    functions[key] = made
                return made
            number = numbers[key] = len(common.labels) + len(numbers)
            objects.append((number, value))
        return [number]

    outline: Outline = {}
    for number, obj in objects:
        label, entries = (None, root) if obj is root else (view.label(obj), view.entries(obj))
        outline[number] = label, entries and {key: token(each) for key, each in entries.items()}
    return outline


class Comparison:
    """Walks this process's objects in step with an outline."""

    def __init__(
        self, view: View, outline: Outline, common: Common, check: Callable[[], None]
    ) -> None:
        self._view, self.outline, self._check = view, outline, check
        #: By the id of this process's object.
        self.pairs, self._first_new = common.pairs, len(common.labels)
        #: The way down to the common objects that have changed, so that each is met in its turn.
        self._below: dict[int, dict[int, Pair]] = collections.defaultdict(dict)
        for pair in common.changed:
            while pair.parent is not None and pair.number not in self._below[pair.parent.number]:
                self._below[pair.parent.number][pair.number] = pair
                pair = pair.parent
        self._taken: set[int] = set()
        #: By the id of a function, the token that it has matched.
        self._functions: dict[int, Any] = {}
        self._pending: collections.deque[Pair] = collections.deque()

    def differences(self, root: dict[Any, Any]) -> Iterator[tuple[Pair, dict[Any, Any]]]:
        """Each object that differs, with its own values for the keys at which it does."""
        self._pending.append(Pair(root, 0, None, ()))
        for pair in in_order(self._pending):
            self._pending += self._below.get(pair.number, {}).values()
            if pair.number % _OBJECTS_BETWEEN_CHECKS == 0:
                self._check()
            if (theirs := self.outline.get(pair.number, (None, None))[1]) is None:
                continue
            ours = root if pair.obj is root else self._view.entries(pair.obj) or {}
            different = {
                key: value
                for key, value in ours.items()
                if not self._matches(theirs.get(key, ABSENT), value, pair, (key,))
            }
            if different or len(ours) != len(theirs):
                yield pair, different | dict.fromkeys(theirs.keys() - ours.keys(), ABSENT)

    def _matches(self, token: Any, value: Any, parent: Pair, steps: Path) -> bool:
        if type(token) is list:
            (number,) = token
            if (known := self.pairs.get(id(value))) is not None:
                return bool(known.number == number)
            if number < self._first_new or number in self._taken or type(value) in anatomy.ATOMS:
                return False
            if self._view.label(value) != self.outline[number][0]:
                return False
            if self._view.hides_state(value, parent):
                return False
            self._taken.add(number)
            self.pairs[id(value)] = pair = Pair(value, number, parent, steps)
            self._pending.append(pair)
            return True
        if type(token) is not tuple:
            return type(token) is type(value) and bool(token == value)
        if self._functions.get(id(value)) is token:
            return True
        if (fixed := self._view.fixed(value)) is None or fixed[0] != token[0]:
            return False
        parts = fixed[1] if len(steps) <= DEEPEST_PARTS else ()
        if len(parts) != len(token) - 1:
            return False
        # Every part is looked at, so that those after a difference are paired too.
        is_same = True
        for at, part in enumerate(parts):
            is_same &= self._matches(token[at + 1], part, parent, (*steps, at))
        if is_same and type(value) is types.FunctionType:
            self._functions[id(value)] = token
        return is_same
