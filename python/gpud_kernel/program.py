"""Starts the front's parts, and ends them with Jupyter."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator

from gpud_kernel.daemon import Daemon
from gpud_kernel.front import Front
from gpud_kernel.jupyter import Jupyter
from gpud_kernel.loop import Loop
from gpud_kernel.notebook import Notebook

_PARENT_SECONDS = 1


def run(connection_file: str, terms: dict[str, str | None], more: list[str]) -> None:
    with open(connection_file, "rb") as file:
        connection = json.load(file)
    loop = Loop()
    jupyter = Jupyter(loop, connection)
    with _private_folder() as folder:
        for_workers = {
            "folder": folder,
            "pid": os.getpid(),
            "session": jupyter.session,
            "key": connection["key"],
            "signature_scheme": jupyter.signature_scheme,
            "connection_file": os.path.abspath(connection_file),
            "argv": [sys.argv[0], "-f", connection_file],
            "arguments": more,
        }
        daemon = Daemon(loop)
        front = Front(loop, jupyter, Notebook(loop, daemon, folder, for_workers, terms))
        loop.on_signal(signal.SIGINT, front.interrupt)
        loop.on_signal(signal.SIGTERM, loop.stop)
        if parent := int(os.environ.get("JPY_PARENT_PID") or 0):
            _end_with(parent, loop)
        loop.run()
    jupyter.close()


def _end_with(parent: int, loop: Loop) -> None:
    is_child = os.getppid() == parent

    def check() -> None:
        # A launcher, such as `conda run`, may stand between Jupyter and this process.
        if os.getppid() != parent if is_child else not os.path.exists(f"/proc/{parent}"):
            loop.stop()

    if is_child or os.path.exists(f"/proc/{parent}"):
        loop.every(_PARENT_SECONDS, check)


@contextlib.contextmanager
def _private_folder() -> Iterator[str]:
    """For the workers' sockets, which no other user may reach."""
    folder = tempfile.mkdtemp(prefix="gpud-kernel-")
    # systemd's cleaner spares a folder that is locked.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
