"""A run that resumes from a file is exact even if its model keeps state outside its state_dict."""

# ruff: noqa: F401  (fixtures are imported by name)

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import cli
from training import daemon, losses, module_daemon

SOURCE = """\
import collections, dataclasses, types
import numpy as np, torch
from torch import nn

class Config:
    mode = None

STEP, RNG = 0, np.random.default_rng(1)

@dataclasses.dataclass(slots=True)
class Tally:
    total: float = 0

def counter():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick

class Elsewhere(nn.Module):
    calls = 0

    def __init__(self, weight):
        super().__init__()
        self.tick, self.inner = counter(), types.SimpleNamespace(tallies=[Tally()])
        self.draws, self.cache = [np.random.default_rng(2)], {}
        self.seen, self.previous = collections.defaultdict(list), weight.detach()
        self.log = self.same_log = []

    def forward(self, x):
        global STEP
        STEP += 1
        Elsewhere.calls += 1
        self.inner.tallies[0].total += RNG.random() + self.draws[0].random()
        self.seen["x"].append(1), self.log.append(1)
        self.previous = self.previous * 0 + STEP
        ones = self.cache.setdefault((x.dtype, x.device), torch.ones(1))
        counts = STEP, self.calls, self.tick(), len(self.seen["x"]), len(self.same_log)
        return x + ones * (sum(counts) + self.inner.tallies[0].total) / 9

class Net(nn.Module):
    steps, _is_hooked = 0, False

    def __init__(self, reads_last=False):
        super().__init__()
        self.rnn, self.head = nn.GRU(1, 2), nn.utils.weight_norm(nn.Linear(2, 1))
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.hidden, self.recent = None, collections.deque(maxlen=2)
        self.rng, self.noise = np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.config, self.scale = Config(), np.ones(1, "f4")
        self.bias, self.last, self.reads_last = self.head.bias.detach(), None, reads_last
        self.elsewhere = Elsewhere(self.rnn.bias_ih_l0)

    def forward(self, x):
        if not self._is_hooked:
            self._is_hooked = True
            self.head.register_forward_hook(lambda layer, x, y: y + 1)
        self.steps += 1
        self.config.mode = self.config.mode or float(x.sum())
        self.mean += x.mean() / 8
        self.scale *= 0.9
        self.recent.append((self.steps, np.float32(self.rng.random())))
        x = x * float(self.scale[0]) - self.mean + torch.rand(1, generator=self.noise)
        outputs, hidden = self.rnn(x + float(self.recent[0][1]), self.hidden)
        self.hidden = hidden.detach()
        if self.reads_last and self.last is not None:
            outputs = outputs + self.last.mean.detach().mean()
        self.last = torch.distributions.Normal(outputs, 1)
        return self.elsewhere(self.head(outputs)) + self.steps / self.config.mode + self.bias
"""
DATA = "--data", "data.npz", "--batch-size", 2, "--steps"


@pytest.fixture(autouse=True)
def source(daemon):  # noqa: F811
    Path("net.py").write_text(SOURCE)
    x = np.arange(1, 9, dtype="f4")[:, None]
    np.savez("data.npz", x=x, y=x**2)


def create(name, *flags):
    cli("create", name, "--model", "net.py:Net", "--seed", 0, "--loss", "mse", *flags)


@pytest.mark.slow
def test_a_models_attributes_resume_exactly_or_are_refused():
    create("first")
    losses("first", *DATA, 3, "--checkpoint", "one.safetensors")
    unbroken = losses("first", *DATA, 4)
    create("second", "--weights", "one.safetensors")
    resumed = losses("second", *DATA, 2, "--checkpoint", "two.pt")
    create("third", "--weights", "two.pt")
    cli("park", "third")
    resumed += losses("third", *DATA, 1, "--checkpoint", "three.pt")
    create("fourth", "--weights", "three.pt")
    assert resumed + losses("fourth", *DATA, 1) == unbroken
    assert "head.bias" in load_file("one.safetensors")
    assert "head.bias" in torch.load("two.pt", weights_only=True)

    create("reader", "--weights", "two.pt", "--arg", "reads_last=true")
    error = cli("train", "reader", *DATA, 1, check=False).stderr
    assert "training has changed model.last" in error
    assert "--partial-weights" in error
