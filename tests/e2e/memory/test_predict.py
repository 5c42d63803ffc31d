"""gpud.predict, and what it shares with the gRPC API's predict."""

import collections
import dataclasses
import json
import sys
import uuid
import weakref

import cloudpickle
import gpud
import numpy as np
import pytest
import torch
from support import cli
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import Box

cloudpickle.register_pickle_by_value(sys.modules[__name__])

X = torch.linspace(-1, 1, 70 * 4).view(70, 4)
Y = torch.arange(70) % 3
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network():
    layers = nn.ReLU(inplace=True), nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()
    return nn.Sequential(*layers)


def same(left, right):
    torch.testing.assert_close(left, right)
    assert type(left) is type(right)


def test_every_kind_of_data_gives_the_outputs_of_eval_mode_and_changes_nothing():
    model = network()
    model[3].eval()
    learn = gpud.learner(Box(model=model, x=X))
    with torch.no_grad():
        expected = model.eval()(X.clone())
    pairs = TensorDataset(X, Y)
    for data, batch_size in (
        (X, None),
        (X, 1),
        (X.double().numpy(), 69),
        (gpud.share(X), 1000),
        (gpud.share((X, Y)), 8),
        (pairs, 8),
        (DataLoader(pairs, 9), None),
        (DataLoader(X, 50), 7),
        (gpud.apply(learn, lambda box: DataLoader(TensorDataset(box.x), 16)), None),
    ):
        outputs = gpud.predict(learn, data, batch_size=batch_size)
        same(outputs, expected)
        assert not outputs.requires_grad
    same(gpud.predict(learn.model, X), expected)
    same(gpud.predict(gpud.apply(learn.model, torch.jit.script), X), expected)
    same(learn.x, X)
    after = gpud.fetch(learn.model)
    assert [each.training for each in after.modules()] == [True, True, True, True, False]
    assert after[2].num_batches_tracked == 0


def test_tuples_and_dicts_of_outputs_keep_their_form():
    def outputs(x):
        nested = {"sum": x.sum(1).squeeze(), "both": [x, None], "pair": Pair(x - 1, x + 1)}
        return x.argmax(1), nested, Output(x * 2), x.max(1)

    learn = gpud.learner(Model(outputs))
    for data in (X, DataLoader(X, 23)):
        labels, nested, record, best = gpud.predict(learn, data, batch_size=23)
        same((labels, nested), outputs(X)[:2])
        same(nested["pair"].high, X + 1)
        same(record.logits, X * 2)
        same(best.indices, labels)
        assert record.loss is None


def test_a_model_gets_the_inputs_that_it_asks_for():
    class Two(nn.Module):
        def forward(self, x, mask, labels=None):
            assert labels is None
            return x * mask

    learn, mask = gpud.learner(Two), X > 0
    rows = [{"x": x, "mask": m, "labels": 1, "file": "a"} for x, m in zip(X, mask, strict=True)]
    for data in ((X, mask, Y), {"mask": mask, "x": X, "labels": Y}, DataLoader(rows, 8)):
        same(gpud.predict(learn, data), X * mask)
    learn = gpud.learner(Model(lambda batch: batch["image"] + 1))
    same(gpud.predict(learn, {"image": X}), X + 1)


def test_no_batch_or_output_outlives_its_turn():
    class Watchful(nn.Module):
        def __init__(self):
            super().__init__()
            self.earlier, self.sizes = [], []

        def forward(self, x):
            assert not torch.is_grad_enabled()
            assert not any(each() is not None for each in self.earlier)
            outputs = x + 1, x + 2
            self.earlier += map(weakref.ref, (x, *outputs))
            self.sizes.append(len(x))
            return {"outputs": outputs}

    learn = gpud.learner(Watchful)
    gpud.predict(learn, X)
    gpud.predict(learn, DataLoader(X, 40), batch_size=25)
    assert learn.sizes == [32, 32, 6, 25, 15, 25, 5]


def test_what_cannot_be_predicted_is_refused_and_the_mode_is_restored():
    learn = gpud.learner(Model(None))
    for function, data, batch_size, message in (
        (abs, X, 0, "batch_size cannot be 0"),
        (abs, X, 2.5, "batch_size cannot be 2.5"),
        (abs, [X], 8, "cannot take a list"),
        (abs, X[:0], 8, "no examples"),
        (abs, DataLoader([]), 8, "no examples"),
        (abs, np.array(["a"]), 8, "cannot be a tensor"),
        (abs, {"a": X, "b": X[:5]}, 8, "different lengths: 5, 70"),
        (lambda x: {"loss": x.sum()}, X, 8, r"shape \(\) in output\['loss'\] for a batch of 8"),
        (lambda x: x @ x.T, X, 64, r"\(64,\) and then \(6,\)"),
        (lambda x: (x, "text"), X, 8, r"str in output\[1\]"),
        (lambda x: {len(x): x}, X, 8, "different outputs"),
        (lambda x: None, X, 8, "no tensor"),
    ):
        learn.function = function
        with pytest.raises(gpud.InvalidRequest, match=message) as caught:
            gpud.predict(learn, data, batch_size)
        assert caught.value.hint
    learn.function = lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError):
        gpud.predict(learn, X)
    assert learn.training

    learn = gpud.learner(Box(student=network(), teacher=network()))
    with pytest.raises(gpud.InvalidRequest, match='several models in this Box: "student", "te'):
        gpud.predict(learn, X)
    learn.teacher = nn.MSELoss()
    assert gpud.predict(learn, X).shape == (70, 3)


def test_a_fastai_learner_predicts_and_reports():
    def make():
        from fastai.basics import DataLoaders, Learner

        items = list(zip(X, Y, strict=True))
        loaders = DataLoaders.from_dsets(items[:40], items[40:], bs=8, num_workers=0)
        learner = Learner(loaders, network(), nn.CrossEntropyLoss())
        learner.fit(1)
        return learner

    learn = gpud.learner(make)
    expected = gpud.apply(learn, lambda it: it.model.eval()(X[40:].clone()).detach())
    same(gpud.predict(learn, learn.dls.valid), expected)
    report = gpud.memory(learn, libraries=False)
    weight = next(each for each in report.tensors if "learner.model[1].weight" in each.paths)
    assert weight.group == "parameters"
    assert report.groups["optimizer state"] == 2 * report.groups["parameters"] == 2 * 4 * (15 + 6)


SOURCE = """
import torch

class build(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        if len(x) == 13:
            scratch = torch.ones(1 << 20)
            torch.empty(1 << 60, dtype=torch.uint8)
        return {"logits": super().forward(x), "extra": (x.sum(1),)}
"""


def test_a_typed_learner_predicts_the_same_through_python_and_the_cli(tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    np.save(tmp_path / "x.npy", X.numpy())
    name = f"typed-{uuid.uuid4().hex[:8]}"
    run = ("predict", name, "--data", "x.npy", "-o", "out.npz", "--batch-size")
    cli("create", name, "--model", "model.py", "--python", sys.executable, cwd=tmp_path)
    try:
        cli(*run, 16, cwd=tmp_path)
        saved, outputs = np.load(tmp_path / "out.npz"), gpud.predict(gpud.attach(name), X, 16)
        assert list(saved) == ["logits", "extra.0"]
        assert np.array_equal(saved["logits"], outputs["logits"])
        same(outputs["extra"], (X.sum(1),))
        report = json.loads(cli("memory", name, "--json").stdout)
        assert list(report) == [field.name for field in dataclasses.fields(gpud.MemoryReport)]
        assert ["learner.model.weight"] in [each["paths"][:1] for each in report["tensors"]]
        assert "4.0 MiB  <forward()>.scratch" in cli(*run, 13, cwd=tmp_path, check=False).stderr
    finally:
        cli("destroy", name)
