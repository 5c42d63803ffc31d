"""Keeps the code of each of the user's modules as it was imported, since files get edited."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import marshal
import os
import sys
import threading
import time
import types
import zlib
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

from gpud._system import logs, origins

_PYC_HEADER = 16


class Source(NamedTuple):
    file: str
    #: Marshalled. None if the file was edited before gpud could read it.
    code: bytes | None
    text: bytes | None
    #: The folders of a package.
    folders: list[str] | None

    def is_like(self, other: Source) -> bool:
        if self.text is not None and other.text is not None:
            return self.text == other.text
        codes = [each.code and digest(marshal.loads(each.code)) for each in (self, other)]
        return codes[0] == codes[1]


#: By module, what this process has run.
imported: dict[str, Source] = {}
#: The file and the cached bytecode of each module that was imported before gpud, if it is newer
#: than this process. Otherwise just the file.
_early: dict[str, tuple[bytes | None, bytes | None, bool]] = {}
#: What to call with each of the user's modules, once its code has run.
after_import: list[Callable[[types.ModuleType], None]] = []
#: Gives the context in which such a module's code runs.
around_import: Callable[[types.ModuleType], Any] = contextlib.nullcontext


class _Repeating(threading.local):
    #: In a worker that is importing a module after its caller: those that have run so far.
    modules: list[str] | None = None


repeating = _Repeating()


def _run_file(loader: SourceFileLoader, module: types.ModuleType) -> None:
    code: Any = loader.get_code(module.__name__)
    text = _read(loader.path)
    with around_import(module):
        exec(code, vars(module))
    logs.share_all(module)
    note(module, Source(os.path.abspath(loader.path), marshal.dumps(code), text, _folders(module)))


#: What runs one of the user's modules. A worker replaces it, to run its caller's code.
run: Callable[[SourceFileLoader, types.ModuleType], None] = _run_file


def note(module: types.ModuleType, source: Source) -> None:
    if sys.modules.get(module.__name__) is module:
        imported[module.__name__] = source
        for action in after_import:
            action(module)


class _Executor:
    """Stands for `exec_module`. Libraries get the original, so their imports have no new frame."""

    _original = staticmethod(SourceFileLoader.exec_module)

    def __get__(self, loader: Any, cls: type | None = None) -> Any:
        path = getattr(loader, "path", None)
        if not isinstance(path, str) or origins.is_library(path):
            return self._original.__get__(loader, cls)
        return functools.partial(run, loader)


def install() -> None:
    SourceFileLoader.exec_module = _Executor()  # type: ignore[method-assign,assignment]
    began = _start_of_process()
    for name, module in users_modules().items():
        file = vars(module)["__file__"]
        with contextlib.suppress(OSError):
            if os.stat(file).st_ctime < began:
                _early[name] = _read(file), None, False
                continue
        _early[name] = _read(file), _read(importlib.util.cache_from_source(file)), True


def _start_of_process() -> float:
    with contextlib.suppress(OSError, ValueError, IndexError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        # Clocks and file systems round, by up to two seconds.
        return time.time() - age - 2
    return 0


def users_modules() -> dict[str, types.ModuleType]:
    return {name: each for name, each in list(sys.modules.items()) if is_users(name, each)}


def is_users(name: str, module: object) -> bool:
    """Whether it is one of the user's Python modules, other than the script."""
    if not issubclass(type(module), types.ModuleType) or type(module).__name__ == "_LazyModule":
        return False
    own = object.__getattribute__(module, "__dict__")
    is_python = origins.is_users(own) and own["__file__"].endswith(".py")
    return bool(is_python and own is not origins.main() and own.get("__name__") == name)


def of(module: types.ModuleType) -> Source:
    name, file = module.__name__, vars(module)["__file__"]
    if name not in imported or imported[name].file != os.path.abspath(file):
        imported[name] = _recover(module, *_early.pop(name, (_read(file), None, False)))
        logs.share_all(module)
    return imported[name]


def on_disk(module: types.ModuleType) -> Source:
    return _recover(module, _read(vars(module)["__file__"]), None, False)


def _recover(module: Any, text: bytes | None, cached: bytes | None, is_doubtful: bool) -> Source:
    """The source of a module whose import was not seen: that which has its functions' code."""
    file, folders = os.path.abspath(module.__file__), _folders(module)
    found: list[tuple[types.CodeType, bytes | None]] = []
    if text is not None:
        with contextlib.suppress(SyntaxError, ValueError):
            found.append((compile(text, file, "exec", dont_inherit=True), text))
    if cached is not None and cached.startswith(importlib.util.MAGIC_NUMBER):
        with contextlib.suppress(EOFError, ValueError, TypeError):
            code = marshal.loads(cached[_PYC_HEADER:])
            if not found or digest(code) != digest(found[0][0]):
                # An import writes the cache, so one that differs from the file predates an edit.
                found.insert(len(found) if sys.dont_write_bytecode else 0, (code, None))
    # Another loader, such as pytest's, may have rewritten the code.
    is_checked = is_doubtful and type(vars(module).get("__loader__")) is SourceFileLoader
    running = {digest(each.__code__) for each in functions(module)} if is_checked else set()
    for code, its_text in found:
        if not running or running <= set(map(digest, nested(code))):
            return Source(file, marshal.dumps(code), its_text, folders)
    return Source(file, None, None, folders)


def functions(module: types.ModuleType) -> Iterator[types.FunctionType]:
    """The functions and methods that a module's own code has defined."""
    own, seen = vars(module), set()
    pending = list(own.values())
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if type(each) is types.FunctionType and each.__code__.co_filename == own["__file__"]:
            yield each
        if issubclass(type(each), type):
            pending += vars(each).values() if each.__module__ == module.__name__ else ()
        else:
            pending += wrapped_by(each)


def wrapped_by(value: Any) -> list[Any]:
    """The functions inside a property or a decorator's wrapper."""
    if issubclass(type(value), property):
        return [value.fget, value.fset, value.fdel]
    if issubclass(type(value), classmethod | staticmethod):
        return [value.__func__]
    if type(value) is functools.cached_property:
        return [value.func]
    is_wrapper = type(value) is types.FunctionType or type(value).__module__ == "functools"
    inner = getattr(value, "__dict__", {}).get("__wrapped__") if is_wrapper else None
    return [] if inner is None else [inner]


def nested(code: types.CodeType) -> list[types.CodeType]:
    found = [code]
    for each in found:
        found += (part for part in each.co_consts if type(part) is types.CodeType)
    return found


def digest(code: types.CodeType) -> int:
    """Sums up what the code does, wherever in its file it is."""
    return zlib.crc32(marshal.dumps(_essence(code), 2))


def _essence(code: Any) -> Any:
    if type(code) is frozenset:
        return sorted(map(repr, code))
    if type(code) is not types.CodeType:
        return code
    return code.co_code, code.co_names, code.co_varnames, list(map(_essence, code.co_consts))


def _folders(module: types.ModuleType) -> list[str] | None:
    folders = vars(module).get("__path__")
    return None if folders is None else list(folders)


def _read(file: str) -> bytes | None:
    try:
        return Path(file).read_bytes()
    except OSError:
        return None


def words(code: types.CodeType) -> set[str]:
    """Its names of attributes, globals and enclosing variables, and texts that could be keys."""
    texts = (each for each in code.co_consts if type(each) is str and len(each) < 100)
    return {*code.co_names, *code.co_freevars, *texts}
