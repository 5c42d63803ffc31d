"""Destroy gets everything back, whatever the worker or its client is doing."""

import gc
import os
import signal
import subprocess
import sys
import threading

import gpud
import psutil
import pytest
from support import cli, eventually, is_gone, is_unlocked, start_script, status, wait_for_exit
from workloads import MIB, Box, fork_child, grow_unruly_tree, sleep_for_ever, spin_in_c, take_host


def test_a_worker_that_ignores_signals_and_spins_in_c_is_reaped(either_daemon, fifo, background):
    learn = gpud.learner(Box)
    learn.run(take_host, 300 * MIB)
    call = background(learn.run, spin_in_c, fifo)
    pid = int(fifo.read_text())
    info = gpud.info(learn)
    assert (info.pid, info.state, info.devices) == (pid, "busy", ["cpu"])
    assert 300 * MIB <= info.used_bytes < 340 * MIB

    receipt = learn.destroy()
    assert is_gone(pid)
    assert (receipt.outcome, receipt.verified, receipt.reason) == ("verified", True, None)
    assert (receipt.processes, receipt.residual_bytes) == (1, 0)
    assert 300 * MIB <= receipt.freed_bytes < 340 * MIB
    assert [(d.device, d.freed_bytes) for d in receipt.devices] == [("cpu", receipt.freed_bytes)]
    assert isinstance(call.exception(), gpud.LearnerDestroyed)
    assert gpud.destroy(learn) == receipt
    assert gpud.info(learn).state == "ended"


def test_every_descendant_is_gone_before_the_receipt(either_daemon, tmp_path):
    bystander = gpud.learner(Box)
    bystanders_child = bystander.run(fork_child)
    for attempt in range(5):
        learn = gpud.learner(Box)
        lock = tmp_path / str(attempt)
        pids = learn.run(grow_unruly_tree, lock)
        assert not is_unlocked(lock)
        receipt = learn.destroy()
        assert is_unlocked(lock)
        assert all(map(is_gone, pids))
        assert receipt.verified
        assert receipt.processes >= 5
    assert bystander.echo(1) == 1
    assert not is_gone(bystanders_child)


def test_memory_shared_with_forked_children_counts_once(serve):
    serve()
    learn = gpud.learner(Box)
    learn.run(take_host, 200 * MIB)
    learn.run(fork_child)
    learn.run(fork_child, lambda: take_host(100 * MIB))
    assert 295 * MIB <= learn.destroy().freed_bytes < 340 * MIB


def test_a_killed_worker_is_named_at_once_though_its_child_holds_the_socket(
    either_daemon, fifo, background
):
    learn = gpud.learner(Box)
    child = learn.run(fork_child, os.setsid)
    call = background(learn.run, sleep_for_ever, fifo)
    os.kill(int(fifo.read_text()), signal.SIGKILL)
    error = call.exception()
    assert isinstance(error, gpud.WorkerDied)
    assert "killed by SIGKILL" in str(error)
    assert (error.signal, error.out_of_memory, error.receipt.verified) == (9, False, True)
    assert is_gone(child)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_the_tree_ends_when_its_keeper_is_killed(either_daemon, tmp_path, watch, sent):
    bystander, learn, events = gpud.learner(Box), gpud.learner(Box), watch()
    learn.run(grow_unruly_tree, tmp_path / "lock")
    psutil.Process(gpud.info(learn).pid).parent().send_signal(sent)
    assert events.learner("ended")["receipt"]["outcome"] == "verified"
    assert is_unlocked(tmp_path / "lock")
    with pytest.raises(gpud.WorkerDied, match="its keeper process was"):
        learn.echo(1)
    assert bystander.echo(1) == 1


def test_a_suspended_keeper_and_worker_are_destroyed(either_daemon):
    learn = gpud.learner(Box)
    child = learn.run(fork_child, os.setsid)
    worker = psutil.Process(gpud.info(learn).pid)
    worker.parent().suspend()
    worker.suspend()
    assert learn.destroy().verified
    assert is_gone(worker.pid)
    assert is_gone(child)


@pytest.mark.parametrize(
    "doing",
    [
        "learn = gpud.learner(Box); learn.run(announce, fifo)",
        "gpud.learner(sleep_for_ever, fifo)",
        "gpud.learner(Box).run(spin_in_c, fifo)",
    ],
    ids=["idle", "in its factory", "in a C call"],
)
def test_a_killed_client_takes_its_workers_and_handles_along(doing, fifo, watch):
    events = watch()
    client = start_script(
        f"""
        from workloads import *
        fifo, handle = sys.argv[1], gpud.share(b"x")
        print(fork_child())
        {doing}
        input()
        """,
        fifo,
    )
    worker = int(fifo.read_text())
    # Its forked child lives on, and must not keep the session open.
    forked = int(client.stdout.readline())
    client.kill()
    events.wait("handle released")
    assert events.learner("ended", pid=worker)["end"]["cause"] == "session ended"
    assert is_gone(worker)
    assert status()["handles"] == []
    os.kill(forked, signal.SIGKILL)
    client.communicate()


@pytest.mark.parametrize("how", ["client killed", "destroyed", "interrupted"])
def test_a_learner_that_is_still_starting_can_be_ended(serve, tmp_path, fifo, watch, how):
    serve()
    events = watch()
    (tmp_path / "slow.py").write_text(
        f"open({str(fifo)!r}, 'w').close()\nimport time\ntime.sleep(999)"
    )
    env = os.environ | {"GPUD_PRELOAD": "slow", "PYTHONPATH": str(tmp_path)}
    client = start_script("gpud.learner(dict, name='slow')", env=env)
    fifo.read_text()
    if how == "destroyed":
        assert "verified" in cli("destroy", "slow").stdout
    else:
        client.send_signal(signal.SIGKILL if how == "client killed" else signal.SIGINT)
    assert events.learner("ended")["receipt"]["outcome"] == "verified"
    _, errors = client.communicate()
    assert (how == "destroyed") == ("did not start: it was destroyed" in errors)
    assert status()["learners"] == []


@pytest.mark.slow
def test_fifty_leaking_trials_leave_client_and_daemon_flat(either_daemon):
    @gpud.isolated
    def trial(number):
        cycle = [b"x" * (50 * MIB)]
        cycle.append(cycle)
        if number == 25:
            raise ValueError(number)
        return number

    def figures(process):
        return process.num_fds(), len(process.children(recursive=True))

    me, daemon = psutil.Process(), psutil.Process(either_daemon.pid)
    assert [trial(number) for number in range(5)] == [0, 1, 2, 3, 4]
    gc.collect()
    # The holder, the fork server, and its two spare workers with their keepers.
    eventually(lambda: len(either_daemon.descendants()) == 6)
    before = {each: (figures(each), each.memory_info().rss) for each in (me, daemon)}
    threads = threading.active_count()
    for number in range(50):
        if number == 25:
            with pytest.raises(ValueError, match="25"):
                trial(number)
        else:
            assert trial(number) == number
        assert trial.last_receipt.verified
    for each, ((fds, children), rss) in before.items():
        eventually(lambda: figures(each) <= (fds, children))  # noqa: B023
        assert each.memory_info().rss < rss + 8 * MIB
    assert threading.active_count() == threads
    assert daemon.num_threads() <= 10
    assert all(each.status() != psutil.STATUS_ZOMBIE for each in either_daemon.descendants())
    if cgroup := status()["daemon"]["cgroup"]:
        assert sum(entry.is_dir() for entry in os.scandir(cgroup)) <= 2


def test_dropping_every_proxy_destroys_the_learner(watch):
    events = watch()
    learn = gpud.learner(lambda: Box(part=Box()))
    first, part = gpud.info(learn), learn.part
    learn = gpud.learner(Box)
    assert part.echo("still here") == "still here"
    gc.disable()
    try:
        del part
        events.learner("ended", id=first.id)
    finally:
        gc.enable()
    assert is_gone(first.pid)
    assert learn.echo(1) == 1


def test_destroy_works_however_many_references_remain():
    learn = gpud.learner(lambda: Box(part=Box()))
    part, method = learn.part, learn.echo
    assert gpud.destroy(part).verified
    for use in (
        lambda: learn.part,
        lambda: part.echo(1),
        lambda: method(1),
        lambda: gpud.fetch(learn),
    ):
        with pytest.raises(gpud.LearnerDestroyed, match="it was destroyed"):
            use()


def test_a_name_is_replaced_only_after_the_old_learner_is_gone():
    old = gpud.learner(Box, name="net")
    old.run(take_host, 200 * MIB)
    old_pid = gpud.info(old).pid
    new = gpud.learner(lambda: Box(overlapped=os.path.exists(f"/proc/{old_pid}")), name="net")
    assert new.overlapped is False
    with pytest.raises(gpud.LearnerDestroyed, match="a new learner took its name"):
        old.echo(1)
    assert old.destroy().freed_bytes >= 200 * MIB


def test_a_learner_is_a_context_manager():
    with pytest.raises(KeyError), gpud.learner(Box) as learn:
        pid = gpud.info(learn).pid
        raise KeyError
    assert is_gone(pid)


def test_a_script_that_exits_has_given_its_memory_back():
    client = start_script("learn = gpud.learner(dict); print(gpud.info(learn).pid)")
    pid = int(client.stdout.readline())
    assert client.wait() == 0
    assert is_gone(pid)
    assert client.communicate() == ("", "")


#: Runs a command where pidfd_open fails with ENOSYS, as under gVisor and before Linux 5.3.
WITHOUT_PIDFDS = """
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 434), (0x06, 0, 0, 0x50000 | 38), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_reclaiming_needs_no_pidfds(serve, tmp_path, fifo):
    serve("--no-cgroup", wrapper=[sys.executable, "-c", WITHOUT_PIDFDS])
    learn = gpud.learner(Box)
    with pytest.raises(OSError, match="not implemented"):
        learn.run(os.pidfd_open, 1)
    learn.run(grow_unruly_tree, tmp_path / "lock")
    assert learn.destroy().verified
    assert is_unlocked(tmp_path / "lock")

    source = "import workloads; gpud.learner(workloads.sleep_for_ever, sys.argv[1])"
    client = start_script(source, fifo, stderr=subprocess.DEVNULL)
    worker = int(fifo.read_text())
    client.kill()
    wait_for_exit(worker)
    client.communicate()


def test_named_shared_memory_goes_with_its_worker():
    def make():
        from multiprocessing import shared_memory

        return shared_memory.SharedMemory(create=True, size=MIB)

    learn = gpud.learner(make)
    path = f"/dev/shm/{learn.name}"
    assert os.path.exists(path)
    learn.destroy()
    assert not os.path.exists(path)
