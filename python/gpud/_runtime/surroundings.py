"""Gives each call its own caller's directory, variables and settings, and reports what it sets."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpud._mirror import randomness, settings
from gpud._mirror.environment import current_directory
from gpud._pickling import old_names
from gpud._pickling.pickling import dumps
from gpud._runtime import cleanup, module_changes, notices
from gpud._runtime.caller import Caller
from gpud._system import grant, origins
from gpud._wire import greeting

#: These say which devices a worker has.
_OF_THE_GRANT = (b"GPUD_", b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER", b"CUDA_MPS_")
#: These make a worker one rank of a group, which its caller and its other workers are not.
_OF_A_RANK = (b"MASTER_", b"RANK", b"WORLD_SIZE", b"LOCAL_", b"NODE_RANK", b"GROUP_RANK")

#: The client whose surroundings the worker is in: its token, and its process.
_current: tuple[bytes | None, greeting.Identity | None] | None = None
#: By token: the process of each other client, and the surroundings that it has left.
_left: dict[bytes | None, tuple[greeting.Identity | None, dict[str, Any]]] = {}
#: The directory and the libraries' settings, as the client last knew them.
_cwd: str | None = None
_agreed: dict[str, dict[str, Any] | None] = {}
#: The variables that the user's code has written during this call, with their earlier values.
_written: dict[bytes, bytes | None] = {}
#: The variables that clients have set since the worker began.
_told: set[bytes] = set()
#: For each import that is being repeated, the settings and random states to put back.
_kept: list[tuple[dict[str, dict[str, Any]], dict[str, Any]]] = []
_is_settled = False


def enter(caller: Caller) -> None:
    """Call it before each call."""
    global _current, _is_settled
    if _is_settled and _current is not None and _current[0] == caller.token:
        return
    _install()
    if _current is not None and _current[0] != caller.token:
        for token in [t for t, (process, _) in _left.items() if greeting.has_exited(process)]:
            del _left[token]
        _left[_current[0]] = _current[1], _read()
        _agreed.clear()
        if caller.token in _left:
            _write(_left.pop(caller.token)[1])
    _current, _is_settled = (caller.token, caller.process), True
    note_directory()
    for module in list(_agreed):
        note_settings(module)


def _read() -> dict[str, Any]:
    found: dict[str, bytes] = {}
    for module in _agreed.keys() & settings.libraries():
        with contextlib.suppress(Exception):
            found[module] = dumps(settings.libraries()[module].settings())
    env = {name: os.environb.get(name) for name in _told}
    return {"cwd": current_directory(), "env": env, "path": list(sys.path), "settings": found}


def _write(left: dict[str, Any]) -> None:
    first = grant.first_environment
    _set_variables({name: first.get(name) for name in _told} | left["env"])
    sys.path[:] = left["path"]
    for module, pickled in left["settings"].items():
        settings.apply(module, old_names.loads(pickled))
        _agreed[module] = None
    if left["cwd"] is not None:
        os.chdir(left["cwd"])


def adopt(cwd: str | None, env: dict[bytes, bytes], path: list[str]) -> None:
    """Takes those of a client that has attached. What the learner has set for itself stays."""
    names = grant.first_environment.keys() | _told | env.keys()
    changed = {name: env.get(name) for name in names if env.get(name) != os.environb.get(name)}
    _set_variables(changed)
    note_variables(changed)
    # The learner keeps its own libraries, and can still import the rest of its project.
    own = [each for each in path if not origins.is_library(each)]
    sys.path[:] = dict.fromkeys([*own, *sys.path])
    if cwd is not None:
        os.chdir(cwd)
    note_directory()


def _set_variables(values: dict[bytes, bytes | None]) -> None:
    added = grant.first_environment.get(b"GPUD_ADDED", b"").split()
    for name, value in values.items():
        if name and not name.startswith(_OF_THE_GRANT) and (value is not None or name not in added):
            set_variable(name, value)


def set_variable(name: bytes, value: bytes | None) -> None:
    if value is not None:
        os.environb[name] = value
    elif name == b"PYTHONPATH":
        # This leaves the folder that keeps children to the grant, and lists their shared memory.
        os.environb[name] = b""
    else:
        os.environb.pop(name, None)


def note_variables(names: Iterable[bytes]) -> None:
    _told.update(names)


def note_directory() -> None:
    global _cwd
    _cwd = current_directory()


def note_settings(module: str) -> None:
    """Call it when a library has been given the caller's settings."""
    if (library := settings.libraries().get(module)) is not None:
        _agreed[module] = now = library.settings()
        for kept, _ in _kept:
            kept[module] = now


def note_random_state(module: str) -> None:
    for _, states in _kept:
        states[module] = randomness.generators()[module].get()


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """Takes back what the block does to the directory, variables, settings and random states."""
    cwd, written = current_directory(), dict(_written)
    before = {module: each.settings() for module, each in settings.libraries().items()}
    states = {module: each.get() for module, each in randomness.generators().items()}
    _kept.append(kept := (before, states))
    _written.clear()
    try:
        yield
    finally:
        _kept[:] = [each for each in _kept if each is not kept]
        _set_variables(dict(_written))
        _written.clear()
        _written.update(written)
        for module, values in before.items():
            if changed := settings.difference(values, settings.libraries()[module].settings()):
                settings.apply(module, changed)
        for module, state in states.items():
            if (generator := randomness.generators()[module]).get() != state:
                generator.set(state)
        if cwd is not None and cwd != current_directory():
            os.chdir(cwd)


@functools.cache
def _install() -> None:
    cleanup.after_call.extend((_report, module_changes.report))
    # A restore has just given the modules their state, which the client has too.
    module_changes.start_afresh()
    environ: Any = type(os.environ)
    for method in "__setitem__", "__delitem__":
        setattr(environ, method, _noting(getattr(environ, method)))


def _noting(write: Callable[..., None]) -> Callable[..., None]:
    """What a library sets, it sets for its own process, as Lightning does for a rank."""

    def noting(self: Any, name: Any, *value: Any) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        is_users = frame.f_globals is origins.main() or origins.is_users(frame.f_globals)
        if is_users and isinstance(name, str | bytes):
            _written.setdefault(os.fsencode(name), os.environb.get(os.fsencode(name)))
        write(self, name, *value)

    return noting


def _report() -> None:
    global _cwd
    found: dict[str, Any] = {}
    if (cwd := current_directory()) != _cwd and cwd is not None:
        found["cwd"] = _cwd = cwd
    while _written:
        name, before = _written.popitem()
        value, is_own = os.environb.get(name), name.startswith((*_OF_THE_GRANT, *_OF_A_RANK))
        if value != before and not is_own and name != b"PYTHONPATH":
            found.setdefault("env", {})[name] = value
    for module, library in settings.libraries().items() if _agreed else ():
        if (agreed := _agreed.get(module)) is not None and (
            now := library.settings()
        ) is not agreed:
            _agreed[module], staying = now, settings.STAYING.get(module, ())
            changed = settings.difference(now, agreed)
            if changed := {key: each for key, each in changed.items() if key not in staying}:
                found.setdefault("settings", {})[module] = changed
    if found:
        notices.send("settings", found)


def save() -> dict[str, Any]:
    """For a snapshot, in built-in types."""
    return {"current": _current, "left": _left, "told": _told, "agreed": list(_agreed)}


def restore(saved: dict[str, Any]) -> None:
    global _current
    _current = saved["current"]
    _left.update(saved["left"])
    _told.update(saved["told"])
    _agreed.update(dict.fromkeys(saved["agreed"]))
