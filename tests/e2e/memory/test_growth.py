"""The warning on growth, and out-of-memory errors."""

import collections
import functools
import sys

import cloudpickle
import gpud
import numpy as np
import pytest
import torch
from measured import Trainer, block, paths_by_size, quick_report
from workloads import GIB, MIB, Box, take_gpu

cloudpickle.register_pickle_by_value(sys.modules[__name__])

GROWS = "grows from call to call"


def keep_outputs(trainer):
    trainer.step()
    trainer.history.append(block())


def keep_graphs(trainer):
    trainer.total = getattr(trainer, "total", 0) + trainer.loss(rows=512)


def concatenate(trainer):
    trainer.seen = torch.cat([getattr(trainer, "seen", block()), block()])


@pytest.mark.parametrize(
    ("leak", "finding"),
    [
        (keep_outputs, "`learner.history` gains 1.0 MiB a call"),
        (keep_graphs, "mostly autograd graphs"),
        (concatenate, "`learner.seen` gains 1.0 MiB a call"),
    ],
)
def test_steady_growth_is_warned_of_once_and_by_name(leak, finding, capfd):
    learn = gpud.learner(Trainer)
    for _ in range(45):
        gpud.apply(learn, leak)
    err = capfd.readouterr().err
    assert err.count(GROWS) == 1
    assert finding in err


def test_a_leak_that_begins_late_is_named_and_not_its_owner(capfd):
    learn = gpud.learner(Box, kwargs={"history": []})
    # Growth that levels off, so that a census is taken while the list is empty.
    for mib in range(1, 10):
        gpud.apply(learn, lambda box, mib: setattr(box, "scratch", block(40 + mib)), mib)
    for _ in range(45):
        gpud.apply(learn, lambda box: box.history.append(block(8)))
    assert "`learner.history` gains 8.0 MiB a call" in capfd.readouterr().err


def test_ordinary_training_and_bounded_caches_are_not_warned_of(capfd):
    def step(trainer, number):
        if number == 0:
            trainer.recent, trainer.cache = collections.deque(maxlen=50), {}
            trainer.cached = functools.lru_cache(50)(lambda _: block())
        trainer.step(rows=16 * (number + 1))
        trainer.history.append(trainer.loss().detach())
        trainer.recent.append(block())
        trainer.cached(number)
        trainer.cache[number % 12] = block()

    learn = gpud.learner(Trainer)
    for number in range(70):
        gpud.apply(learn, step, number)
    assert GROWS not in capfd.readouterr().err


@pytest.mark.filterwarnings("error::gpud.Warning")
def test_the_warning_never_costs_a_call_its_result(capfd):
    learn = gpud.learner(list)
    for count in range(30):
        assert gpud.apply(learn, lambda kept: kept.append(block()) or len(kept)) == count + 1
    assert "`learner` gains" in capfd.readouterr().err


def test_an_out_of_memory_error_keeps_its_type_and_names_holders_and_neighbours():
    def step(trainer):
        trainer.history += [block(2) for _ in range(3)]
        activations = block(9)
        return activations, torch.empty(1 << 60, dtype=torch.uint8)

    _neighbour, learn = gpud.learner(Box, name="neighbour"), gpud.learner(Trainer)
    with pytest.raises(RuntimeError, match="can't allocate memory") as caught:
        gpud.apply(learn, step)
    assert (type(caught.value), len(caught.value.args)) == (RuntimeError, 1)
    assert vars(caught.value) == {}
    lines = [" ".join(line.split()) for line in str(caught.value).splitlines()]
    at = lines.index("9.0 MiB <step()>.activations")
    assert lines[at + 1] == "6.0 MiB learner.history (3 tensors)"
    assert any("learner neighbour (Box), pid" in line for line in lines)
    assert 9 * MIB not in paths_by_size(quick_report(learn, top=1))

    with pytest.raises(MemoryError, match="Unable to allocate") as caught:
        gpud.apply(learn, lambda _: np.empty(1 << 58))
    assert "learner.history" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match=r"^invalid literal.*'x'$"):
        gpud.apply(learn, lambda _: int("x"))


def test_on_a_gpu_the_error_names_that_gpus_other_users(gpus):
    def fail():
        raise RuntimeError("CUDA out of memory")

    gpus.serve()
    learn, near, far = (
        gpud.learner(Box, name=name, device=f"cuda:{index}")
        for name, index in (("mine", 1), ("near", 1), ("far", 2))
    )
    near.run(take_gpu, 3 * GIB)
    far.run(take_gpu, GIB)
    learn.run(take_gpu, GIB)
    with pytest.raises(RuntimeError, match=r"3\.0 GiB  learner near \(Box\)") as caught:
        learn.run(fail)
    assert "far" not in str(caught.value)
    assert "mine" not in str(caught.value)
    report = gpud.memory(learn)
    assert (report.device, report.used_bytes, report.context_bytes) == ("cuda:1", GIB, GIB)
