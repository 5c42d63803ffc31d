"""Keeps code that runs a second time, such as a module's top level, from changing existing files.

The first run has had its effects, and what is in those files now is the work of the program. So
the second may make files that are missing. It writes the others to drafts, which it reads back,
and neither removes nor renames them. What it leaves open then leads to the real files.

The guards stand at the calls by which Python reaches the kernel, and only during the run. Whatever
goes round them, such as native code, is stopped by a tracer, and the import is refused. An audit
hook slows every `id()` for good, so it is added only where the system forbids tracing.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpud._runtime.drafts import Drafts
from gpud._runtime.tracing import Tracing
from gpud._system import import_hooks, origins, sources, tracer
from gpud._system.errors import TransferError

#: A file that is opened to be updated is copied up to this size. A larger one is usually a data
#: set that is only read, as by `np.memmap` in its default mode.
_COPIED_BYTES = 64 << 20
_HINT = 'move that line into a function, or under `if __name__ == "__main__":`'


class _Run:
    def __init__(self) -> None:
        #: The paths that it has made itself, and may do as it likes with.
        self.made: set[str] = set()
        self.pid, self.drafts = os.getpid(), Drafts(self.made)
        self.tracing: Tracing | None = None
        #: The commands, statements and calls that were kept from changing files.
        self.hindered: list[str] = []
        self.is_over = False

    def spares(self, path: str) -> bool:
        if not os.path.lexists(path):
            self.made.add(path)
            return False
        if _is_disposable(path):
            return False
        while path not in self.made and path != os.sep:
            path = os.path.dirname(path)
        return path == os.sep

    def refuse(self, path: str) -> TransferError:
        self.hindered.append(f"opening {path}")
        return _refusal(f"would empty {path}")

    def place(self, name: Any, flags: int, folder: int | None = None) -> Any:
        """What to open in place of `name`."""
        is_read = not flags & (os.O_ACCMODE | os.O_TRUNC)
        if not isinstance(name, str | bytes | os.PathLike) or (is_read and not self.drafts.paths):
            return name
        path = os.path.realpath(_entry(name, folder))
        if is_read or path in self.drafts.paths:
            return self.drafts.paths.get(path, name)
        if not self.spares(path) or not os.path.isfile(path):
            return name
        is_copy = not flags & os.O_TRUNC and os.path.getsize(path) <= _COPIED_BYTES
        is_drafted = is_copy or flags & (os.O_TRUNC | os.O_APPEND)
        return self.drafts.of(path, is_copy) if is_drafted else name


def _entry(name: Any, folder: int | None = None) -> str:
    """The full path of a folder's entry, which may be a link."""
    base = "" if folder is None else f"/proc/self/fd/{folder}"
    parent, last = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _is_disposable(path: str) -> bool:
    """Libraries need their locks and caches to be real."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    is_cache = path.startswith(os.path.join(cache, "")) or origins.is_library(path)
    is_kernels = path.startswith(("/proc/", "/sys/"))
    return is_kernels or ((is_cache or tracer.is_lock(path)) and not _is_users_call())


def _frames() -> Iterator[dict[str, Any]]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_globals


def _is_users_call() -> bool:
    """Whether the user's code has asked for this, with only the standard library in between."""
    for each in _frames():
        package = str(each.get("__name__")).partition(".")[0]
        if origins.is_users(each):
            return True
        if package not in sys.stdlib_module_names and package != "gpud":
            break
    return False


def _refusal(what: str, module: object = None) -> TransferError:
    users = (each["__file__"] for each in _frames() if origins.is_users(each))
    return TransferError(f"importing {module or next(users, 'a module')} again {what}", _HINT)


def _flags(mode: str) -> int:
    if "w" in mode or "x" in mode:
        return os.O_WRONLY | os.O_TRUNC
    return os.O_WRONLY | os.O_APPEND if "a" in mode else os.O_RDWR * ("+" in mode)


def _open(run: _Run, call: Any, file: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
    if named.get("opener"):
        # The opener may ignore the name, so it is guarded itself.
        named["opener"] = functools.partial(_as_part_of, run, named["opener"])
        return call(file, mode, *rest, **named)
    place = run.place(file, _flags(mode))
    # A library that asks for a new file must learn that there is one.
    if place is file or ("x" in mode and not _is_users_call()):
        return call(file, mode, *rest, **named)
    opened = call(place, mode.replace("x", "w"), *rest, **named)
    run.drafts.opened.append((weakref.ref(opened), os.fspath(file)))
    return opened


def _numpy_open(run: _Run, call: Any, path: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
    return call(run.place(path, _flags(mode)), mode, *rest, **named)


def _os_open(run: _Run, call: Any, path: Any, flags: int, *rest: Any, **named: Any) -> Any:
    if flags & os.O_EXCL:
        # It can only make a file.
        run.spares(_entry(path, named.get("dir_fd")))
        return call(path, flags, *rest, **named)
    return call(run.place(path, flags, named.get("dir_fd")), flags, *rest, **named)


def _truncate(run: _Run, call: Any, path: Any, length: int) -> Any:
    return call(run.place(path, os.O_WRONLY | os.O_APPEND), length)


def _remove(run: _Run, call: Any, path: Any, *, dir_fd: int | None = None) -> Any:
    return None if run.spares(_entry(path, dir_fd)) else call(path, dir_fd=dir_fd)


def _rename(run: _Run, call: Any, src: Any, dst: Any, **named: Any) -> Any:
    old, new = _entry(src, named.get("src_dir_fd")), _entry(dst, named.get("dst_dir_fd"))
    if run.spares(old):
        return None
    if not run.spares(new):
        return call(src, dst, **named)
    # It was written under another name, to replace the file in one step.
    if os.path.isfile(new) and os.path.isfile(old) and not os.path.islink(old):
        run.drafts.paths[os.path.realpath(new)] = run.drafts.of(old, is_copy=True)
        del run.drafts.paths[old]
    return None if os.path.isdir(old) and not os.path.islink(old) else os.remove(old)


def _mkdir(run: _Run, call: Any, path: Any, *rest: Any, **named: Any) -> Any:
    is_there = run.spares(_entry(path, named.get("dir_fd")))
    return None if is_there and _is_users_call() else call(path, *rest, **named)


def _link(run: _Run, call: Any, src: Any, dst: Any, *rest: Any, **named: Any) -> Any:
    is_there = run.spares(_entry(dst, named.get("dir_fd", named.get("dst_dir_fd"))))
    return None if is_there and _is_users_call() else call(src, dst, *rest, **named)


def _thread(run: _Run, call: Any, thread: threading.Thread) -> Any:
    _runs[thread] = run
    return call(thread)


def _command(at: int, run: _Run, call: Any, /, *given: Any, **named: Any) -> Any:
    if not _is_users_call():
        return call(*given, **named)
    from gpud._system import confining

    run.hindered += map(repr, given[at : at + 1])
    return confining.run(functools.partial(_untraced, run, call, *given, **named))


def _untraced(run: _Run, call: Any, /, *given: Any, **named: Any) -> Any:
    with run.tracing.following(False) if run.tracing else contextlib.nullcontext():
        return call(*given, **named)


def _import(run: _Run, call: Any, /, *given: Any) -> Any:
    """A library's import makes thousands of system calls, and tracing slows each."""
    return _untraced(run, _as_part_of, run, call, *given)


def _saver(at: int, keyword: str, run: _Run, call: Any, /, *given: Any, **named: Any) -> Any:
    """For a function that writes a whole file from native code."""
    flags, arguments = os.O_WRONLY | os.O_TRUNC, list(given)
    if keyword in named:
        named[keyword] = run.place(named[keyword], flags)
    elif at < len(given):
        arguments[at] = run.place(given[at], flags)
    return call(*arguments, **named)


def _hdf5(run: _Run, call: Any, name: Any, mode: str, *rest: Any, **named: Any) -> Any:
    # It keeps the file's layout in memory, so it could not go on in the real file.
    if mode == "w" and run.spares(path := _entry(name)):
        raise run.refuse(path)
    return call(name, mode, *rest, **named)


def _database(run: _Run, call: Any, database: Any, *rest: Any, **named: Any) -> Any:
    import sqlite3

    is_spared = run.spares(path := _entry(database)) and os.path.isfile(path) and _is_users_call()
    connection = call(database, *rest, **named)
    losses = sqlite3.SQLITE_DELETE, sqlite3.SQLITE_DROP_TABLE, sqlite3.SQLITE_UPDATE

    def authorise(action: int, table: str | None, *_: object) -> int:
        if run.is_over or action not in losses or str(table).startswith("sqlite_"):
            return sqlite3.SQLITE_OK
        run.hindered.append(f"a statement on the table {table} of {path}")
        return sqlite3.SQLITE_DENY

    if is_spared:
        connection.set_authorizer(authorise)
    return connection


_Rule = Callable[..., Any]
#: By module: the functions that reach the kernel, or that hand a path to native code.
_GATES: dict[str, dict[str, _Rule]] = {
    "builtins": {"open": _open},
    "io": {"open": _open},
    # These three have their own reference to `open`.
    "numpy": {"lib._datasource.open": _numpy_open},
    "tarfile": {"bltn_open": _open},
    "bz2": {"_builtin_open": _open},
    "os": {
        "open": _os_open,
        "truncate": _truncate,
        "mkdir": _mkdir,
        "system": functools.partial(_command, 0),
        **dict.fromkeys(("remove", "unlink", "rmdir"), _remove),
        **dict.fromkeys(("rename", "replace"), _rename),
        **dict.fromkeys(("link", "symlink"), _link),
    },
    # Only Python 3.10 has these.
    "pathlib": {
        "_normal_accessor.open": _open,
        "_normal_accessor.mkdir": _mkdir,
        "_normal_accessor.symlink": _link,
        **dict.fromkeys(("_normal_accessor.unlink", "_normal_accessor.rmdir"), _remove),
        **dict.fromkeys(("_normal_accessor.rename", "_normal_accessor.replace"), _rename),
    },
    "_frozen_importlib": {"_find_and_load": _import},
    "threading": {"Thread.start": _thread},
    "subprocess": {"Popen._execute_child": functools.partial(_command, 1)},
    "sqlite3": {"connect": _database},
    "torch": {
        "serialization._open_zipfile_writer": functools.partial(_saver, 0, "name_or_buffer"),
        "jit.RecursiveScriptModule.save": functools.partial(_saver, 1, "f"),
    },
    "safetensors.torch": {"serialize_file": functools.partial(_saver, 1, "filename")},
    "safetensors.numpy": {"serialize_file": functools.partial(_saver, 1, "filename")},
    "pyarrow.parquet": {"ParquetWriter.__init__": functools.partial(_saver, 1, "where")},
    "pandas": {"DataFrame.to_parquet": functools.partial(_saver, 1, "path")},
    "cv2": {"imwrite": functools.partial(_saver, 0, "filename")},
    "h5py": {"_hl.files.make_fid": _hdf5},
}
_runs: weakref.WeakKeyDictionary[threading.Thread, _Run | None] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
#: The runs in progress, and the guards that stand meanwhile, by owner's id and name.
_active: list[_Run] = []
_standing: dict[tuple[int, str], tuple[Any, _Guard]] = {}


def _current() -> _Run | None:
    run = _runs.get(threading.current_thread()) if _active else None
    return run if run and not run.is_over and run.pid == os.getpid() else None


def _as_part_of(run: _Run | None, call: Any, /, *given: Any, **named: Any) -> Any:
    thread = threading.current_thread()
    before, _runs[thread] = _runs.get(thread), run
    try:
        return call(*given, **named)
    finally:
        _runs[thread] = before


class _Guard:
    """Passes for the function, since `from os import remove` keeps it after the run."""

    def __init__(self, rule: _Rule, original: Any) -> None:
        self._rule, self.__wrapped__ = rule, original

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        if (run := _current()) is None:
            return self.__wrapped__(*given, **named)
        # A rule's own use of files is not guarded.
        return _as_part_of(None, self._rule, run, self.__wrapped__, *given, **named)

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        is_method = owner is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, owner) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)


@functools.cache
def _watch() -> None:
    """From now on, refuses to empty a file through `io.FileIO` or an earlier copy of `open`."""

    def audit(event: str, given: tuple[Any, ...]) -> None:
        if event == "open" and (run := _current()) and given[2] & os.O_TRUNC:
            path = "" if isinstance(given[0], int) else os.path.realpath(os.fsdecode(given[0]))
            if os.path.isfile(path) and run.spares(path) and path not in run.drafts.paths.values():
                raise run.refuse(path)

    sys.addaudithook(audit)


def _guard(module: str) -> None:
    with _lock:
        for parents, name, rule in _places(module) if _active else ():
            owner: Any = sys.modules.get(module)
            for parent in parents:
                owner = getattr(owner, parent, None)
            original = getattr(owner, name, None)
            if original is not None and (key := (id(owner), name)) not in _standing:
                setattr(owner, name, guard := _Guard(rule, original))
                _standing[key] = owner, guard


@functools.cache
def _places(module: str) -> list[tuple[list[str], str, _Rule]]:
    split = ((place.split("."), rule) for place, rule in _GATES[module].items())
    return [(parts[:-1], parts[-1], rule) for parts, rule in split]


def _guard_all(expected: Iterable[str]) -> None:
    packages = {name.partition(".")[0] for name in expected}
    for module in _GATES:
        if module in sys.modules:
            _guard(module)
        elif module.partition(".")[0] in packages:
            import_hooks.when_imported(module, functools.partial(_guard, module), _guard)


def _end(run: _Run) -> None:
    with _lock:
        run.is_over = True
        _active.remove(run)
        while _standing and not _active:
            (_, name), (owner, guard) = _standing.popitem()
            if vars(owner).get(name) is guard:
                setattr(owner, name, guard.__wrapped__)


@contextlib.contextmanager
def existing_files(
    expected: Iterable[str] = _GATES, module: str | None = None, is_trial: bool = False
) -> Iterator[list[str]]:
    """Yields what has been hindered. `expected` names the libraries that may be imported.

    What a trial leaves open never leads to the real files.
    """
    if (run := _current()) is not None:
        _guard_all(expected)
        yield run.hindered
        return
    _active.append(run := _Run())
    _runs[threading.current_thread()] = run
    try:
        try:
            _guard_all(expected)
            yield run.hindered
        except Exception as error:
            if not run.hindered or isinstance(error, TransferError):
                raise
            what = f"raised {error!r}, after {run.hindered[-1]} was kept from changing files"
            raise _refusal(what, module) from error
        finally:
            _end(run)
            if run.tracing:
                run.tracing.end()
            failed = (
                [] if is_trial else run.drafts.attach(run.tracing.mapped if run.tracing else {})
            )
        if failed:
            raise _refusal(f"would remake {failed[0]}, which has since shrunk or gone", module)
    finally:
        run.drafts.discard()


@contextlib.contextmanager
def files(code: types.CodeType) -> Iterator[None]:
    """Runs around a module's code."""
    names = {name for each in sources.nested(code) for name in each.co_names}
    with existing_files(names, code.co_filename):
        run: Any = _current()
        with _traced(run, code.co_filename) if _calls(code) else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def _traced(run: _Run, module: str) -> Iterator[None]:
    run.tracing = run.tracing or _as_part_of(None, Tracing, run.made)
    if not run.tracing.is_on:
        _watch()
    try:
        with run.tracing.following(True):
            yield
    finally:
        for how, path in run.tracing.stopped():
            run.hindered.append(f"a change to {path}")
            # A library may hide the failure, and go on without its file.
            if how == tracer.WRITTEN:
                raise _refusal(f"would change {path}", module)


def _calls(code: types.CodeType) -> bool:
    """Whether it calls anything as it runs, other than to make a class or when run as a script."""
    steps, count, end = list(dis.get_instructions(code)), 0, 0
    for at, step in enumerate(steps):
        if step.argval == "__main__" and _is_test_for_script(steps[at - 1 : at + 4]):
            end = next(each.argval for each in steps[at:] if "JUMP" in each.opname)
        elif step.offset >= end:
            is_call = step.opname.startswith("CALL") and "INTRINSIC" not in step.opname
            count += is_call - (step.opname == "LOAD_BUILD_CLASS")
    bodies = (each for each in code.co_consts if type(each) is types.CodeType)
    return count > 0 or any(_calls(e) for e in bodies if not e.co_flags & inspect.CO_NEWLOCALS)


def _is_test_for_script(steps: list[dis.Instruction]) -> bool:
    is_test = [each.argval for each in steps[:3]] == ["__name__", "__main__", "=="]
    return is_test and any(each.opname.endswith("IF_FALSE") for each in steps[3:])
