"""Changes to the variables of the user's modules travel both ways, also those made in place."""

import subprocess
import sys

import pytest

STATE = """
import collections, dataclasses, itertools, random, threading
import numpy as np
from collections import deque
HISTORY, STEP, SEEN, BY_FOLD, RECENT = [], 0, set(), {}, deque(maxlen=2)
SAME, COUNTS, IDS = HISTORY, collections.Counter(), itertools.count()
rng, old_rng, plain_rng = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
TABLE, NOISE = np.zeros(4), np.random.default_rng().random(200_000)
ORDER, ROWS = random.sample(range(3000), 3000), [{"tags": [0]} for _ in range(3000)]
@dataclasses.dataclass(slots=True)
class Best:
    loss: float = 9.0
best, _lock, _is_ready, _words = Best(), None, False, None
def connect():
    global _lock, _is_ready
    if not _is_ready:
        _lock, _is_ready = threading.Lock(), True
    return _lock.locked()
def words():
    global _words
    _words = _words or ["a", "b"]
    return _words
def step(_=None):
    global STEP
    STEP += 1
    HISTORY.append({"step": STEP, "id": next(IDS)}), SEEN.add(STEP), RECENT.append(STEP)
    COUNTS["steps"] += 1
    TABLE[STEP % 4] += TABLE.sum() + 1
    ROWS[STEP]["tags"].append(ROWS[-1]["tags"][0])
    best.loss /= 2
    return rng.random(), old_rng.rand(), plain_rng.random(), connect()
def look(_=None):
    return repr((HISTORY, STEP, SEEN, RECENT, COUNTS, TABLE, ROWS[:9], best, SAME is HISTORY))
def made(_=None):
    return NOISE.sum(), ORDER
def fold(k):
    HISTORY.extend([k] * 1500)
    BY_FOLD[k] = words()
    return rng.random()
"""
PROGRAM = """
import state
def run(calls):
    found, table = [], state.TABLE
    for number, call in enumerate(calls):
        found += call(state.step), state.look()
        table[0] = state.ROWS[-1]["tags"][0] = number
        found += state.rng.random(), call(state.look)
    return found
"""
CHECKS = """
import importlib
expected = run([lambda f: f()] * 5)
importlib.reload(state)
learn = gpud.learner(dict)
def there(f): return gpud.apply(learn, f)
def alone(f): return gpud.isolated(f)()
def parked(f): return gpud.park(learn) and None or there(f)
for found, local in zip(run([there, alone, there, parked, alone]), expected, strict=True):
    assert found == local, (found, local)
assert there(state.made) == alone(state.made) == state.made()

state.HISTORY.clear()
draws = gpud.isolated(state.fold).map(range(3), max_workers=3, progress=False)
print(len(set(draws)), sorted(state.BY_FOLD), [state.HISTORY.count(k) for k in range(3)])
try:
    gpud.isolated(state.step).map(range(2), max_workers=2, progress=False)
except gpud.Conflict as error:
    print(str(error).startswith("state."))
step = state.STEP
with gpud.Executor(1) as pool:
    pool.submit(state.step).result()
print(state.STEP - step)
"""


def run(tmp_path, source, **modules):
    for name, text in modules.items():
        (tmp_path / f"{name}.py").write_text(text)
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.usefixtures("no_torch")
def test_a_program_that_keeps_its_state_in_a_module_gives_the_local_result(tmp_path):
    done = run(tmp_path, "import gpud\n" + PROGRAM + CHECKS, state=STATE)
    assert (done.stdout, done.stderr) == ("3 [0, 1, 2] [1500, 1500, 1500]\nTrue\n0\n", "")


ALIASES = """
import gpud, importlib, state
from state import HISTORY, rng
def both(_=None):
    HISTORY.append(rng.random()), state.step(), HISTORY.append(rng.random())
    return repr(HISTORY)
expected = [both() for _ in range(5)]
importlib.reload(state)
from state import HISTORY, rng
learn = gpud.learner(dict)
found = [gpud.apply(learn, both), gpud.isolated(both)(), both(), gpud.apply(learn, both)]
gpud.park(learn)
print([*found, gpud.apply(learn, both)] == expected, repr(HISTORY) == expected[-1])
importlib.reload(state)
HISTORY.clear()
print(gpud.apply(learn, both) == repr(HISTORY), len(HISTORY), len(state.HISTORY))
"""


@pytest.mark.usefixtures("no_torch")
def test_a_variable_that_is_imported_by_name_is_one_object_in_the_worker(tmp_path):
    assert run(tmp_path, ALIASES, state=STATE).stdout == "True True\nTrue 2 1\n"


NET = """
import pandas as pd, torch
from sklearn.preprocessing import StandardScaler
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
X, scaler, frame, _lazy = torch.randn(5, 3), StandardScaler(), pd.DataFrame({"a": [1, 2]}), None
def train(_=None, model=model, optimizer=optimizer):
    optimizer.zero_grad()
    (loss := (model(X) - X).square().sum()).backward()
    optimizer.step()
    return loss.item()
def look(_=None):
    frozen = [each.requires_grad for each in model.parameters()]
    scaled = scaler.transform([[1.0]]).item()
    return model[0](X).tolist(), model.training, frozen, scaled, frame.to_dict()
def lazy(_=None):
    global _lazy
    _lazy = _lazy or torch.nn.Linear(1, 1)
"""
TRAINING = """
import copy, net, gpud, torch
net.scaler.fit([[0.0], [4.0]])
learn = gpud.learner(dict)
def check():
    assert gpud.apply(learn, net.look) == net.look(), (gpud.apply(learn, net.look), net.look())
check()
net.X.mul_(2), net.model[0].weight.data.add_(1), net.model[1].bias.requires_grad_(False)
net.scaler.fit([[0.0], [8.0]])
net.frame.loc[0, "a"] = 7
check()
twins = copy.deepcopy((net.model, net.optimizer))
for _ in range(3):
    assert gpud.isolated(net.train)() == net.train(None, *twins)
assert net.train() == net.train(None, *twins)
net.model.eval()
check()
before = net.look()
for _ in range(2):
    gpud.apply(learn, net.train), gpud.apply(learn, net.lazy)
net.model = copy.deepcopy(net.model)
print(net.look() == before, net._lazy)
"""


def test_a_modules_model_and_libraries_objects(tmp_path):
    done = run(tmp_path, TRAINING, net=NET)
    assert done.stdout == "True Linear(in_features=1, out_features=1, bias=True)\n"
    assert done.stderr.count("has changed the model") == done.stderr.count("net.model,") == 1
