"""Typed calls give what a plain loop gives with the data as it was saved, or refuse."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import cli
from training import daemon, losses, module_daemon, report, train

SOURCE = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(1, 1)

    def forward(self, x):
        return self.layer(self.function(x))

plain = lambda: Net(lambda x: x)
ids = lambda: Net(lambda x: (x % 7).float())
times = lambda: Net(lambda x: (x - 1.7e9).float())
flags = lambda: Net(lambda x: (~x).float())
pixels = lambda: Net(lambda x: x / 255 if x.dtype == torch.uint8 else x)

class Norms(nn.Sequential):
    def __init__(self):
        frozen = nn.BatchNorm1d(1).requires_grad_(False)
        super().__init__(frozen, *(nn.BatchNorm1d(1) for _ in range(3)))

    def train(self, mode=True):
        super().train(mode)
        self[3].eval()
        return self

def partly():
    model = Norms()
    model[0].eval(), model[1].eval()
    return model

def loaded():
    return Norms().eval()

class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("last", torch.zeros(0))

    def forward(self, x):
        if self.training:
            self.total += x.sum()
            self.last = x.flatten().clone()
        return super().forward(x)

class Remembering(Averaging):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.total += x.sum()
        return x * self.calls + self.total

scripted = lambda: torch.jit.script(nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1)))

def squeezing(outputs, targets):
    return (outputs.squeeze(1) - targets).square().mean()

def late(outputs, targets):
    return (outputs - (targets - 1.7e9)).square().mean()
"""
STEPS = np.arange(8)[:, None]
X, Y = STEPS.astype("f4"), STEPS[:, 0].astype("f4") ** 2


@pytest.fixture(autouse=True)
def source(daemon):
    Path("net.py").write_text(SOURCE)
    np.savez("data.npz", x=X, y=Y)


def create(entry, *flags, loss="mse"):
    """Returns the same model, built here."""
    # Replacing it would first park it, which takes seconds.
    cli("destroy", "--all")
    cli("create", "net", "--model", f"net.py:{entry}", "--seed", 0, "--loss", loss, *flags)
    build = runpy.run_path("net.py")[entry]
    torch.manual_seed(0)
    return build()


def weights():
    cli("export", "net", "-o", "weights")
    return safetensors.torch.load(Path("weights").read_bytes())


@pytest.mark.parametrize(("entry", "updated"), [("partly", [2]), ("loaded", [1, 2])])
def test_modules_that_were_frozen_stay_frozen(entry, updated):
    create(entry)
    train("net", "--data", "data.npz", "--epochs", 2, "--valid", "data.npz")
    after = weights()
    assert [at for at in range(4) if after[f"{at}.num_batches_tracked"]] == updated


def test_inputs_arrive_exactly_or_are_refused():
    big = (1 << 40) + STEPS
    for entry, x in (("ids", big), ("times", 1.7e9 + STEPS / 4), ("flags", STEPS > 3)):
        model = create(entry)
        np.savez("data.npz", x=x, y=Y)
        cli("predict", "net", "--data", "data.npz", "-o", "out.npy")
        expected = model(torch.tensor(x)).detach()
        assert np.array_equal(np.load("out.npy"), expected)
        loss = torch.nn.functional.mse_loss(expected, torch.tensor(Y)[:, None]).item()
        assert losses("net", "--data", "data.npz", "--no-shuffle") == [loss]
    for entry, x, message in (
        ("plain", np.r_[STEPS[1:], big[1:2]], "has 1099511627777, which would become"),
        ("pixels", STEPS.astype("u1"), "as uint8 than as float32"),
    ):
        create(entry)
        np.savez("data.npz", x=x, y=Y)
        assert message in cli("train", "net", "--data", "data.npz", check=False).stderr


@pytest.mark.parametrize(("name", "y"), [("squeezing", Y), ("late", 1.7e9 + STEPS / 4)])
def test_a_loss_function_gets_targets_that_it_does_not_broadcast_or_round(name, y):
    outputs = create("plain", loss=name)(torch.tensor(X))
    np.savez("data.npz", x=X, y=y)
    expected = runpy.run_path("net.py")[name](outputs, torch.tensor(y)).item()
    assert report("evaluate", "net", "--data", "data.npz")["loss"] == expected


def test_other_data_begins_an_epoch_and_the_same_data_goes_on():
    def epochs(data, *flags):
        steps = train("net", "--data", data, "--batch-size", 2, "--no-shuffle", *flags)
        return [each["epoch"] for each in steps]

    np.savez("inputs.npz", x=X + 1, y=Y)
    np.savez("targets.npz", x=X + 1, y=Y + 1)
    np.savez_compressed("again.npz", x=np.asfortranarray(X + 1), y=Y + 1)
    create("plain")
    assert epochs("data.npz", "--steps", 1) == [1]
    assert epochs("inputs.npz", "--steps", 1) == [2]
    assert epochs("targets.npz", "--steps", 1) == [3]
    cli("export", "net", "--optimizer-state", "-o", "saved")
    assert epochs("again.npz") == [3, 3, 3]
    create("plain", "--weights", "saved")
    assert epochs("data.npz") == [4, 4, 4, 4]


def test_trying_the_model_leaves_no_trace_in_it():
    expected = create("Remembering")(torch.tensor(X))
    np.savez("data.npz", x=X.astype("u1"))
    cli("predict", "net", "--data", "data.npz", "-o", "out.npy")
    assert np.array_equal(np.load("out.npy"), expected)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [("Averaging", {"total": 15, "last": [3, 4, 5]}), ("scripted", {"0.num_batches_tracked": 2})],
)
def test_a_failed_step_changes_no_buffer(entry, expected):
    create(entry)
    np.savez("data.npz", x=np.r_[X[:7], [[np.nan]]].astype("f4"), y=Y)
    flags = "--data", "data.npz", "--batch-size", 3, "--no-shuffle"
    assert "not finite" in cli("train", "net", *flags, check=False).stderr
    after = weights()
    assert {name: after[name].tolist() for name in expected} == expected
