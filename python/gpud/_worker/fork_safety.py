"""Whether a forked worker would behave as a new interpreter does."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.machinery
import os
import signal
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

from gpud import _adapters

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
        # Installing or removing a package touches its site directory. Other sources are edited.
        sites = [entry for entry in sys.path if entry.endswith("-packages")]
        settled = (*sites, sysconfig.get_path("stdlib"))
        loose = [origin for origin in files.values() if not origin.startswith(settled)]
        self._stamps = {path: _stamp(path) for path in (sys.executable, *sites, *loose)}

    def staleness(self) -> str | None:
        changed = next((p for p, stamp in self._stamps.items() if _stamp(p) != stamp), None)
        return changed and f"{changed} has changed since the fork server started"

    def shadowing(self, path: list[str]) -> str | None:
        """Whether the caller's own directories hide a module that is already imported."""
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
    """Collects the names of the variables that Python code looks up."""
    names: set[str] = set()
    environ: Any = type(os.environ)
    look_up = environ.__getitem__

    def noting(self: Any, name: str | bytes) -> Any:
        caller = sys._getframe(1).f_code
        # Copying the whole environment, for a subprocess say, depends on no variable in it.
        if caller.co_name not in ("copy", "__iter__") or not caller.co_filename.endswith(
            _MAPPING_CODE
        ):
            names.add(os.fsdecode(name))
        return look_up(self, name)

    environ.__getitem__ = noting
    try:
        yield names
    finally:
        environ.__getitem__ = look_up


_MAPPING_CODE = ("os>", "os.py", "_collections_abc>", "_collections_abc.py")


def fork_hazard() -> str | None:
    """Why children of this process cannot be workers."""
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
