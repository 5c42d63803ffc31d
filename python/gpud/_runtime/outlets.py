"""Finds the objects through which a repeated run could hand work to others than Python's threads.

Those are the worker's child processes, and a native library's threads that have a connection to a
server, as Kafka's and gRPC's do. Nothing shows afterwards what either did for the run.
"""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import sys
import threading
from typing import Any

from gpud._runtime import late_threads, tracing
from gpud._system import origins, peers, thread_states

#: Their objects are no connections, and may be costly to look into.
_COMPUTING = ("numpy", "torch", "pandas", "scipy", "jax", "jaxlib", "tokenizers", "gpud")
#: The methods with which a native client queues a message, also before it has connected.
QUEUEING = frozenset({"send", "send_async", "produce", "produce_batch", "publish"})
_QUEUEING_LIBRARIES = ("zmq", "confluent_kafka", "pulsar")


def to_children(tracer: int | None) -> set[tuple[int, int]]:
    """By `identity`, the pipes and pairs of sockets that may lead to a child process."""
    tracers = {tracer, *late_threads.tracers()}
    if all(each in tracers or peers.is_bridge(each) for each in peers.children(os.getpid())):
        return set()
    found = {identity(fd) for fd in map(int, os.listdir("/proc/self/fd")) if _is_pipe(fd)}
    return {each for each in found - {identity(1), identity(2)} if each}


def names_of(pipes: set[tuple[int, int]]) -> set[str]:
    """Leaves out the pipes that no child has, and the one to which signals are written."""
    if not pipes:
        return set()
    names, wanted = set(), pipes - {identity(_signals_fd())}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if identity(fd) in wanted:
                names.add(os.readlink(f"/proc/self/fd/{fd}"))
    held = set[str]()
    for child in peers.family(os.getpid())[1:]:
        try:
            fds = os.listdir(folder := f"/proc/{child}/fd")
        except PermissionError:
            return names
        except OSError:  # it has ended
            continue
        held.update(os.path.basename(os.path.realpath(f"{folder}/{each}")) for each in fds)
    # The two ends of a pipe have one name. Nothing shows where a socket's other end is.
    return {each for each in names if each in held or each.startswith("socket:")}


def _signals_fd() -> int:
    """An event loop has Python write each signal to this. Python only says it when it is set."""
    if threading.current_thread() is not threading.main_thread():
        return -1
    with contextlib.suppress(OSError, ValueError):
        signal.set_wakeup_fd(fd := signal.set_wakeup_fd(-1))
    return fd


def identity(file: Any) -> tuple[int, int] | None:
    """Of a descriptor, or of a standard object that has one."""
    if type(file).__module__ not in ("builtins", "_io", "socket", "multiprocessing.connection"):
        return None
    try:
        status = os.fstat(file if type(file) is int else file.fileno())
    except (AttributeError, OSError, TypeError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _is_pipe(fd: int) -> bool:
    with contextlib.suppress(OSError):
        if not stat.S_ISSOCK(mode := os.fstat(fd).st_mode):
            return stat.S_ISFIFO(mode)
        return _peer(fd) == ""
    return False


def _peer(fd: int) -> int | str | None:
    """A port, or a path, which is empty for one of a pair."""
    address = tracing.peer_address(fd)
    return None if address is None else peers.named_by(address)


def may_queue(names: set[str]) -> bool:
    """Whether code with these names is to be watched for such a method."""
    is_loaded = any(each in sys.modules for each in _QUEUEING_LIBRARIES)
    return is_loaded or not QUEUEING.isdisjoint(names)


def has_native_client() -> bool:
    """Whether a native thread looks after a connection to a server."""
    for fd in (fd for each in thread_states.native() for fd in thread_states.polled_by(each)):
        peer, found = _peer(fd), identity(fd)
        if isinstance(peer, str) and peers.is_server(os.getpid(), peer):
            return True
        socket = f"socket:[{found and found[1]}]"
        if isinstance(peer, int) and peers.leads_to_a_server(os.getpid(), socket, peer):
            return True
    return False


def is_librarys(obj: Any) -> bool:
    """Whether a library that may have connections defines its class."""
    module = sys.modules.get(name := str(type(obj).__module__))
    package = name.partition(".")[0]
    is_users = package == "__main__" or (module is not None and origins.is_users(vars(module)))
    is_of_python = package in sys.stdlib_module_names or package.startswith("_cython")
    return not (is_users or is_of_python or package in _COMPUTING)


def is_handle(obj: Any) -> bool:
    """Whether it stands for something in a native library that has no copy."""
    try:
        return is_librarys(obj) and not isinstance(obj, type) and not obj.__reduce_ex__(2)
    except Exception:
        return True
