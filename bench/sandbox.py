"""Keeps a benchmark to itself: a daemon of its own, and for Ray a network that leads nowhere."""

import contextlib
import ctypes
import fcntl
import importlib.util
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _other_interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex() if name != "lo"]


def _leave_the_network() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    uid, gid = os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWNET) != 0:
        # Without privilege it takes a user namespace, in which we keep our ids.
        if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def prepare_for_ray() -> str | None:
    """Enters a network namespace with only loopback, or says why Ray cannot run.

    Ray contacts an outside address when it starts. Call this before any thread is started.
    """
    if importlib.util.find_spec("ray") is None:
        return "it is not installed (`pip install ray`)"
    try:
        _leave_the_network()
    except OSError as error:
        return f"it runs only in a network namespace, and none can be made ({error.strerror})"
    if others := _other_interfaces():
        return f"a new network namespace has more than loopback here ({', '.join(others)})"
    return None


def start_ray(folder: Path, **options: Any) -> Any:
    """Imports Ray and starts a cluster of one node. Nothing else here may do either."""
    if others := _other_interfaces():
        raise RuntimeError(f"Ray is not started where it could reach {', '.join(others)}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # It would otherwise make one, and leave it in the home directory.
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder / "ray"),
        logging_level="ERROR",
        log_to_driver=False,
        **options,
    )
    return ray


def stop_daemon(socket: Path) -> None:
    if socket.exists():
        command = [sys.executable, "-m", "gpud", "stop", "--force", "--socket", str(socket)]
        subprocess.run(command, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def private_daemon() -> Iterator[Path]:
    """Points gpud at a socket in a new folder, and stops the daemon that starts there."""
    # So that a `kill` cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Not under TMPDIR, which can be too deep for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="gpud-", dir="/tmp") as folder:
        os.environ.update(GPUD_SOCKET=f"{folder}/s", XDG_STATE_HOME=f"{folder}/state")
        try:
            yield Path(folder)
        finally:
            stop_daemon(Path(folder, "s"))
