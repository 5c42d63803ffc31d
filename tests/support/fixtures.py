"""Every test talks to a real daemon on a private socket: a shared one, or one of its own."""

import contextlib
import gc
import os
import shutil
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
from gpud._client import session
from support import Daemon, Events, Gpus, cli, eventually


@contextlib.contextmanager
def short_folder():
    """pytest's own folders can be too deep for a socket."""
    folder = Path(tempfile.mkdtemp(prefix="gpud-"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session", autouse=True)
def shared_daemon():
    with short_folder() as folder, pytest.MonkeyPatch.context() as patch:
        daemon = Daemon(folder / "s")
        # A module's fixture comes before `own_session`, and must not reach the user's own daemon.
        patch.setenv("GPUD_SOCKET", str(daemon.socket))
        yield daemon
        daemon.stop()


@pytest.fixture(autouse=True)
def own_session(shared_daemon, monkeypatch):
    """A session for each test, on `cpu` whatever this machine has."""
    monkeypatch.setenv("GPUD_SOCKET", str(shared_daemon.socket))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Threads that spin for work starve each other on a small, busy machine.
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setattr(session, "_current", session.Session())
    yield
    gc.collect()
    session.current().close()


@pytest.fixture
def folder():
    with short_folder() as folder:
        yield folder


@pytest.fixture
def no_torch(monkeypatch):
    """Saves a fork server the seconds of importing it."""
    monkeypatch.setenv("GPUD_PRELOAD", "")


@pytest.fixture
def serve(folder, monkeypatch, no_torch):
    """Starts a daemon for this test alone, and points clients at it."""
    daemons = []

    def start(*flags, **options):
        daemons.append(Daemon(folder / "s", *flags, **options))
        monkeypatch.setenv("GPUD_SOCKET", str(folder / "s"))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.stop()


@pytest.fixture(params=["cgroup", "no cgroup"])
def either_daemon(request, serve):
    """Runs a test with each way of ending a tree."""
    daemon = serve(*(["--no-cgroup"] if request.param == "no cgroup" else []))
    report = cli("status", "--json").stdout
    if request.param == "cgroup" and '"cgroup": null' in report:
        pytest.skip("this user has no writable cgroup")
    return daemon


@pytest.fixture
def on_demand(folder, monkeypatch, no_torch):
    """No daemon yet. Yields the socket on which one will start."""
    monkeypatch.delenv("GPUD_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    socket = folder / "gpud-supervisor" / "gpud.sock"
    yield socket
    cli("stop", "--force", "--socket", socket)


@pytest.fixture
def gpus(serve, folder, monkeypatch):
    """Four simulated GPUs. `gpus.serve(*flags)` starts a daemon that sees them.

    Any other process that should load their driver or NVML needs `gpus.env`.
    """
    gpus = Gpus(folder / "gpus")
    monkeypatch.setenv("CUDA_SIM", str(gpus.folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    gpus.serve = lambda *flags: serve(*flags, env=gpus.env)
    yield gpus
    for fault in ("hang", "late", "slow_init"):
        gpus.clear(fault)


@pytest.fixture
def watch():
    """Opens event streams on the current daemon."""
    streams = []
    yield lambda: streams.append(Events()) or streams[-1]
    for stream in streams:
        stream.close()


@pytest.fixture
def fifo(tmp_path):
    """Reading it waits until a worker announces itself, and gives that worker's pid."""
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


@pytest.fixture
def background():
    """Runs a function in a thread that cannot keep a failing test from ending."""

    def start(function, *args, **kwargs):
        future = Future()

        def run():
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return start


@pytest.fixture
def small_cgroup(monkeypatch):
    """A memory cgroup of 200 MiB, below this process's own."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path for _, controllers, path in lines}
    root, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path("/sys/fs/cgroup", root, own[root].lstrip("/"), f"gpud-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")
    try:
        if not (group / limit).exists():
            pytest.skip("the memory controller is not delegated")
        (group / limit).write_text(str(200 << 20))
        monkeypatch.setenv("SMALL_CGROUP", str(group))
        yield group
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
