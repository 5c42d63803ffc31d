"""GPUs that also drive a screen, or share the host's memory."""

import os

import gpud
import pytest
from workloads import GIB, MIB, Box, take_gpu


@pytest.fixture
def desktop(gpus):
    gpus.set("count", 1)
    gpus.set("display", 2 * GIB)
    gpus.serve()
    return gpus


@pytest.mark.parametrize("setting", ["none", "no_bytes", "hide_pids"])
def test_the_whole_of_a_desktops_gpu_can_be_had(desktop, setting):
    desktop.set(setting)
    gpud.learner(Box, exclusive=True, queue_timeout=0).destroy()
    whole = gpud.learner(Box, memory="100%", queue_timeout=0)
    assert gpud.info(whole).limit_bytes == 14 * GIB
    whole.destroy()
    first = gpud.learner(Box, memory="50%", queue_timeout=0)
    first.run(take_gpu, 6 * GIB)
    assert gpud.info(gpud.learner(Box, memory="50%", queue_timeout=0)).limit_bytes == 7 * GIB


@pytest.mark.parametrize("setting", ["none", "no_bytes"])
def test_a_job_beside_the_display_is_still_waited_for(desktop, setting):
    desktop.set(setting)
    desktop.set("foreign", GIB)
    with pytest.raises(gpud.NotAdmitted, match=r"no room within 0s.*other processes"):
        gpud.learner(Box, exclusive=True, queue_timeout=0)


def test_what_cannot_fit_beside_the_display_is_refused_at_once(desktop):
    with pytest.raises(gpud.NotAdmitted, match=r"cuda:0 has 14.0 GiB beside its display"):
        gpud.learner(Box, memory="15G", queue_timeout="30s")


def test_all_of_a_gpu_leaves_out_the_little_that_counts_as_empty(gpus):
    gpus.set("foreign", 100 * MIB)
    gpus.serve()
    whole = gpud.learner(Box, device=0, memory="100%", queue_timeout=0)
    assert gpud.info(whole).limit_bytes == 16 * GIB - 100 * MIB


def test_the_hosts_own_memory_does_not_keep_an_integrated_gpu_busy(gpus):
    gpus.set("count", 1)
    gpus.set("no_memory")
    gpus.serve()
    stranger = take_gpu(300 * MIB, gpu=0)
    with pytest.raises(gpud.NotAdmitted, match="no room within 0s"):
        gpud.learner(Box, exclusive=True, queue_timeout=0)
    os.close(stranger)
    assert gpud.learner(Box, exclusive=True, memory="100%", queue_timeout=0).echo(1) == 1
