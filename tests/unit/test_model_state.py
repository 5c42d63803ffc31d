"""What a model keeps outside its state_dict is undone after a trial, and comes back from a file."""

import json

import pytest
import torch
from gpud._system.errors import InvalidRequest
from gpud._training import attributes, trials, undoing
from gpud._training.source import Source

CPU = torch.device("cpu")
#: Each is what `__init__` does, and an expression that `forward` returns and that changes it.
STATES = {
    "global": ("pass", "step()"),
    "global generator": ("pass", "RNG.random()"),
    "closure": ("self.tick = counter()", "self.tick()"),
    "class": ("pass", "setattr(Net, 'calls', Net.calls + 1) or Net.calls"),
    "slots in a list": ("self.all = SimpleNamespace(of=[Tally()])", "self.all.of[0].add()"),
    "generator in a dict": ("self.all = {'a': random.Random(0)}", "self.all['a'].random()"),
    "shared list": ("self.a = self.b = []", "self.a.append(0) or len(self.b)"),
    "list that was shared": ("self.a = self.b = []", "self.keep('a', self.a + [0]), [*self.b]"),
    "defaultdict": ("self.a = defaultdict(list)", "self.a[0].append(0) or len(self.a[0])"),
    "cache": ("self.a = {}", "self.a.setdefault((torch.half, CPU, len(self.a)), len(self.a))"),
    "former view": ("self.a = self.w.data", "self.keep('a', self.a + 1).item(), self.w.item()"),
}
SOURCE = """
import dataclasses, itertools, random, torch
from collections import defaultdict
from types import SimpleNamespace
STEP, RNG, CPU = 0, random.Random(0), torch.device("cpu")
def step():
    global STEP
    return (STEP := STEP + 1)
def counter(count=0):
    def tick():
        nonlocal count
        return (count := count + 1)
    return tick
@dataclasses.dataclass(slots=True)
class Tally:
    total: int = 0
    def add(self):
        self.total += 1
        return self.total
class Net(torch.nn.Module):
    calls = 0
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1))
        %s
    def keep(self, name, value):
        setattr(self, name, value)
        return value
    def forward(self):
        return %s
"""


def build(state):
    return Source("net.py", SOURCE % state, "gpud_tested_model").build("Net", {})


def resumed(state, steps):
    built = attributes.fingerprints(model := build(state))
    for _ in range(steps):
        model()
    forms, tensors = attributes.changed(model, built)
    numbered = {str(number): each for number, each in enumerate(tensors)}
    attributes.restore(model := build(state), json.loads(json.dumps(forms)), numbered, CPU)
    return model


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_a_trial_and_a_resume_change_nothing(state):
    plain, tried = build(state), build(state)
    expected = [plain() for _ in range(4)]
    assert trials.attempt(tried, CPU, tried) == expected[0] == tried()
    model = resumed(state, steps=2)
    assert [model(), model()] == expected[2:]


def test_an_iterators_place_is_refused():
    with pytest.raises(InvalidRequest, match=r"training has changed model\.a"):
        resumed(("self.a = itertools.count()", "next(self.a)"), steps=1)()


def test_a_trials_write_to_a_tensor_that_is_too_large_to_copy_is_refused(monkeypatch):
    monkeypatch.setattr(undoing, "_MOST_BYTES", 4)
    model = build(("self.a = torch.zeros(2)", "self.a.add_(1)"))
    with pytest.raises(InvalidRequest, match="register_buffer"):
        trials.attempt(model, CPU, model)
