"""Says what each function that reaches files or servers does during a repeated run."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from gpud._runtime import databases, exit_duties, hand_offs, late_threads, requests
from gpud._runtime.second_run import (
    Run,
    as_part_of,
    current,
    entry,
    frames,
    is_users_call,
    runs,
)


def _flags(mode: str) -> int:
    if "w" in mode or "x" in mode:
        return os.O_WRONLY | os.O_TRUNC
    return os.O_WRONLY | os.O_APPEND if "a" in mode else os.O_RDWR * ("+" in mode)


def _open(run: Run, call: Any, file: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
    if named.get("opener"):
        # The opener may ignore the name, so it is guarded itself.
        named["opener"] = functools.partial(as_part_of, run, named["opener"])
        return call(file, mode, *rest, **named)
    place = run.place(file, _flags(mode))
    # A library that asks for a new file must learn that there is one.
    if place is file or ("x" in mode and not is_users_call()):
        return call(file, mode, *rest, **named)
    opened = call(place, mode.replace("x", "w"), *rest, **named)
    run.drafts.opened.append((weakref.ref(opened), os.fspath(file)))
    return opened


def _numpy_open(run: Run, call: Any, path: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
    return call(run.place(path, _flags(mode)), mode, *rest, **named)


def _os_open(run: Run, call: Any, path: Any, flags: int, *rest: Any, **named: Any) -> Any:
    if flags & os.O_EXCL:
        # It can only make a file.
        run.spares(entry(path, named.get("dir_fd")))
        return call(path, flags, *rest, **named)
    return call(run.place(path, flags, named.get("dir_fd")), flags, *rest, **named)


def _truncate(run: Run, call: Any, path: Any, length: int) -> Any:
    return call(run.place(path, os.O_WRONLY | os.O_APPEND), length)


def _remove(run: Run, call: Any, path: Any, *, dir_fd: int | None = None) -> Any:
    return None if run.spares(entry(path, dir_fd)) else call(path, dir_fd=dir_fd)


def _rename(run: Run, call: Any, src: Any, dst: Any, **named: Any) -> Any:
    old, new = entry(src, named.get("src_dir_fd")), entry(dst, named.get("dst_dir_fd"))
    if run.spares(old):
        return None
    if not run.spares(new):
        return call(src, dst, **named)
    # It was written under another name, to replace the file in one step.
    if os.path.isfile(new) and os.path.isfile(old) and not os.path.islink(old):
        run.drafts.paths[os.path.realpath(new)] = run.drafts.of(old, is_copy=True)
        del run.drafts.paths[old]
    return None if os.path.isdir(old) and not os.path.islink(old) else os.remove(old)


def _mkdir(run: Run, call: Any, path: Any, *rest: Any, **named: Any) -> Any:
    is_there = run.spares(entry(path, named.get("dir_fd")))
    return None if is_there and is_users_call() else call(path, *rest, **named)


def _link(run: Run, call: Any, src: Any, dst: Any, *rest: Any, **named: Any) -> Any:
    is_there = run.spares(entry(dst, named.get("dir_fd", named.get("dst_dir_fd"))))
    return None if is_there and is_users_call() else call(src, dst, *rest, **named)


def _thread(run: Run, call: Any, thread: threading.Thread) -> Any:
    runs[thread] = run
    # One that no tracer has from its start counts as older, and may be given no work.
    if run.tracing or run.module is None:
        run.threads.add(thread)
    # A library may start one as it is imported, and be given a job afterwards.
    if run.module is not None and run.tracing and not thread.name.startswith("gpud"):
        from gpud._runtime import guards, late_counting

        guards.put_up_for_good()
        late_threads.members[thread] = member = late_threads.Member(run.module)
        late_counting.watch(thread, member)
        # A pool of processes has threads for its housekeeping.
        modules = (str(each.f_globals.get("__name__")) for each in frames())
        starter = next((each for each in modules if not each.startswith("gpud.")), "")
        is_housekeeping = starter.startswith(("multiprocessing.", "concurrent.futures.process"))
        is_users = run.tracing.follows() and is_users_call() and not is_housekeeping
        run.leftovers.started.threads[thread] = is_users
    return call(thread)


def _task(run: Run, call: Any, pool: Any, task: Any, /, *given: Any, **named: Any) -> Any:
    """The pool's threads may be older than the run, and those are not followed."""
    if any(runs.get(each) is not run for each in list(pool._threads)) and not pool._shutdown:
        pool = run.leftovers.twin_of(pool)
    if run.module is not None:
        from gpud._runtime import guards

        guards.put_up_for_good()
    return as_part_of(run, call, pool, task, *given, **named)


def _process(run: Run, call: Any, process: Any) -> None:
    as_part_of(run, call, process)
    if is_users_call():
        run.leftovers.processes.append(process.pid)


def _os_write(run: Run, call: Any, fd: int, data: Any) -> Any:
    hand_offs.check_write(run, fd)
    return call(fd, data)


def _command(at: int, run: Run, call: Any, /, *given: Any, **named: Any) -> Any:
    if not is_users_call():
        run.has_librarys_command |= run.tracing is not None and run.tracing.follows()
        return call(*given, **named)
    run.hindered += map(repr, given[at : at + 1])
    with run.traced().following(True), run.leftovers.commanding():
        status = call(*given, **named)
    run.commands.note(given[0] if at else status, frames())
    return status


def _untraced(run: Run, call: Any, /, *given: Any, **named: Any) -> Any:
    with run.tracing.following(False) if run.tracing else contextlib.nullcontext():
        return as_part_of(run, call, *given, **named)


def _import(run: Run, call: Any, /, *given: Any) -> Any:
    """A library's import makes thousands of calls, and following them slows each."""
    with hand_offs.unwatched():
        return _untraced(run, call, *given)


def _memmap(run: Run, call: Any, /, *given: Any, **named: Any) -> Any:
    """The listener cannot make a mapping private, as the tracer does."""
    if run.tracing is None or not run.tracing.is_listening:
        return as_part_of(run, call, *given, **named)
    mapped = _untraced(run, call, *given, **named)
    run.drafts.cover_mappings(run.spares, is_anew=True)
    return mapped


def _saver(at: int, keyword: str, run: Run, call: Any, /, *given: Any, **named: Any) -> Any:
    """For a function that writes a whole file from native code."""
    flags, arguments = os.O_WRONLY | os.O_TRUNC, list(given)
    if keyword in named:
        named[keyword] = run.place(named[keyword], flags)
    elif at < len(given):
        arguments[at] = run.place(given[at], flags)
    return call(*arguments, **named)


def _hdf5(run: Run, call: Any, name: Any, mode: str, *rest: Any, **named: Any) -> Any:
    # It keeps the file's layout in memory, so it could not go on in the real file.
    if mode == "w" and run.spares(path := entry(name)):
        raise run.refuse(path)
    return call(name, mode, *rest, **named)


def _database(run: Run, call: Any, database: Any, *rest: Any, **named: Any) -> Any:
    import sqlite3

    is_spared = run.spares(path := entry(database)) and os.path.isfile(path)
    connection = call(database, *rest, **named)
    losses = sqlite3.SQLITE_DELETE, sqlite3.SQLITE_DROP_TABLE, sqlite3.SQLITE_UPDATE

    def authorise(action: int, table: str | None, *_: object) -> int:
        """It stays, since a later import may use this module's connection."""
        # The tracer judges the rest, since it can tell a statement that finds nothing to change.
        if (now := current()) is None or action not in losses or str(table).startswith("sqlite_"):
            return sqlite3.SQLITE_OK
        now.hindered.append(f"a statement on the table {table} of {path}")
        return sqlite3.SQLITE_DENY

    if is_spared and is_users_call():
        connection.set_authorizer(authorise)
    return connection


Rule = Callable[..., Any]
#: By module: the functions that reach the kernel, or that hand a path to native code.
GATES: dict[str, dict[str, Rule]] = {
    "builtins": {"open": _open},
    "io": {"open": _open},
    # These three have their own reference to `open`.
    "numpy": {"lib._datasource.open": _numpy_open, "memmap.__new__": _memmap},
    "tarfile": {"bltn_open": _open},
    "bz2": {"_builtin_open": _open},
    "os": {
        "open": _os_open,
        "write": _os_write,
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
    "concurrent.futures.thread": {"ThreadPoolExecutor.submit": _task},
    "multiprocessing.process": {"BaseProcess.start": _process},
    "subprocess": {"Popen._execute_child": functools.partial(_command, 1)},
    "sqlite3": dict.fromkeys(("connect", "dbapi2.connect"), _database),
    **requests.GATES,
    **databases.GATES,
    **exit_duties.GATES,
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
