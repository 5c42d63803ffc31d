"""Puts the gates in place of the real functions while any repeated run is in progress."""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any

from gpud._runtime import databases
from gpud._runtime.gates import GATES, Rule
from gpud._runtime.second_run import Run, active, as_part_of, current
from gpud._system import import_hooks

#: Libraries import these for the user's code, which does not name them.
_INDIRECT = frozenset({"socket", "ssl", "sqlite3", "concurrent", "multiprocessing"})
_lock = threading.RLock()
#: The guards that stand, by owner's id and name, with what each has replaced.
_standing: dict[tuple[int, str], tuple[Any, _Guard, Any]] = {}


class _Guard:
    """Passes for the function, since `from os import remove` keeps it after the run."""

    def __init__(self, rule: Rule, original: Any) -> None:
        self._rule, self.__wrapped__ = rule, original

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        if (run := current()) is None:
            return self.__wrapped__(*given, **named)
        # A rule's own use of files is not guarded.
        return as_part_of(None, self._rule, run, self.__wrapped__, *given, **named)

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        is_method = isinstance(self.__wrapped__, types.FunctionType | types.MethodDescriptorType)
        return types.MethodType(self, owner) if is_method and owner is not None else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)


def _guard(module: str) -> None:
    with _lock:
        for parents, name, rule in _places(module) if active else ():
            owner: Any = sys.modules.get(module)
            for parent in parents:
                owner = getattr(owner, parent, None)
            original = getattr(owner, name, None)
            if original is not None and (key := (id(owner), name)) not in _standing:
                replaced = vars(owner).get(name, original)
                setattr(owner, name, guard := _Guard(rule, original))
                _standing[key] = owner, guard, replaced


@functools.cache
def _places(module: str) -> list[tuple[list[str], str, Rule]]:
    split = ((place.split("."), rule) for place, rule in GATES[module].items())
    return [(parts[:-1], parts[-1], rule) for parts, rule in split]


def put_up(expected: Iterable[str]) -> None:
    packages = {name.partition(".")[0] for name in (*expected, *databases.GATES)} | _INDIRECT
    for module in GATES:
        if module in sys.modules:
            _guard(module)
        elif module.partition(".")[0] in packages:
            import_hooks.when_imported(module, functools.partial(_guard, module), _guard)


@functools.cache
def put_up_for_good() -> None:
    """The gates of `late_work`."""
    from gpud._runtime import late_work

    for module, rules in late_work.GATES.items():
        action = functools.partial(_keep, module, rules)
        import_hooks.when_imported(module, action, _keep)


def _keep(module: str, rules: dict[str, Rule]) -> None:
    with _lock:
        for place, rule in rules.items():
            cls, _, name = place.rpartition(".")
            owner = getattr(sys.modules[module], cls, None) if cls else sys.modules[module]
            # It goes under a guard, which will be taken down.
            if standing := _standing.get(key := (id(owner), name)):
                guard = standing[1]
                guard.__wrapped__ = gate = _gate(rule, guard.__wrapped__)
                _standing[key] = owner, guard, gate
            elif hasattr(owner, name):
                setattr(owner, name, _gate(rule, getattr(owner, name)))


def _gate(rule: Rule, method: Any) -> Any:
    @functools.wraps(method)
    def gate(*given: Any, **named: Any) -> Any:
        return rule(method, *given, **named)

    return gate


def end(run: Run) -> None:
    with _lock:
        run.is_over = True
        active.remove(run)
        while _standing and not active:
            (_, name), (owner, guard, replaced) = _standing.popitem()
            if vars(owner).get(name) is guard:
                setattr(owner, name, replaced)
