"""Finding, starting, stopping and outliving the daemon."""

import os
import signal
import socket
import subprocess

import gpud
import psutil
import pytest
from support import GPUD, cli, finish, is_gone, start_script, status, wait_for_exit
from workloads import Box, announce, fork_child


def test_racing_clients_start_one_daemon(on_demand):
    source = "input(); print(gpud.isolated(lambda: 'ran')()); input()"
    clients = [start_script(source) for _ in range(6)]
    for client in clients:
        client.stdin.write("go\n")
        client.stdin.flush()
    assert [client.stdout.readline() for client in clients] == ["ran\n"] * 6
    assert sorted(each["pid"] for each in status()["sessions"]) == sorted(c.pid for c in clients)
    for client in clients:
        client.communicate("\n")
    assert on_demand.stat().st_mode & 0o777 == 0o600
    assert on_demand.parent.stat().st_mode & 0o777 == 0o700


def test_a_stale_socket_is_replaced(on_demand):
    on_demand.parent.mkdir(mode=0o700)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(on_demand))
    assert gpud.isolated(lambda: 1)() == 1


def test_an_idle_daemon_exits_and_the_session_goes_on(on_demand, monkeypatch):
    monkeypatch.setenv("GPUD_IDLE_EXIT", "2s")
    data = gpud.share(1)
    daemon = status()["daemon"]["pid"]
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(daemon).wait(3)
    data.release()
    wait_for_exit(daemon)
    assert not on_demand.exists()
    assert gpud.isolated(lambda: 1)() == 1


def test_stop_destroys_everything_and_the_session_goes_on(on_demand):
    learn, data = gpud.learner(Box, name="net"), gpud.share(1)
    daemon = status()["daemon"]
    family = psutil.Process(daemon["pid"]).children(recursive=True)
    out = cli("stop").stdout
    assert out.startswith("net (l-")
    assert out.endswith(" s, verified\nthe daemon has stopped\n")
    assert all(is_gone(each.pid) for each in family)
    assert not os.path.exists(daemon["cgroup"] or on_demand)
    with pytest.raises(gpud.LearnerDestroyed, match="stopped"):
        learn.echo(1)
    with pytest.raises(gpud.HandleReleased):
        data.get()
    assert cli("stop").stdout == "no daemon is running\n"
    assert gpud.learner(Box).echo(1) == 1


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_training_and_handles_outlive_the_daemon(on_demand, fifo, background, sent):
    def long_call():
        announce(fifo)
        return fifo.read_text()

    learn, data = gpud.learner(Box, name="net"), gpud.share("kept")
    child, before = learn.run(fork_child, os.setsid), gpud.info(learn)
    call = background(learn.run, long_call)
    fifo.read_text()
    daemon = status()["daemon"]["pid"]
    os.kill(daemon, sent)
    wait_for_exit(daemon)
    fifo.write_text("finished")
    assert call.result() == "finished"

    assert learn.echo(data) == "kept"
    after = gpud.info(learn)
    assert (after.id, after.pid, after.state) == (before.id, before.pid, "ready")
    gpud.learner(Box, name="net")
    assert gpud.info(learn).receipt.verified
    assert is_gone(child)


def test_a_keeper_ends_its_tree_when_the_client_dies_with_no_daemon(on_demand, fifo):
    source = "import workloads; h = gpud.share(1); gpud.learner(workloads.spin_in_c, sys.argv[1])"
    client = start_script(source, fifo)
    worker = int(fifo.read_text())
    daemon = psutil.Process(status()["daemon"]["pid"])
    family = [each.pid for each in daemon.children(recursive=True)]
    daemon.kill()
    client.kill()
    wait_for_exit(worker, *family)
    client.communicate()
    assert (status()["learners"], status()["handles"]) == ([], [])


def test_a_death_while_the_daemon_is_away_keeps_its_cause(on_demand):
    learn = gpud.learner(Box)
    daemon = status()["daemon"]["pid"]
    os.kill(daemon, signal.SIGKILL)
    wait_for_exit(daemon)
    with pytest.raises(gpud.WorkerDied, match="exited with code 7"):
        learn.run(os._exit, 7)


def test_killed_helpers_are_replaced(serve):
    daemon = serve()
    learn, data = gpud.learner(Box), gpud.share("kept")
    bridges = [each for each in psutil.Process().children() if "bridge" in each.cmdline()]
    # An earlier test's session may still have its own.
    bridge = max(bridges, key=psutil.Process.create_time)
    (holder,) = daemon.holders()
    for helper in (bridge, holder):
        helper.kill()
        wait_for_exit(helper.pid)
    assert learn.echo(data) == gpud.learner(Box).echo(data) == "kept"
    daemon.process.kill()
    daemon.process.wait()
    with pytest.raises(gpud.DaemonError, match="started by hand"):
        gpud.status()
    daemon.start()
    assert learn.echo(data) == "kept"
    assert len(status()["sessions"]) == 1


@pytest.mark.slow
def test_a_frozen_daemon_is_an_error_and_stops_no_call(serve):
    daemon = serve()
    learn = gpud.learner(Box)
    daemon.process.send_signal(signal.SIGSTOP)
    # Its other threads go on answering until the one that got the signal has run.
    os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
    try:
        command = subprocess.Popen([GPUD, "status"], stderr=subprocess.PIPE, text=True)
        assert learn.echo(1) == 1
        with pytest.raises(gpud.DaemonError, match="lost contact"):
            gpud.status()
        assert "does not answer" in command.communicate()[1]
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert learn.destroy().verified


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_a_daemon_serves_only_its_owner(serve, folder):
    daemon = serve()
    folder.chmod(0o755)
    daemon.socket.chmod(0o666)
    learn = gpud.learner(Box, name="mine")
    data = gpud.share("secret")
    with open(GPUD) as binary:
        command = [f"/proc/self/fd/{binary.fileno()}", "destroy", "mine"]
        options = {"user": 65534, "pass_fds": [binary.fileno()], "capture_output": True, "cwd": "/"}
        assert b"serves only user 0" in subprocess.run(command, **options).stderr
    source = """
        import os, socket
        from gpud._wire import channel
        from gpud._system import datagrams
        os.setuid(65534)
        line = socket.socket(socket.AF_UNIX)
        line.connect(os.environ["GPUD_SOCKET"])
        line.send(b"F")
        requests = datagrams.receive(line)[1][0].into_socket()
        channel.send(requests, {"op": "open_handle", "handle": sys.argv[1]})
        answer, fds = channel.receive(requests)
        print(answer["Err"]["message"], fds)
    """
    assert finish(start_script(source, data.id)).endswith("and you are user 65534 []\n")
    assert learn.echo(1) == 1
