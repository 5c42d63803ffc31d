"""What a parked learner's owner can still do during a drain."""

import gpud
import pytest
from administration import configure
from support import cli, status
from workloads import Box, own_gpu


def states():
    return [each["state"] for each in status()["learners"]]


def test_a_parked_learner_comes_back_on_cpu_but_no_new_one_starts(serve):
    serve()
    learn = gpud.learner(Box, kwargs={"steps": 7})
    gpud.park(learn)
    cli("drain")
    assert learn.steps == 7
    with pytest.raises(gpud.NotAdmitted, match="admission is stopped"):
        gpud.learner(Box)


def test_a_learner_of_a_gpu_is_read_through_a_copy_and_stays_as_it_was(gpus, folder):
    gpus.serve("--config", configure(folder, "[quota]\nlearners = 1"))
    learn = gpud.learner(Box, kwargs={"part": Box(steps=7), "hypers": {}}, device="cuda:2")
    part, hypers = learn.part, learn.hypers
    gpud.park(learn)
    cli("drain")
    hypers["lr"] = 0.1
    with pytest.raises(gpud.NotAdmitted, match=r"(?s)admission is stopped.*gpud.fetch"):
        learn.echo(1)
    assert (gpud.fetch(learn).hypers, gpud.fetch(part).steps) == ({"lr": 0.1}, 7)
    shared = gpud.share(part)
    assert states() == ["parked"]
    cli("drain", "--cancel")
    assert (learn.run(own_gpu), learn.hypers) == (2, {"lr": 0.1})
    assert learn.run(getattr, shared, "steps") == part.steps == 7


def test_a_learner_of_a_gpu_can_move_to_cpu(gpus):
    gpus.serve()
    learn = gpud.learner(Box)
    cli("drain")
    gpud.move(learn, "cpu")
    assert (learn.echo(1), gpud.info(learn).devices[0]) == (1, "cpu")
