"""Keeps a learner's Python on its granted GPUs, whatever it writes to CUDA_VISIBLE_DEVICES.

Scripts begin by setting that to "0", which on a shared machine is someone else's GPU. This file
also runs as any interpreter starts under `gpud run`, so it needs neither gpud nor a recent Python.
There it also lists named shared memory, whose tracker a destroy would kill with the rest.
"""

import contextlib
import os
import sys
from typing import Any

_HERE = os.path.dirname(__file__)
_VISIBLE, _ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
_NAMES = _VISIBLE, _VISIBLE.encode()
_BY_BUS = "PCI_BUS_ID"
_SHARED, _LIST = "/dev/shm", "GPUD_SHARED_MEMORY"
#: How the name of each kind's file in that folder begins.
PREFIXES = {"shared_memory": "", "semaphore": "sem."}
#: The modules whose import claims a learner's GPUs. JAX imports its own when it first computes.
GPU_LIBRARIES = (
    "cupy",
    "jax_plugins.xla_cuda12",
    "jax_plugins.xla_cuda13",
    "pycuda",
    "rmm",
    "tensorflow",
)


def confine(asked: str, grant: str, uuids: str) -> str:
    """Maps the GPUs asked for onto granted ones. Granted names stay; other numbers are indexes."""
    granted = [each for each in grant.split(",") if each]
    names = []
    for name in asked.split(",") if granted else ():
        # CUDA reads no further than a name that it cannot use, such as -1.
        if not (name.strip().isdecimal() or name.strip().startswith(("GPU-", "MIG-"))):
            break
        names.append(name.strip())
    # A launcher gives each of its ranks a part of the list that it read.
    if set(names) <= set(granted):
        return ",".join(names)
    positions = []
    for place, name in enumerate(names):
        own = [at for at, uuid in enumerate(uuids.split(",")) if uuid.startswith(name)]
        positions.append(int(name) if name.isdecimal() else own[0] if own else place)
    return ",".join(dict.fromkeys(granted[each % len(granted)] for each in positions))


def install() -> None:
    first = {name: os.environ.get(name, "") for name in ("GPUD_GRANT", "GPUD_GPUS", "PYTHONPATH")}
    environ: Any = type(os.environ)
    set_item, del_item, put, unset = (
        environ.__setitem__,
        environ.__delitem__,
        os.putenv,
        os.unsetenv,
    )

    def own(name: str) -> str:
        # A fork server's children get grants of their own, and a script may clear its variables.
        return os.environ.get(name, first[name])

    def is_fixed_order(name: Any) -> bool:
        # A grant uses nvidia-smi's numbers, which in another order would mean other GPUs.
        return name in (_ORDER, _ORDER.encode()) and own("GPUD_GRANT")[:1].isdecimal()

    def confined(name: Any, value: Any) -> Any:
        if is_fixed_order(name):
            return _BY_BUS if isinstance(value, str) else _BY_BUS.encode()
        if name in ("PYTHONPATH", b"PYTHONPATH") and _HERE in first["PYTHONPATH"]:
            folders = os.fsdecode(value).split(os.pathsep) if value else []
            text = os.pathsep.join(folders if _HERE in folders else [_HERE, *folders])
            return text if isinstance(value, str) else os.fsencode(text)
        if name not in _NAMES or not isinstance(value, (str, bytes)):
            return value
        text = confine(os.fsdecode(value), own("GPUD_GRANT"), own("GPUD_GPUS"))
        return text if isinstance(value, str) else os.fsencode(text)

    def remove(name: Any, really: Any, *owner: Any) -> None:
        if name in _NAMES:
            # Without the variable, CUDA would see every GPU.
            os.environ[_VISIBLE] = own("GPUD_GRANT")
        elif not is_fixed_order(name):
            really(*owner, name)

    def clear(self: Any) -> None:
        # Python's own `clear` loops until nothing is left, which would now be for ever.
        for name in list(self):
            del self[name]

    def putenv(name: Any, value: Any) -> None:
        put(name, confined(name, value))

    def unsetenv(name: Any) -> None:
        remove(name, unset)

    environ.__setitem__ = lambda self, name, value: set_item(self, name, confined(name, value))
    environ.__delitem__ = lambda self, name: remove(name, del_item, self)
    environ.clear = clear
    for function in putenv, unsetenv:
        # With the original's name, the replacement pickles as the original.
        function.__module__, function.__qualname__ = "os", function.__name__
        setattr(os, function.__name__, function)
    # Whoever started this process may have set the variable to other GPUs, or left it out.
    os.environ[_VISIBLE] = os.environ.get(_VISIBLE, own("GPUD_GRANT"))
    if is_fixed_order(_ORDER):
        os.environ[_ORDER] = _BY_BUS


def pass_to_children() -> None:
    """Puts this folder on PYTHONPATH. Call it before `install`, which then keeps it there."""
    rest = os.environ.get("PYTHONPATH", "")
    if _HERE not in rest.split(os.pathsep):
        os.environ["PYTHONPATH"] = _HERE + os.pathsep + rest if rest else _HERE


def note_shared(folder: str, name: str, kind: str, is_held: bool) -> None:
    """Adds an entry to the list that `wire/src/shared_memory.rs` reads, or removes it."""
    # `SharedMemory` also registers what it only opens, which is its maker's to remove.
    if kind not in PREFIXES or (is_held and not sys._getframe(2).f_locals.get("create", True)):
        return
    file = PREFIXES[kind] + name.lstrip("/")
    with contextlib.suppress(OSError):
        os.unlink(f"{folder}/{file}")
    if is_held:
        # Whoever made it must still get it, even if it has no room or has gone.
        with contextlib.suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.symlink(str(os.stat(f"{_SHARED}/{file}").st_ino), f"{folder}/{file}")


class _TrackerFinder:
    """Makes multiprocessing's tracker keep the list too, if the program comes to import it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "multiprocessing.resource_tracker":
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if not hasattr(spec and spec.loader, "exec_module"):
            return None
        execute = spec.loader.exec_module

        def execute_then_wrap(module: Any) -> None:
            execute(module)
            module.register = self._noting(module.register, True)
            module.unregister = self._noting(module.unregister, False)

        spec.loader.exec_module = execute_then_wrap
        return spec

    def _noting(self, tell_tracker: Any, is_held: bool) -> Any:
        def noting(name: str, rtype: str) -> None:
            note_shared(self._folder, name, rtype, is_held)
            tell_tracker(name, rtype)

        return noting


class _ClaimFinder:
    """Makes a child claim its learner's GPUs as the worker does, if it comes to need that."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" and name not in GPU_LIBRARIES:
            return None
        import importlib.util

        # A new list, since the import is going through the present one.
        sys.meta_path = [each for each in sys.meta_path if each is not self]
        # Another interpreter may have no gpud, or an older one.
        with contextlib.suppress(ImportError, SyntaxError):
            importlib.import_module("gpud._worker.claim").install()
        return importlib.util.find_spec(name)


if __name__ == "sitecustomize":
    if _LIST in os.environ:
        sys.meta_path.insert(0, _TrackerFinder(os.environ[_LIST]))
    if "GPUD_GRANT" in os.environ:
        install()
    if "GPUD_CLAIM" in os.environ:
        sys.meta_path.insert(0, _ClaimFinder())
    # Run the sitecustomize that this file hides. If there is none, Python ignores the ImportError.
    sys.path[:] = [each for each in sys.path if each != _HERE]
    del sys.modules[__name__]
    __import__(__name__)
