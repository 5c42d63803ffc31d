"""Requests that wait for their owner's own learners, and quotas that are lowered."""

import gpud
import pytest
from administration import configure, reload
from support import cli, eventually, status
from workloads import GIB, Box, take_gpu


def waits():
    return {each["name"]: each["wait"]["reason"] for each in status()["learners"] if each["wait"]}


def test_who_waits_for_their_own_learner_is_told_and_holds_no_one_else_up(gpus, background):
    gpus.set("count", 1)
    gpus.serve()
    first = gpud.learner(Box, name="first", memory="60%")
    second = background(gpud.learner, Box, name="second", memory="60%")
    assert 'your own learners, such as "first"' in eventually(waits)["second"]
    third = background(gpud.learner, Box, name="third", memory="1G")
    eventually(lambda: "third" in waits())
    cli("run", "--memory", "30%", "--queue-timeout", "0", "true")
    gpud.park(first)
    assert (second.result().echo(2), third.result().echo(3)) == (2, 3)


@pytest.mark.parametrize("applied_by", ["reload", "restart"])
def test_a_lowered_quota_ends_only_the_newest_that_are_over_it(gpus, folder, applied_by):
    daemon = gpus.serve("--config", configure(folder, ""))
    learners = [gpud.learner(Box) for _ in range(4)]
    for learn, gib in zip(learners, (7, 2, 3, 2), strict=True):
        learn.run(take_gpu, gib * GIB)
    configure(folder, '[quota]\ndevice_memory = "10G"')
    if applied_by == "reload":
        reload(daemon)
    else:
        daemon.process.terminate()
        daemon.process.wait()
        daemon.start()
    eventually(lambda: len(status()["learners"]) <= 2)
    assert [learn.echo(1) for learn in learners[:2]] == [1, 1]
    with pytest.raises(gpud.MemoryLimitExceeded, match=r"quota is 10.0 GiB"):
        learners[3].echo(1)
