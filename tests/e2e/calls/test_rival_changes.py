"""No change is lost to another that is made at the same time, in a library's object or a module."""

import importlib
import os
import sys
import threading

import gpud
import numpy as np
import pytest
import torch
from workloads import Box


@pytest.fixture
def side_by_side(tmp_path):
    os.mkfifo(fifo := str(tmp_path / "meet"))

    def run(change, obj):
        def trial(turn):
            os.close(os.open(fifo, (os.O_RDONLY, os.O_WRONLY)[turn]))
            change(obj, turn)

        gpud.isolated(trial).map(range(2), max_workers=2, progress=False)

    return run


def counting():
    model = torch.nn.Linear(1, 1)
    model.steps, model._state, model.seen = 0, torch.zeros(1), {}
    return model


CLASHES = {
    "gradient": lambda model, _: model.weight.sum().backward(),
    "count": lambda model, _: setattr(model, "steps", model.steps + 1),
    "entry": lambda model, _: model.seen.update(a=model.seen.get("a", 0) + 1),
    "state": lambda model, _: setattr(model, "_state", model._state + 1),
    "hook": lambda model, turn: model.register_forward_hook(lambda *_: print(turn)),
}


@pytest.mark.parametrize(
    "name", [*CLASHES][:2] + [pytest.param(n, marks=pytest.mark.slow) for n in [*CLASHES][2:]]
)
def test_calls_that_change_one_value_of_a_model_raise(side_by_side, name):
    with pytest.raises(gpud.Conflict):
        side_by_side(CLASHES[name], counting())


def test_calls_may_each_prepare_and_use_one_model(side_by_side):
    def use(model, turn):
        model.eval().double().requires_grad_(False)
        model.seen[turn], model.table, model.place = turn, torch.ones(2), torch.device("cpu")
        model[0](torch.ones(1, 2).double())

    model = torch.nn.Sequential(torch.nn.LSTM(2, 2), torch.nn.BatchNorm1d(2))
    model.seen, model.table = {}, None
    side_by_side(use, model)
    assert (model.seen, model.table.tolist(), model.training) == ({0: 0, 1: 1}, [1, 1], False)
    assert model[1].weight.dtype == model[1].running_mean.dtype == torch.float64


@pytest.mark.slow
def test_calls_may_each_fill_a_librarys_caches(side_by_side):
    import networkx
    import tokenizers

    def use(both, turn):
        assert both[0].degree[turn] and both[0].edges and both[0].nodes
        both[1].enable_truncation(4 + turn)

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    side_by_side(use, (networkx.path_graph(3), tokenizer))
    with pytest.raises(gpud.Conflict):
        side_by_side(lambda each, turn: each.add_tokens([str(turn)]), tokenizer)


def test_a_hook_on_a_weights_accumulator_is_never_missed():
    def hook(box, weight):
        box.node = weight.view_as(weight).grad_fn.next_functions[0][0]
        box.node.register_hook(print)

    learn, weight = gpud.learner(Box), torch.ones(1, requires_grad=True)
    # A graph keeps the node too.
    gpud.apply(learn, lambda box, weight: setattr(box, "loss", weight * 2), weight)
    with pytest.raises(gpud.TransferError, match="register_post_accumulate_grad_hook"):
        gpud.apply(learn, hook, weight)
    hook(_holder := Box(), weight := torch.ones(1, requires_grad=True))
    assert learn.run(lambda weight: weight.item(), weight) == 1
    with pytest.raises(gpud.TransferError, match="register_post_accumulate_grad_hook"):
        learn.run(lambda weight: weight.sum().backward(), weight)


@pytest.fixture
def tallies(tmp_path, monkeypatch):
    (tmp_path / "racing_tallies.py").write_text(
        "import numpy\n"
        "first, count, other, log, seen = 0, 0, 0, [], numpy.zeros(2)\n"
        "def step(then=tuple):\n"
        "    global first, count\n"
        "    first, count, seen[1] = first + 1, count + 1, 5\n"
        "    log.append('call')\n"
        "    then()\n"
        "def look():\n"
        "    return count, other, log[:], seen.tolist()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("racing_tallies")
    del sys.modules["racing_tallies"]


def test_a_write_to_a_module_while_a_calls_changes_are_made(tallies):
    def step_with(write):
        """Writes at the moment when `first` has its new value, as a thread might."""
        before, pending = tallies.first, [write]

        def watch(*_):
            if tallies.first != before and pending:
                pending.pop()()

        stop = threading.Event()
        (thread := threading.Thread(target=stop.wait)).start()
        sys.setprofile(watch)
        try:
            learn.run(tallies.step)
        finally:
            sys.setprofile(None)
            stop.set()
            thread.join()

    def write():
        tallies.other = tallies.seen[0] = 7

    learn = gpud.learner(Box)
    step_with(write)
    assert learn.run(tallies.look) == tallies.look() == (1, 7, ["call"], [7, 5])
    with pytest.raises(gpud.Conflict, match="count"):
        step_with(lambda: setattr(tallies, "count", 10))
    assert learn.run(tallies.look) == tallies.look() == (10, 7, ["call"] * 2, [7, 5])
    step_with(lambda: tallies.log.append("thread"))
    learn.run(tallies.step, gpud.ref(lambda: tallies.log.append("callback")))
    assert learn.run(tallies.look) == tallies.look()
    assert sorted(tallies.log) == ["call"] * 4 + ["callback", "thread"]
    assert np.array_equal(tallies.seen, [7, 5])


@pytest.mark.slow
def test_calls_may_each_evaluate_one_fastai_learner(side_by_side):
    from fastai.metrics import mae
    from fastai.test_utils import synth_learner

    side_by_side(lambda learn, turn: learn.validate(ds_idx=turn), synth_learner(metrics=mae))


def test_undoing_a_calls_change_to_a_module_that_both_have_changed(tallies):
    learn = gpud.learner(Box)
    learn.run(tallies.step, gpud.ref(lambda: setattr(tallies, "other", 7)))
    tallies.count = 0
    assert learn.run(tallies.look) == tallies.look() == (0, 7, ["call"], [0, 5])
