"""Lists the user's variables, wherever they are."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from gpud._memory import inspection, watch
from gpud._system import origins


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


def of_the_user() -> Iterator[tuple[str, Any]]:
    """Each variable, as a sentence would name it, and its value."""
    scopes = {id(origins.main()): ("", origins.main())}
    for name, module in list(sys.modules.items()):
        if origins.is_users(namespace := inspection.attributes(module)):
            scopes.setdefault(id(namespace), (f"{name}.", namespace))
    for stack in (frames(sys._getframe()), *(stack for _, stack in other_threads())):
        for frame in filter(is_users, stack):
            scopes.setdefault(id(frame.f_globals), ("", frame.f_globals))
            for name, value in inspection.visible(inspection.variables(frame)).items():
                yield f"`{name}` in {frame.f_code.co_name}()", value
    for prefix, namespace in scopes.values():
        yield from (
            (f"`{prefix}{name}`", value) for name, value in inspection.visible(namespace).items()
        )
    if watch.current is not None:
        roots = watch.current.roots()
        yield from (("the learner", each) for each in roots.learner)
        yield from (("a proxy", each) for each in roots.lent)


def of_libraries(wanted: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """The globals of any module whose values are among these, by id."""
    for module_name, module in list(sys.modules.items()):
        namespace = inspection.attributes(module)
        found = {name: value for name, value in list(namespace.items()) if id(value) in wanted}
        yield from (
            (f"`{module_name}.{name}`", value) for name, value in inspection.visible(found).items()
        )


def is_users_class(value: Any) -> bool:
    """Such a class may serve as a namespace, as `class CFG` does."""
    if not issubclass(type(value), type):
        return False
    home = inspection.attributes(sys.modules.get(inspection.module_of(value)))
    return home is origins.main() or origins.is_users(home)
