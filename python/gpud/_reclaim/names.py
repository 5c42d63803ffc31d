"""Lists the user's variables, wherever they are."""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpud._memory import inspection, watch
from gpud._system import origins

CACHE = type(functools.cache(int))


class Variable(NamedTuple):
    #: As code would write it. Empty for what gpud holds on the user's behalf.
    name: str
    #: As a sentence would.
    title: str
    value: Any


def _variables(namespace: dict[str, Any], prefix: str = "", place: str = "") -> Iterator[Variable]:
    for name, value in inspection.visible(namespace).items():
        yield Variable(f"{prefix}{name}", f"`{prefix}{name}`{place}", value)


def frames(innermost: types.FrameType | None) -> Iterator[types.FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def other_threads() -> Iterator[tuple[str, list[types.FrameType]]]:
    """The name and the frames of each."""
    names = {each.ident: each.name for each in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            yield names.get(ident, str(ident)), list(frames(frame))


def is_users(frame: types.FrameType) -> bool:
    return frame.f_globals is origins.main() or not origins.is_library(frame.f_code.co_filename)


def of_the_user() -> Iterator[Variable]:
    scopes = {id(origins.main()): ("", origins.main())}
    for name, module in list(sys.modules.items()):
        if origins.is_users(namespace := inspection.attributes(module)):
            scopes.setdefault(id(namespace), (f"{name}.", namespace))
    for stack in (frames(sys._getframe()), *(stack for _, stack in other_threads())):
        for frame in filter(is_users, stack):
            scopes.setdefault(id(frame.f_globals), ("", frame.f_globals))
            yield from _variables(
                inspection.variables(frame), place=f" in {frame.f_code.co_name}()"
            )
    for prefix, namespace in scopes.values():
        yield from _variables(namespace, prefix)
    if watch.current is not None:
        roots = watch.current.roots()
        yield from (Variable("", "the learner", each) for each in roots.learner)
        yield from (Variable("", "a proxy", each) for each in roots.lent)


def of_libraries(wanted: dict[int, Any]) -> Iterator[Variable]:
    """The globals of any module whose values are among these, by id, or are functools' caches."""
    for module_name, module in list(sys.modules.items()):
        members = list(inspection.attributes(module).items())
        found = {k: each for k, each in members if id(each) in wanted or type(each) is CACHE}
        yield from _variables(found, f"{module_name}.")


def is_users_class(value: Any) -> bool:
    """Such a class may serve as a namespace, as `class CFG` does."""
    if not issubclass(type(value), type):
        return False
    home = inspection.attributes(sys.modules.get(inspection.module_of(value)))
    return home is origins.main() or origins.is_users(home)
