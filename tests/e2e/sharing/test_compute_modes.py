"""GPUs that take one process or none, and MPS."""

import os
import shutil
import subprocess
import sys

import gpud
import pytest
from support import ROOT, eventually, is_gone, start_script, status
from workloads import GIB, MIB, Box, fork_child, take_gpu

PROHIBITED, EXCLUSIVE_PROCESS = 2, 3


def test_a_gpu_that_takes_one_process_queues_the_second_learner(gpus, background):
    gpus.set("count", 1)
    gpus.set("mode-0", EXCLUSIVE_PROCESS)
    gpus.serve()
    first = gpud.learner(Box)
    second = background(gpud.learner, Box)
    (wait,) = eventually(lambda: [each["wait"] for each in status()["learners"] if each["wait"]])
    assert "takes one process at a time" in wait["reason"]
    first.run(take_gpu, GIB)
    first.destroy()
    second.result().run(take_gpu, GIB)
    assert second.result().destroy().freed_bytes == GIB


def test_a_strangers_small_context_takes_such_a_gpu_too(gpus):
    gpus.set("mode-0", EXCLUSIVE_PROCESS)
    gpus.serve()
    stranger = take_gpu(8 * MIB, gpu=0)
    assert gpud.info(gpud.learner(Box)).devices == ["cuda:1"]
    with pytest.raises(gpud.NotAdmitted, match="EXCLUSIVE_PROCESS"):
        gpud.learner(Box, device=0, queue_timeout=0)
    os.close(stranger)


def test_a_prohibited_gpu_is_avoided_and_named(gpus):
    gpus.set("mode-0", PROHIBITED)
    gpus.serve()
    assert gpud.info(gpud.learner(Box)).devices == ["cuda:1"]
    with pytest.raises(gpud.DaemonError, match="compute mode is PROHIBITED"):
        gpud.learner(Box, device=0)


@pytest.fixture
def mps(gpus, monkeypatch, tmp_path):
    """One GPU under MPS, set up as NVIDIA advises."""
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{ROOT}/tests/sim/mps_control.py"')
    control.chmod(0o755)
    # Any process will do that has the server's name.
    (tmp_path / "nvidia-cuda-mps-server").symlink_to(shutil.which("sh"))
    with subprocess.Popen([tmp_path / "nvidia-cuda-mps-server"], stdin=subprocess.PIPE) as server:
        settings = {"count": 1, "mode-0": EXCLUSIVE_PROCESS, "mps": "", "terminated": ""}
        for name, value in (settings | {"control": server.pid}).items():
            gpus.set(name, value)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(gpus.folder))
        gpus.serve()
        yield gpus


def terminated(mps):
    return set((mps.folder / "terminated").read_text().splitlines())


def test_a_gpu_is_shared_before_mps_has_its_first_client(mps):
    (mps.folder / "mps").unlink()
    learners = [gpud.learner(Box, queue_timeout=0) for _ in range(2)]
    assert [each.echo(1) for each in learners] == [1, 1]


def test_an_mps_client_is_terminated_before_it_is_killed(mps):
    neighbour = gpud.learner(Box)
    neighbour.run(take_gpu, GIB)
    learn = gpud.learner(Box, queue_timeout=0)
    learn.run(take_gpu, GIB)
    pids = gpud.info(learn).pid, learn.run(fork_child, lambda: take_gpu(GIB))
    receipt = learn.destroy()
    assert (receipt.verified, receipt.freed_bytes) == (True, 2 * GIB)
    assert terminated(mps) == {f"{pid} alive" for pid in pids}


def test_so_is_one_whose_owner_has_died(mps, watch):
    events = watch()
    with start_script("""
        from workloads import Box, take_gpu
        (learn := gpud.learner(Box)).run(take_gpu, 1 << 30)
        print(gpud.info(learn).pid)
        input()
        """) as owner:
        pid = int(owner.stdout.readline())
        owner.kill()
    events.learner("ended")
    assert terminated(mps) == {f"{pid} alive"}


def test_a_control_daemon_that_hangs_stops_no_kill(mps):
    mps.set("mps_hang")
    learn = gpud.learner(Box)
    learn.run(take_gpu, GIB)
    pid, receipt = gpud.info(learn).pid, learn.destroy()
    assert receipt.verified and is_gone(pid)
    assert 3 <= receipt.seconds < 10


def test_a_server_whose_pid_means_something_else_here_is_left_alone(mps):
    mps.set("control", os.getpid())
    learn = gpud.learner(Box)
    learn.run(take_gpu, GIB)
    assert learn.destroy().verified
    assert terminated(mps) == set()
