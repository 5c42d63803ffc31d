"""Lists the user's threads and child processes, which parking would end with the worker."""

from __future__ import annotations

import contextlib
import gc
import os
import subprocess
import sys
import threading
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from gpud._pickling import definitions
from gpud._snapshot import event_writers
from gpud._system import proc

#: Packages whose threads only help, and are started again when they are needed.
_HELPER_THREADS = (
    "gpud.",
    "tqdm.",
    "torch._inductor.",
    "IPython.",
    "ipykernel.",
    "huggingface_hub.utils._telemetry",
)
#: The same for processes, by a part of their command.
_HELPER_COMMANDS = (
    "multiprocessing.resource_tracker",
    "loky.backend.resource_tracker",
    "torch_shm_manager",
    "gpud_listener.main()",
    "gpud_tracer.main()",
    "_inductor/compile_worker",
    "debugpy/adapter",
)
_IDLE_IN_A_POOL = ("concurrent.futures.thread", "_worker")
_BRIDGE = "gpud bridge"


def for_good(loader_iterators: Iterable[Any]) -> list[str]:
    """The threads and processes that nothing would start again, unlike a loader's or a pool's."""
    spare: set[object] = set()
    for iterator in loader_iterators:
        spare |= {getattr(iterator, "_pin_memory_thread", None)}
        spare |= {each.pid for each in iterator._workers}
    for thread in threading.enumerate():
        if hasattr(thread, "pending_work_items"):  # the manager of a process pool
            spare |= {thread, *getattr(thread, "processes", ())}
        elif thread.name == "QueueFeederThread":
            spare.add(thread)
    # multiprocessing's fork server stands for its children, which are not this process's.
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if server and all(each.pid in spare or not each.is_alive() for each in definitions.children()):
        spare.add(server._forkserver_pid)
    # A learner that has used gpud itself has a bridge, which its next request starts again.
    spare |= {each.pid for each in _started() if _BRIDGE in " ".join(_command(each.pid or 0))}
    return [*threads(spare), *processes(spare)]


def threads(spare: Container[object] = ()) -> Iterator[str]:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        # A thread that C code started has no frame unless it is running Python.
        if thread is threading.main_thread() or frame is None or thread in spare:
            continue
        owners = (type(thread), getattr(thread, "_target", None))
        if any(str(getattr(o, "__module__", "")).startswith(_HELPER_THREADS) for o in owners):
            continue
        where = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if where != _IDLE_IN_A_POOL and not event_writers.is_idle(thread):
            yield f"the running thread {thread.name!r}"


def processes(spare: Container[object] = ()) -> Iterator[str]:
    own, parent = os.getpid(), os.getppid()
    # The keeper adopts the worker's orphans, so its children count too.
    parents = {own, parent} if _command(parent)[1:2] == ["keeper"] else {own}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        found = proc.process(pid)
        if found and pid != own and found.parent in parents and not found.is_zombie:
            command = " ".join(_command(pid))
            if pid not in spare and not any(helper in command for helper in _HELPER_COMMANDS):
                yield f"the child process {pid} ({found.name})"


def commands() -> list[Any]:
    """The `subprocess.Popen` objects of the commands that the user's code has started."""
    ours, found = (_BRIDGE, *_HELPER_COMMANDS), _started()
    return [p for p in found if not any(part in " ".join(_command(p.pid or 0)) for part in ours)]


def _started() -> list[Any]:
    try:
        # Without a child there is no need to search the heap. This reaps none.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return [each for each in gc.get_objects() if issubclass(type(each), subprocess.Popen)]


def _command(pid: int) -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    return []
