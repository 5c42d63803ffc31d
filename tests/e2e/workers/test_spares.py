"""What a worker that was forked ahead of need does while it waits."""

import gc
import os
import sys

import gpud
import psutil
import pytest
from gpud._system import memory
from support import eventually
from test_workers import fork_server, preload  # noqa: F401
from workloads import Box


def faults(pid):
    with open(f"/proc/{pid}/stat") as file:
        return int(file.read().rpartition(")")[2].split()[7])


def faults_of_a_start(server):
    """Those that the next learner takes once it is asked for."""

    def waiting():
        workers = [each for keeper in server.children() for each in keeper.children()]
        asleep = [each.pid for each in workers if each.status() == psutil.STATUS_SLEEPING]
        return len(asleep) == 2 and {pid: faults(pid) for pid in asleep}

    before = eventually(waiting)
    with gpud.learner(Box) as learn:
        pid = gpud.info(learn).pid
        return faults(pid) - before[pid]


def test_later_workers_have_the_pages_that_the_first_one_needed(serve):
    if memory.advise(0, 0, memory.MADV_POPULATE_WRITE):
        pytest.skip("this kernel cannot take page faults ahead")
    serve()
    with gpud.learner(Box) as first:
        server = fork_server(first)
    # The first two of these were forked before that one had answered.
    early, _, late = (faults_of_a_start(server) for _ in range(3))
    # About 850 are saved. Both also pay for whatever this process's imports make a worker do.
    assert late < early - 400


def test_a_workers_end_leaves_what_its_servers_finalizers_would_remove(preload):  # noqa: F811
    preload("import tempfile\nFOLDER = tempfile.TemporaryDirectory()")
    path = gpud.isolated(lambda: sys.modules["heavy"].FOLDER.name)()
    os.rmdir(path)


@pytest.mark.parametrize("source", ["", "import gc; gc.set_threshold(123)"])
def test_a_worker_collects_garbage_as_often_as_a_new_interpreter(preload, source):  # noqa: F811
    preload(source)
    assert gpud.isolated(gc.get_threshold)()[0] == (123 if source else gc.get_threshold()[0])
