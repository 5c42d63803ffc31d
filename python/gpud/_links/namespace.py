"""Holds the globals of one client's functions in a worker, and knows whose value each has."""

from __future__ import annotations

import builtins
import collections
import dis
import gc
import re
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from cloudpickle.cloudpickle import _extract_code_globals

from gpud._links.link import MISSING
from gpud._links.messages import CHANGED, PUSHED
from gpud._pickling.state import state
from gpud._system import origins
from gpud._wire import greeting

_WORD, _MARKED = re.compile(r"\w+"), re.compile(r"@(\w+)")
_NAMING = ("LOAD_NAME", "STORE_NAME", "LOAD_GLOBAL", "STORE_GLOBAL")
#: The built-ins by which code can use a global whose name it computes.
LOOKUPS = frozenset({"globals", "eval", "exec"})
#: In a worker: what a client's functions get in place of each.
stand_ins: dict[str, Any] = {}


def names_in(code: types.CodeType) -> Iterator[str]:
    """Every name in this code, or in the code inside it, that could be a global's."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in _NAMING)
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from names_in(each)


def names_used(code: types.CodeType) -> Iterable[str]:
    """The globals that this code, or the code inside it, reads or assigns."""
    names: Iterable[str] = _extract_code_globals(code)  # type: ignore[no-untyped-call]
    if "query" in code.co_names or "eval" in code.co_names:
        # pandas finds `@rate` in its caller's frame.
        names = [*names, *(name for text in _texts(code) for name in _MARKED.findall(text))]
    if "globals" not in names and "eval" not in names:
        return names
    # As in `globals().get("rate")`.
    return dict.fromkeys([*names, *(word for text in _texts(code) for word in _WORD.findall(text))])


def _texts(code: types.CodeType) -> Iterator[str]:
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from _texts(each)
        yield from (
            text for text in (each if type(each) is tuple else (each,)) if type(text) is str
        )


class Namespace:
    def __init__(self, variables: dict[str, Any], process: greeting.Identity | None) -> None:
        self.variables, self.process = variables, process
        #: The value that the client has for each name. Any other variable is the learner's own.
        self.clients: dict[str, Any] = {}
        #: The names that both have bound anew.
        self.disputed: set[str] = set()

    def offer(self, name: str, value: object, how: int, is_trained: Callable[[Any], bool]) -> bool:
        """Binds a client's value, unless that would undo the learner's work. Says if it did."""
        current = self.variables.get(name, MISSING)
        is_free = how == PUSHED or current is MISSING or current is value
        if not is_free and (current is not self.clients.get(name, MISSING) or is_trained(current)):
            self.clients.pop(name, None)
            if how == CHANGED:
                self.disputed.add(name)
            return False
        self.variables[name] = value
        self.agree(name)
        return True

    def agree(self, name: str) -> None:
        """Notes that the client has the variable's present value."""
        self.clients[name] = self.variables[name]
        self.disputed.discard(name)

    def used_by(self, names: Iterable[str]) -> set[str]:
        """These names, and those that their functions use in turn."""
        found = set(names)
        pending = list(found)
        for name in pending:
            value = self.variables.get(name)
            if type(value) is types.FunctionType and value.__globals__ is self.variables:
                fresh = set(names_used(value.__code__)) - found
                found |= fresh
                pending += fresh
        return found

    def in_use(self, linked: Container[int]) -> set[str]:
        """The names that the learner's code can still come to. A function's own name is no use."""
        functions: list[Any] = [
            each
            for each in gc.get_referrers(self.variables)
            if type(each) is types.FunctionType and each.__globals__ is self.variables
        ]
        homes = {id(each): each for each in (self.variables, self.clients, origins.main())}
        bindings = collections.Counter(id(v) for home in homes.values() for v in home.values())
        # A function that only the list holds shows how many references the counting itself adds.
        functions.append(lambda: None)
        *counts, alone = map(sys.getrefcount, functions)
        return self.used_by(
            name
            for each, count in zip(functions, counts, strict=False)
            if count > alone + bindings[id(each)] + (id(each) in linked)
            for name in names_used(each.__code__)
        )


def of_client(home: bytes, process: greeting.Identity | None) -> Namespace:
    """The client that makes the learner has `__main__`, and every other a namespace of its own."""
    namespaces: dict[bytes, Namespace] = state.namespaces
    if home not in namespaces:
        is_first = not namespaces and not state.root
        for key in [key for key, each in namespaces.items() if greeting.has_exited(each.process)]:
            del namespaces[key]
        own = {"__name__": "__main__", "__builtins__": vars(builtins)}
        namespaces[home] = Namespace(origins.main() if is_first else own, process)
    return namespaces[home]


def describe_all() -> list[tuple[Any, ...]]:
    """The namespaces for a snapshot, which has the variables of `__main__` apart."""
    return [
        (
            home,
            each.process,
            None if each.variables is origins.main() else each.variables,
            [n for n, value in each.clients.items() if each.variables.get(n, MISSING) is value],
            each.disputed,
        )
        for home, each in state.namespaces.items()
        if not greeting.has_exited(each.process)
    ]


def adopt_all(described: list[tuple[Any, ...]]) -> None:
    for home, process, variables, agreed, disputed in described:
        found = state.namespaces[home] = Namespace(variables or origins.main(), process)
        found.clients = {name: found.variables[name] for name in agreed if name in found.variables}
        found.disputed = disputed
