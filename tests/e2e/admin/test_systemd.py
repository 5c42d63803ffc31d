"""The daemon as a service: under a real `systemd --user`, and on each protocol by itself."""

import json
import os
import signal
import socket
import subprocess
import textwrap
from pathlib import Path

import gpud
import psutil
import pytest
from administration import NOBODY, UserManager, configure, needs_root
from support import GPUD, PATIENCE, cli, eventually, finish, status
from workloads import Box

SERVICE, SOCKET = "gpud-supervisor.service", "gpud-supervisor.socket"

TRAINING = """
    import gpud, os, sys

    class Net:
        def fit(self, fifo):
            import torch
            weight, losses = torch.zeros(1, requires_grad=True), []
            for step in range(20):
                loss = (weight - 3).square().sum()
                loss.backward()
                weight.data -= 0.1 * weight.grad
                weight.grad = None
                losses.append(loss.item())
                if step == 10:
                    open(fifo).read()
            return losses

        def echo(self, value):
            return value

    os.environ["GPUD_PRELOAD"] = ""
    learn, data = gpud.learner(Net, name="net"), gpud.share("kept")
    pid, losses = gpud.info(learn).pid, learn.fit(sys.argv[1])
    print(len(losses), losses == sorted(set(losses), reverse=True))
    print(learn.echo(data), gpud.info(learn).pid == pid, learn.destroy().verified)
"""


@pytest.fixture
def manager(folder):
    with UserManager(folder).running() as manager:
        yield manager


def inside(manager, *args, **options):
    return manager.run("/run/gpud", *args, **options)


def daemon_pid(manager):
    return json.loads(inside(manager, "status", "--json"))["daemon"]["pid"]


@needs_root
def test_a_training_call_survives_all_that_systemd_does(manager, folder):
    python = manager.python()
    assert "is serving on /run/user/65534/" in inside(manager, "install", "--user")
    manager.systemctl("stop", SERVICE)
    assert manager.show("ActiveState") == "inactive"
    assert daemon_pid(manager) == int(manager.show("MainPID")), "the socket starts the service"

    fifo = folder / "fifo"
    os.mkfifo(fifo)
    os.chown(fifo, NOBODY, NOBODY)
    client = manager.start(python, "-c", textwrap.dedent(TRAINING), fifo)

    def signalled(name):
        restarts = manager.show("NRestarts")
        manager.systemctl("kill", "--kill-who=main", f"--signal={name}", SERVICE)
        eventually(lambda: manager.show("NRestarts") != restarts)

    def frozen():
        drop_in = folder / f".config/systemd/user/{SERVICE}.d"
        drop_in.mkdir()
        (drop_in / "watchdog.conf").write_text("[Service]\nWatchdogSec=2\nLimitCORE=0\n")
        manager.systemctl("daemon-reload")
        manager.systemctl("restart", SERVICE)
        signalled("STOP")

    upsets = [
        lambda: manager.systemctl("restart", SERVICE),
        lambda: inside(manager, "install", "--user"),
        lambda: signalled("KILL"),
        lambda: manager.systemctl("stop", SERVICE),
        frozen,
    ]
    # Opening waits for the worker, which then stays in its call until this is closed.
    with fifo.open("w"):
        for upset in upsets:
            before = daemon_pid(manager)
            upset()
            report = json.loads(inside(manager, "status", "--json"))
            assert report["daemon"]["pid"] != before
            assert SERVICE in report["daemon"]["cgroup"]
            assert [each["state"] for each in report["learners"]] == ["busy"]
        refusal = inside(manager, "uninstall", "--user", succeeds=False)
        assert "(learners: 1, handles: 1)\n  net (l-" in refusal
    assert finish(client) == "20 True\nkept True True\n"

    inside(manager, "stop")
    assert manager.systemctl("is-active", SOCKET) == "active\n"
    assert list((folder / ".local/state/gpud-supervisor/usage").glob("*.jsonl"))
    assert "the usage history" in inside(manager, "uninstall", "--user")
    assert manager.show("LoadState") == "not-found"
    assert not manager.path(f"/run/user/{NOBODY}/gpud-supervisor").exists()


@needs_root
def test_the_service_takes_over_and_a_bad_config_never_ends_it(manager, folder):
    handle = inside(manager, "put", "/etc/passwd").strip()
    assert f"from the daemon with pid {daemon_pid(manager)}" in inside(manager, "install", "--user")
    pid = daemon_pid(manager)
    assert pid == int(manager.show("MainPID"))
    assert handle in inside(manager, "handles")

    config = folder / ".config/gpud-supervisor/config.toml"
    config.write_text("[usage]\nenabled = false\n")
    manager.systemctl("reload", SERVICE)
    eventually(lambda: "keeps no" in manager.start("/run/gpud", "usage").communicate()[1])
    config.write_text("[usage]\nenable = true\n")
    manager.systemctl("reload", SERVICE, succeeds=False)
    assert "line 2: usage.enable" in inside(manager, "install", "--user", succeeds=False)
    assert daemon_pid(manager) == pid

    manager.systemctl("stop", SOCKET, SERVICE)
    config.write_text("")
    assert "handles: 1" in inside(manager, "uninstall", "--user", succeeds=False)
    inside(manager, "rm", handle)
    inside(manager, "drain")
    assert f"kept {config}" in inside(manager, "uninstall", "--user")


@pytest.fixture
def notices(folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(str(folder / "notify"))
        notices.settimeout(PATIENCE)
        yield notices


def hear(notices, wanted):
    while wanted not in (notice := notices.recv(4096).decode()):
        pass
    return notice


def test_the_watchdog_is_fed_while_the_driver_hangs(gpus, notices, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", notices.getsockname())
    monkeypatch.setenv("WATCHDOG_USEC", "300000")
    gpus.set("hang")
    gpus.serve()
    hear(notices, "READY=1")
    asking = subprocess.Popen([GPUD, "status"], stdout=subprocess.PIPE, text=True)
    for _ in range(10):
        hear(notices, "WATCHDOG=1")
    assert asking.poll() is None, "the driver hung for all that time"
    gpus.clear("hang")
    assert "cuda:3" in finish(asking)


def test_a_daemon_that_a_client_starts_does_not_speak_for_it(on_demand, notices, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", notices.getsockname())
    monkeypatch.setenv("WATCHDOG_USEC", "300000")
    status()
    cli("stop")
    notices.setblocking(False)
    with pytest.raises(BlockingIOError):
        notices.recv(4096)


def activate(listener, *flags, env=None, **options):
    """Passes a socket as systemd does."""
    script = 'export LISTEN_PID=$$ LISTEN_FDS=1; exec "$@" 3<&0 </dev/null'
    command = ["sh", "-c", script, "sh", GPUD, "serve", *map(str, flags)]
    return subprocess.Popen(command, stdin=listener, env=os.environ | (env or {}), **options)


def test_nothing_of_systemds_reaches_a_worker(folder, notices, no_torch, monkeypatch):
    config, journal = configure(folder, ""), folder / "journal"
    with socket.socket(socket.AF_UNIX) as listener, journal.open("w") as stream:
        listener.bind(str(folder / "s"))
        listener.listen()
        about = journal.stat()
        env = {"NOTIFY_SOCKET": notices.getsockname()}
        env["JOURNAL_STREAM"] = f"{about.st_dev}:{about.st_ino}"
        daemon = activate(listener, "--config", config, env=env, stderr=stream)
        passed = os.readlink(f"/proc/self/fd/{listener.fileno()}")
    monkeypatch.setenv("GPUD_SOCKET", str(folder / "s"))
    try:
        learn = gpud.learner(Box)
        family = psutil.Process(daemon.pid).children(recursive=True)
        assert gpud.info(learn).pid in [each.pid for each in family]
        for each in family:
            assert {"LISTEN_FDS", *env}.isdisjoint(each.environ())
            assert passed not in map(os.path.basename, descriptors(each.pid))
        configure(folder, '"a\\n<0>b" = 1')
        daemon.send_signal(signal.SIGHUP)
        assert "line 1" in hear(notices, "STATUS=serving with the old config")
    finally:
        cli("stop")
    assert daemon.wait(PATIENCE) == 0
    hear(notices, "STOPPING=1")
    assert (folder / "s").is_socket(), "it is systemd's"
    lines = journal.read_text().splitlines()
    assert lines[0].startswith("<6>serving socket=")
    assert {line[:3] for line in lines} == {"<6>", "<3>"}


def descriptors(pid):
    return [os.path.realpath(each) for each in Path(f"/proc/{pid}/fd").iterdir()]


def test_a_socket_of_the_wrong_kind_is_refused(notices):
    daemon = activate(notices, stderr=subprocess.PIPE, text=True)
    assert "not a stream socket that listens" in daemon.communicate(timeout=PATIENCE)[1]
    assert daemon.returncode == 1
