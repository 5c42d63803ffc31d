"""Machines whose driver withholds figures: containers, WSL2 and integrated GPUs."""

import os

import gpud
import pytest
from support import cli
from workloads import GIB, Box, take_gpu

NO_LEARNER_FIGURE = "host_pids", "hide_pids", "no_bytes"


def assert_spare(amount):
    with pytest.raises(gpud.NotAdmitted, match=f"cuda:0 has {amount} of 16.0 GiB spare"):
        gpud.learner(Box, memory="16G", queue_timeout=0)


@pytest.mark.parametrize("setting", NO_LEARNER_FIGURE)
def test_a_reservation_counts_once_without_a_figure_for_its_learner(gpus, setting):
    gpus.set("count", 1)
    gpus.set("foreign", 2 * GIB)
    gpus.set(setting)
    daemon = gpus.serve()
    first = gpud.learner(Box, memory="6G")
    first.run(take_gpu, 5 * GIB)
    assert gpud.info(first).used_bytes is None
    assert_spare("8.0 GiB")
    daemon.process.terminate()
    daemon.process.wait()
    daemon.start()
    assert_spare("8.0 GiB")
    assert gpud.learner(Box, memory="8G", queue_timeout=0).echo(1) == 1


def test_it_still_counts_once_when_an_earlier_learner_and_the_daemon_have_gone(gpus):
    gpus.set("count", 1)
    gpus.set("hide_pids")
    daemon = gpus.serve()
    first = gpud.learner(Box, memory="6G")
    first.run(take_gpu, 5 * GIB)
    second = gpud.learner(Box, memory="6G")
    second.run(take_gpu, 5 * GIB)
    assert_spare("4.0 GiB")
    first.destroy()
    assert_spare("10.0 GiB")
    daemon.process.terminate()
    daemon.process.wait()
    daemon.start()
    assert_spare("10.0 GiB")


def test_a_hidden_neighbours_growth_is_not_taken_for_a_learner_without_cuda(gpus):
    gpus.set("count", 1)
    gpus.serve()
    idle = gpud.learner(Box, memory="6G")
    gpus.set("foreign", 4 * GIB)
    assert_spare("6.0 GiB")
    assert idle.echo(1) == 1


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        *[([each], 0, "1.4 GiB back to cuda:0\nnot measured: each") for each in NO_LEARNER_FIGURE],
        (["no_memory"], 0, "not measured: the device's memory"),
        (["numa"], 0, "not measured: the return of its memory, since this GPU is a NUMA node"),
        (["host_pids", "late"], 1, "the memory in use fell by only 0 B"),
    ],
)
def test_doctor_checks_what_it_can_and_names_the_rest(gpus, settings, code, words):
    gpus.serve()
    for each in settings:
        gpus.set(each)
    done = cli("doctor", check=False, env=os.environ | gpus.env)
    assert words in done.stdout + done.stderr
    assert done.returncode == code
