"""Compares the objects that a trial has loaded with those that were saved."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from gpud import _adapters
from gpud._pickling import anatomy
from gpud._snapshot import outline
from gpud._snapshot.graph import Step

#: The number of a step, the label of its object, a token for each of its parts or None, and the
#: size of its `__dict__`.
Expected = list[tuple[int, Any, list[Any] | None, int]]

_LONGEST_TEXT = 200


def expect(steps: list[Step]) -> Expected:
    numbers = {id(step.node.obj): number for number, step in enumerate(steps)}
    nodes = {id(step.node.obj): step.node for step in steps}
    found: Expected = []
    # A container counts only if real state leads to it. Others were made by some class's own
    # pickling, which may use them up.
    pending = [each for each in nodes.values() if type(each.obj) not in anatomy.CONTAINERS]
    seen: set[int] = set()
    for node in pending:
        obj, way = node.obj, node.way
        assert way is not None
        if way.is_exact:
            parts = _parts(obj, size := len(_dictionary(obj)))
            tokens = [numbers[id(p)] if id(p) in numbers else _plain(p) for p in parts]
            found.append((numbers[id(obj)], _label(obj), tokens, size))
            for part in parts:
                is_container = type(part) in anatomy.CONTAINERS and id(part) in nodes
                if is_container and id(part) not in seen:
                    seen.add(id(part))
                    pending.append(nodes[id(part)])
        elif way.keeps_class or _adapters.summary(obj, is_exact=False) is not None:
            found.append((numbers[id(obj)], _label(obj), None, 0))
    return found


def differences(expected: Expected, objects: list[Any]) -> Iterator[tuple[int, str]]:
    """The number of each step whose object differs, and how."""
    for number, label, tokens, size in expected:
        obj = objects[number]
        if (now := _label(obj)) != label:
            yield number, f"it comes back as {now}, and not as {label}"
        elif tokens is not None and not _has_parts(obj, _parts(obj, size), tokens, objects):
            yield number, "it comes back with other contents"


def _has_parts(obj: Any, parts: list[Any], tokens: list[Any], objects: list[Any]) -> bool:
    known = {id(objects[token]) for token in tokens if type(token) is int}
    wanted = [id(objects[token]) if type(token) is int else token for token in tokens]
    found = [id(each) if id(each) in known else _plain(each) for each in parts]
    if issubclass(type(obj), set | frozenset):
        return len(found) == len(wanted) and set(found) == set(wanted)
    return found == wanted


def _label(obj: Any) -> str:
    name, summary = outline.name_of(type(obj)), _adapters.summary(obj, is_exact=False)
    # An upgrade may have moved gpud's own classes.
    return "gpud" if name.startswith("gpud.") else f"{name}{summary or ''}"


def _dictionary(obj: Any) -> Any:
    own = anatomy.dictionary(obj)
    return () if own is None else dict.items(own)


def _parts(obj: Any, size: int) -> list[Any]:
    """Later attributes are left out. They are caches, filled when an owner that loaded used it."""
    own = dict(itertools.islice(_dictionary(obj), size)) | anatomy.slots(obj)
    return [*anatomy.members(obj), *own, *own.values()]


def _plain(value: Any) -> str:
    """Describes what pickle saves by itself."""
    cls = type(value)
    if cls is str:
        return f"{len(value)} {value[:_LONGEST_TEXT]}"
    if cls is int:
        return "address" if anatomy.is_address(value) else hex(value)
    if cls is bytes or cls in anatomy.CONTAINERS:
        return f"{cls.__name__} {len(value)}"
    return repr(value) if cls in anatomy.ATOMS else "object"
