"""Checks that a forked worker would behave as a new interpreter does."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.machinery
import os
import signal
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from gpud import _adapters
from gpud._system import origins
from gpud._worker import own_code

_CUDA_NOT_INITIALIZED = 3
_HANG_SECONDS = 20


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns


class Inheritance:
    """What a fork server's imports depended on, and left behind."""

    def __init__(self, exported: dict[str, str]) -> None:
        #: The environment variables that the imports set.
        self.exported = exported
        self._path = set(sys.path)
        specs = {name: vars(module).get("__spec__") for name, module in _modules()}
        files = {
            n: spec.origin for n, spec in specs.items() if getattr(spec, "has_location", False)
        }
        self._origins = {name: origin for name, origin in files.items() if "." not in name}
        # An install or removal changes its site directory's mtime. Other files are checked singly.
        sites = [entry for entry in sys.path if os.path.basename(entry) in origins.SITE_FOLDERS]
        settled = (*sites, sysconfig.get_path("stdlib"))
        loose = [
            origin
            for origin in (*files.values(), *own_code.files())
            if not origin.startswith(settled)
        ]
        self._stamps = {path: _stamp(path) for path in (sys.executable, *sites, *loose)}

    def staleness(self) -> str | None:
        changed = next((p for p, stamp in self._stamps.items() if _stamp(p) != stamp), None)
        return changed and f"{changed} has changed since the fork server started"

    def shadowing(self, path: list[str]) -> str | None:
        """Says which imported module the caller's own directories would hide, if any."""
        for entry in set(path) - self._path:
            try:
                names = {name.partition(".")[0] for name in os.listdir(entry or ".")}
            except OSError:
                continue
            for name in names & self._origins.keys():
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                if spec and spec.origin and not os.path.samefile(spec.origin, self._origins[name]):
                    return f"{spec.origin} takes the place of the fork server's {name}"
        return None


def _modules() -> Iterator[tuple[str, Any]]:
    # Anything can be put into sys.modules, and a lazy module imports when it is asked for more.
    return ((n, m) for n, m in list(sys.modules.items()) if isinstance(m, type(sys)))


@contextlib.contextmanager
def environment_reads() -> Iterator[set[str]]:
    """Collects the variables that Python code depends on. The set is complete after the block.

    A library that goes through all of them depends on none by name. It is taken to be looking for
    its own, which are recorded as a prefix, such as `FSSPEC_*`. The user's code depends on all.
    """
    names: set[str] = set()
    #: What each line of code has looked up.
    places: dict[tuple[CodeType, int], set[str]] = {}
    environ: Any = type(os.environ)
    look_up, go_through = environ.__getitem__, environ.__iter__

    def noting_name(self: Any, name: str | bytes) -> Any:
        # `items` and `values` look up each name that they pass, even in a loop that stops early.
        caller = sys._getframe(1).f_code
        if caller.co_name != "__iter__" or not caller.co_filename.endswith(_MAPPING_CODE):
            user = _user_of_environment()
            seen = places.setdefault((user.f_code, user.f_lineno), set())
            seen.add(os.fsdecode(name))
            if len(seen) >= len(self) and seen.issuperset(map(os.fsdecode, go_through(self))):
                seen.clear()
        return look_up(self, name)

    def noting_package(self: Any) -> Any:
        namespace = _user_of_environment().f_globals
        package = str(namespace.get("__name__")).partition(".")[0]
        names.add("*" if origins.is_users(namespace) else f"{package.upper()}_*")
        return go_through(self)

    environ.__getitem__, environ.__iter__ = noting_name, noting_package
    try:
        yield names
    finally:
        environ.__getitem__, environ.__iter__ = look_up, go_through
        names.update(*places.values())


def _user_of_environment() -> FrameType:
    """The nearest frame above our hook that is not part of `os.environ` itself."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.endswith(_MAPPING_CODE):
        frame = frame.f_back
    return frame


_MAPPING_CODE = (" os>", "/os.py", " _collections_abc>", "/_collections_abc.py")


def fork_hazard() -> str | None:
    """Why forks of this process cannot be workers, or None if they can."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            return "an import initialised CUDA"
    adapters = _adapters.active()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(_HANG_SECONDS)
            os.write(writer, next(filter(None, (a.fork_hazard() for a in adapters)), "-").encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        hazard = answer.read()
    os.waitpid(child, 0)
    return None if hazard == "-" else hazard or "an import left threads that a fork cannot survive"
