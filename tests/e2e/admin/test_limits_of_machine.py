"""A full disk, exhausted descriptors and a failed fork give errors, and learners run on."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import os
import resource
import subprocess
import sys
from pathlib import Path

import gpud
import psutil
import pytest
from flooding import dial
from limited import needs_root, open_site, site
from support import HERE, PATIENCE, cli, eventually, status
from workloads import Box

pytestmark = pytest.mark.timeout(120)

ON_A_FULL_DISK = """
import contextlib, itertools, os, signal, subprocess, gpud
from pathlib import Path
from limited import cap_memory
from support import cli, status, wait_for_exit
from workloads import Box

disk = Path(os.environ["XDG_RUNTIME_DIR"])

def fill():
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(1 << 20))
    with contextlib.suppress(OSError):
        for number in itertools.count():
            (disk / str(number)).touch()

try:
    learn, handle = gpud.learner(Box(value=42)), gpud.share(bytes(1 << 20))
    cap_memory(daemon := status()["daemon"]["pid"])
    fill()
    # Enough to run past the last page of the log.
    for number in range(30):
        cli("drain", "--reason", "x" * 200), cli("drain", "--cancel")
    gpud.park(learn)
    assert (learn.value, gpud.learner(Box(value=1)).value) == (42, 1)
    assert "No space left" in cli("get", handle.id, "-o", disk / "copy", check=False).stderr
    cli("usage")
    failed = cli("serve", "--socket", disk / "second", check=False)
    assert (failed.returncode, "No space left" in failed.stderr) == (1, True), failed.stderr

    os.kill(daemon, signal.SIGTERM)
    wait_for_exit(daemon)
    fill()
    assert "No space left" in cli("run", "--", "true", check=False).stderr
    assert learn.value == 42
    for name in ("filler", "0", "1", "2", "3"):
        (disk / name).unlink()
    assert gpud.destroy(learn).outcome == "verified"
finally:
    subprocess.run(["mount", "-o", "remount,size=8m,nr_inodes=999", disk])
    cli("status", check=False), cli("stop", check=False)
"""


@needs_root
def test_a_full_disk_under_the_socket_log_and_history_loses_no_learner(folder, no_torch):
    mount = 'mount -t tmpfs -o size=64k,nr_inodes=32,mode=700 none "$0" && exec "$@"'
    if subprocess.run(["unshare", "-m", "sh", "-c", mount, folder, "true"]).returncode:
        pytest.skip("cannot mount a tmpfs")
    env = os.environ | {"XDG_RUNTIME_DIR": str(folder)}
    del env["GPUD_SOCKET"]
    command = ["unshare", "-m", "sh", "-c", mount, folder, sys.executable, "-c", ON_A_FULL_DISK]
    subprocess.run(command, env=env, cwd=HERE, check=True, timeout=PATIENCE)


def test_without_descriptors_clients_are_told_and_can_make_room(site):
    soft, hard = resource.prlimit(site.pid, resource.RLIMIT_NOFILE)
    most = psutil.Process(site.pid).num_fds() + 40
    resource.prlimit(site.pid, resource.RLIMIT_NOFILE, (most, hard))
    site.held.callback(resource.prlimit, site.pid, resource.RLIMIT_NOFILE, (soft, hard))
    handles, short = [], "run out of descriptors|Too many open files"
    with pytest.raises(gpud.Error, match=short):
        for _ in range(100):
            handles.append(gpud.share(1))
    stalled = [site.hold(dial(site.socket)) for _ in range(6)]
    assert "run out of descriptors" in cli("run", "--", "true", check=False).stderr
    with pytest.raises(gpud.Error, match=short):
        # Some trees were made ahead of time.
        _ = [gpud.learner(Box()) for _ in range(20)]
    assert site.bystander.echo(1) == 1

    assert len(status()["handles"]) == len(handles)
    cli("rm", *(handle.id for handle in handles))
    for sock in stalled:
        sock.close()
    site.serves_others()


@pytest.fixture
def pids():
    """A pids cgroup below this process's own. Ask for it before the daemon that goes into it."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path for _, controllers, path in lines}
    root = "pids" if "pids" in own else ""
    group = Path("/sys/fs/cgroup", root, own[root].lstrip("/"), f"gpud-test-{os.getpid()}")
    if not os.access(group.parent, os.W_OK):
        pytest.skip("cannot make a pids cgroup")
    group.mkdir()
    try:
        if not (group / "pids.max").exists():
            pytest.skip("the pids controller is not delegated")
        yield group
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def inside(group):
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]


def test_a_failed_fork_fails_only_the_new_learner(pids, open_site):
    site = open_site("--no-cgroup", wrapper=inside(pids))
    doomed = gpud.learner(Box())
    (pids / "pids.max").write_text("0")
    site.held.callback((pids / "pids.max").write_text, "max")
    with pytest.raises(gpud.Error, match="Resource temporarily unavailable"):
        # Two trees may have been made ahead of time.
        _ = [gpud.learner(Box()) for _ in range(3)]
    assert "Resource temporarily unavailable" in cli("run", "--", "true", check=False).stderr
    assert site.bystander.echo(1) == 1
    assert gpud.destroy(doomed).outcome == "verified"
    site.held.close()
    assert gpud.learner(Box(value=1)).value == 1


def test_an_idle_daemon_that_can_start_no_thread_still_answers(pids, serve):
    daemon = serve("--no-cgroup", wrapper=inside(pids))
    eventually(lambda: any("tokio" in name.read_text() for name in tasks(daemon.pid)))
    (pids / "pids.max").write_text("0")
    try:
        assert status()["daemon"]["pid"] == daemon.pid
    finally:
        (pids / "pids.max").write_text("max")


def tasks(pid):
    return Path(f"/proc/{pid}/task").glob("*/comm")
