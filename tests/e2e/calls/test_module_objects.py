"""What is hard to copy in the user's modules, or in libraries, still gives the local result."""

import subprocess
import sys

import pytest

#: Runs `program` locally in one process, and through each kind of call in another.
RUNNER = """
import gpud, sys
learn = None if sys.argv[1] == "local" else gpud.learner(dict)
def there(f): return f() if learn is None else gpud.apply(learn, lambda _: f())
def alone(f): return f() if learn is None else gpud.isolated(f)()
def park(): learn is None or gpud.park(learn)
"""


def compare(folder, program, before="", warnings=0, **modules):
    (folder / "site-packages").mkdir()
    for name, text in modules.items():
        (folder / ("site-packages" if name == "library" else "") / f"{name}.py").write_text(text)
    source = "import sys; sys.path.append('site-packages')\n" + before + RUNNER + program
    found = []
    for how in "local", "remote":
        command = [sys.executable, "-c", source, how]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        found.append(done.stdout.splitlines())
    for local, remote in zip(*found, strict=True):
        assert remote == local
    assert done.stderr.count("Warning") == warnings, done.stderr


LIBRARY = """
import sqlite3
_mode, _limits, _loaded, _table = "slow", {"rows": 1}, None, None
class Options: digits = 4
_options = Options()
def use(mode):
    global _mode
    _mode = mode
def set_limit(name, value): _limits[name] = value
def configure(digits): _options.digits = digits
def load(name):
    global _loaded, _table
    if _loaded != name:
        _loaded, _table = name, object()
    return _table is not None
def look(): return _mode, _limits, _options.digits
class Client:
    def __init__(self):
        self.timeout, self.headers, self.has_begun = 1, {}, False
        self._db = sqlite3.connect(":memory:")
    def ask(self):
        if not self.has_begun:
            self.has_begun = bool(self._db.execute("CREATE TABLE t (n)"))
        return self._db.execute("SELECT * FROM t").fetchall(), self.timeout, self.headers
class Scaler:
    def __init__(self): self.is_centred, self.steps = True, []
    def fit(self, mean): self.mean = [mean]; self.steps.append("fit"); self.is_centred = False
"""
STATE = """
import configparser, functools, os, tempfile, library
STEP, TMP, NOTE = 0, tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile("w")
def count(): yield from range(100)
BATCHES, DOUBLED, _later = count(), map((2).__mul__, count()), None
scaler, parser = library.Scaler(), configparser.ConfigParser()
@functools.lru_cache(4)
def options(name, size=1): return {"seen": [name] * size}
def draw():
    global _later
    _later = _later or count()
    return next(BATCHES), next(DOUBLED), next(_later)
def step():
    global STEP
    STEP += 1
    options("a")["seen"].append(STEP), options("b", size=2)["seen"].append(STEP)
    open(os.path.join(TMP.name, str(len(os.listdir(TMP.name)))), "w").close()
    print(STEP, end="", file=NOTE, flush=True)
    return look()
def look():
    settings = {name: dict(each) for name, each in parser.items()}
    files = sorted(os.listdir(TMP.name)), open(NOTE.name).read()
    return repr((STEP, options("a"), options("b", size=2), files, vars(scaler), settings))
"""
PROGRAM = """
import first
print(state.draw(), there(lambda: (first.BATCH, state.draw())), alone(state.draw), state.draw())
print(there(state.step), state.step(), alone(state.step), there(state.step))
for _ in range(2):
    state.STEP = 0
    print(there(state.step), state.STEP)
state.options("a")["seen"].clear()
state.parser.read_dict({"net": {"depth": "2"}})
print(there(state.look))
state.parser["net"]["depth"] = "3"
park()
print(there(state.step), there(state.draw), state.look())
state.options.cache_clear()
own, state.scaler = state.scaler, state.library.Scaler()
print(there(state.look))
state.scaler = own
print(there(state.step), alone(state.look))
"""


@pytest.mark.usefixtures("no_torch")
def test_generators_caches_temporary_files_and_what_came_before_gpud(tmp_path):
    before = "import state, first\nstate.scaler.fit(3)\nstate.options('a')['seen'].append('early')"
    first = "import state\nBATCH = next(state.BATCHES)"
    compare(tmp_path, PROGRAM, before, library=LIBRARY, state=STATE, first=first)


METRICS = """
import dataclasses, numpy as np
@dataclasses.dataclass
class Config:
    rate: float = 1.0
    layers: list = dataclasses.field(default_factory=lambda: [{"size": 1}])
CFG, HISTORY, TABLES = Config(), [], {"a": np.zeros(2)}
def log(x): HISTORY.append({"x": x}); TABLES["a"] += 1; CFG.layers[0]["size"] += 1
class Trainer:
    def __init__(self, history, cfg): self.history, self.cfg = history, cfg
    def fit(self):
        self.history.append("before"), log(self.cfg.rate), self.history.append("after")
        return repr((self.history, HISTORY, self.cfg, CFG))
"""
PASSED = """
import importlib, metrics
def use(table, box):
    table[0] += 5
    box["cfg"].rate *= 2
    metrics.log(metrics.CFG.rate)
    return table.tolist(), repr(box), box["cfg"] is metrics.CFG
def show(): print(metrics.HISTORY, metrics.CFG, metrics.TABLES)
def apply(f, *args): return gpud.apply(learn, lambda _, *args: f(*args), *args)
def isolate(f, *args): return gpud.isolated(f)(*args)
make = gpud.learner
if learn is None:
    make = apply = isolate = lambda f, *args: f(*args)
metrics.log(0)
for call in isolate, apply, apply:
    print(call(use, metrics.TABLES["a"], {"cfg": metrics.CFG})), show()
    metrics.log(1), park()
history, cfg = metrics.HISTORY, metrics.CFG
trainer = make(metrics.Trainer, history, cfg)
for change in "pass", "history.pop(0)", "importlib.reload(metrics)", "cfg.rate = 7":
    exec(change)
    print(trainer.fit(), history, cfg), show()
"""


@pytest.mark.usefixtures("no_torch")
def test_a_modules_object_that_is_passed_is_one_object(tmp_path):
    compare(tmp_path, PASSED, metrics=METRICS)


RELOADED = """
import importlib, pathlib, tool
from tool import scale
def use(): return scale(1)
def imported():
    from tool import FACTOR, scale
    return FACTOR, scale(1)
print(there(use), there(imported))
pathlib.Path("tool.py").write_text("FACTOR = 30\\ndef scale(x): return x * FACTOR + 1")
importlib.reload(tool)
from tool import FACTOR, scale
print(there(use), there(imported), there(lambda: FACTOR), alone(use), alone(imported))
"""


@pytest.mark.usefixtures("no_torch")
def test_an_import_by_name_after_a_reload_gives_the_new_code(tmp_path):
    before = "open('tool.py', 'w').write('FACTOR = 2\\ndef scale(x): return x * FACTOR')"
    compare(tmp_path, RELOADED, before)


SETTINGS = """
import csv, http.client, locale, os, socket, ssl, tempfile, time, library, service
def look():
    os.umask(mask := os.umask(0))
    standard = csv.field_size_limit(), sorted(csv.list_dialects()), sys.getrecursionlimit(), mask
    native = socket.getdefaulttimeout(), locale.setlocale(locale.LC_TIME), time.ctime(0)
    assigned = tempfile.gettempdir(), ssl._create_default_https_context.__name__
    return standard, native, assigned, http.client._MAXHEADERS, library.look(), library.load("a")
def change():
    csv.field_size_limit(7), socket.setdefaulttimeout(8), os.umask(0o27)
    service.client.timeout = 9
look(), service.client.ask(), there(look)
for n in 1, 2:
    csv.field_size_limit(n), csv.register_dialect(f"d{n}"), sys.setrecursionlimit(2000 + n)
    socket.setdefaulttimeout(n), os.umask(n), locale.setlocale(locale.LC_ALL, "C.UTF-8")
    os.environ["TZ"] = f"X-{n}"
    time.tzset()
    tempfile.tempdir, http.client._MAXHEADERS = os.getcwd(), n
    ssl._create_default_https_context = ssl._create_unverified_context
    library.use(f"fast{n}"), library.set_limit("rows", n), library.configure(n)
    service.client.timeout = n
    service.client.headers["token"] = n
    print(there(look), alone(look), there(service.ask), alone(service.ask))
there(change)
print(look(), service.ask())
def assign():
    http.client._MAXHEADERS += 1
    library.use(library.look()[0] + "er"), library.set_limit("rows", http.client._MAXHEADERS)
for call in there, alone, lambda f: (park(), there(f)):
    call(assign), print(look())
    http.client._MAXHEADERS -= 1
    print(there(look))
"""


@pytest.mark.usefixtures("no_torch")
def test_settings_of_the_standard_library_of_others_and_of_their_objects(tmp_path):
    service = "import library\nclient = library.Client()\ndef ask(): return client.ask()"
    compare(tmp_path, SETTINGS, library=LIBRARY, service=service)


NET = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
optimizer, X = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), torch.ones(1, 2)
W, CALLS = torch.ones(2, requires_grad=True), []
other = torch.nn.Identity()
other.register_forward_hook(lambda *_: CALLS.append(1))
head = torch.nn.Linear(2, 1)
def accumulate(): head(X).sum().backward(); return head.bias.grad.item()
def hooked(): return other(0), len(CALLS)
def backward(): (W * W).sum().backward(); return W.grad.tolist()
def predict(): return model(X).tolist(), [each.requires_grad for each in model.parameters()]
def step(): optimizer.step(), optimizer.zero_grad()
"""
TRAINING = """
from net import model
def train():
    model(net.X).sum().backward(), net.step()
    return net.predict(), model(net.X).tolist()
print(net.backward(), alone(net.backward), alone(net.backward), net.backward())
print(alone(net.hooked), net.hooked())
net.W.grad = None
print(alone(net.backward), net.W.grad, alone(net.predict))
print(alone(train), train(), alone(train), net.predict())
def fit(passed): passed(net.X).sum().backward(), net.step()
(fit if learn is None else gpud.isolated(fit))(net.model)
print(net.predict())
print(there(train), there(train))
park()
print(there(train), there(net.predict))
for reset in "bias", "zero_grad()", "bias", "zero_grad(False)", *["zero_grad(), park()"] * 2:
    exec(f"net.head.{reset}")
    print(there(net.accumulate))
"""
RESET = """
import torch
torch.manual_seed(0)
class Net(torch.nn.Linear):
    hidden, steps = None, 0
model, other = Net(1, 1), torch.nn.Sequential(Net(1, 1))
other[0].hidden, other[0].steps, other[0].log, START = None, 0, [], torch.zeros(1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
own = torch.optim.SGD(other.parameters(), 0.1, momentum=0.5)
def step(): optimizer.step(), optimizer.zero_grad(); return model.bias.item(), model.training
def train():
    layer, group = other[0], own.param_groups[0]
    before = layer.training, repr(layer.hidden), layer.steps, len(layer.log), group["lr"]
    other.train()(torch.ones(1)).backward(), own.step()
    layer.hidden, layer.steps, group["lr"] = torch.ones(1), layer.steps + 1, group["lr"] / 2
    layer.log.append(1)
    return before, layer.bias.item()
"""
RESETTING = """
import reset, torch
apply = (lambda _, f, *args: f(None, *args)) if learn is None else gpud.apply
def fit_it(_, passed): passed(torch.ones(1)).backward(); return reset.step(), passed.bias.item()
print(apply(learn, fit_it, reset.model), reset.model.bias.item())
layer = reset.other[0]
for number, start in enumerate([None, None, reset.START, reset.START]):
    reset.model.train(start is None), reset.other.eval(), layer.log.clear(), reset.own.state.clear()
    layer.hidden, layer.steps, reset.own.param_groups[0]["lr"] = start, 0, 0.1
    print(there(reset.train), there(reset.train), there(lambda: fit_it(None, reset.model)))
    number == 2 and park()
print(apply(learn, fit_it, reset.model), reset.model.bias.item())
"""


@pytest.mark.slow
def test_gradients_and_models_that_are_imported_by_name_passed_or_reset(tmp_path):
    before = "import torch\ntorch.nn.Identity().register_forward_hook(print)\n"
    before += "import net\nnet.model.eval(), net.model[0].bias.requires_grad_(False)"
    compare(tmp_path, TRAINING + RESETTING, before, warnings=4, net=NET, reset=RESET)


HOOKS = """
import functools
SEEN, STEP, SCALE = [], 0, 1
append = lambda x: SEEN.append(x)
def counter():
    def count(x):
        global STEP
        STEP += x * SCALE
        return seen()
    return count
def seen(): return len(SEEN), STEP
@functools.lru_cache(typed=True)
def kind(x): return type(x).__name__
"""
#: It makes a learner, so a worker must not import it.
EXPERIMENT = """
import gpud
print("imported")
learn, LOSSES = gpud.learner(dict), []
def fit(): gpud.apply(learn, lambda _: LOSSES.append(len(LOSSES)))
fit()
"""


@pytest.mark.usefixtures("no_torch")
def test_a_modules_lambdas_and_inner_functions_use_its_variables(tmp_path):
    program = """
import experiment, hooks
experiment.fit()
assert experiment.LOSSES == [0, 1]
for hook in hooks.append, hooks.counter():
    for hooks.SCALE in 1, 10:
        print(there(lambda: hook(1)), alone(lambda: hook(2)), hooks.seen())
    park()
print(there(lambda: [hooks.kind(each) for each in (1, 1.0, True)]), hooks.kind(1), hooks.kind(1.0))
"""
    compare(tmp_path, program, hooks=HOOKS, experiment=EXPERIMENT)


@pytest.mark.usefixtures("no_torch")
def test_an_instances_own_dict_is_followed_and_parked(tmp_path):
    """From Python 3.13, the collector sees nothing in such a dict."""
    program = """
class Node:
    def __init__(self, parent=None): self.parent, self.rate, self.log = parent, 1, []
owner = Node()
options = vars(owner)
def grow(): options["log"].append(options["rate"])
def build():
    global tree
    tree = Node()
    tree.log.append(Node(tree))
there(grow), there(build), there(lambda: options["rate"])
owner.rate = 2
there(grow), park(), there(grow)
print(owner.log, there(lambda: tree.log[0].parent is tree))
"""
    compare(tmp_path, program)


CACHES = """
import functools
FACTOR = 1
@functools.lru_cache(2)
def recent(name): return []
@functools.cache
def scaled(n): return n * FACTOR
@functools.cache
def table(): return [FACTOR] * 2000
class Loader:
    @functools.cache
    def options(self): return {"uses": 0}
loader = Loader()
def use():
    loader.options()["uses"] += 1
    return loader.options()["uses"]
def total(): return sum(map(scaled, range(40))), table()[0]
def clear(): scaled.cache_clear(), table.cache_clear()
"""


@pytest.mark.usefixtures("no_torch")
def test_the_order_and_the_clearing_of_caches_and_a_cached_method(tmp_path):
    program = """
import state
here = lambda f: f()
for first, second in (here, there), (there, here):
    state.recent.cache_clear()
    state.recent("a").append(1), state.recent("b").append(2), there(state.use)
    first(lambda: state.recent("a"))
    print(second(lambda: (state.recent("c"), state.recent("a"), state.recent("b"))))
for fills, clears in (there, here), (there, here), (here, there), (here, alone):
    fills(state.total)
    state.FACTOR += 1
    clears(state.clear)
    print(fills(state.total), state.use(), there(state.use), alone(state.use))
    park()
"""
    compare(tmp_path, program, state=CACHES)


@pytest.mark.usefixtures("no_torch")
def test_what_was_passed_before_a_function_named_it_becomes_one_object(tmp_path):
    program = """
import lists
kept = [] if learn is None else gpud.learner(list)
apply = (lambda obj, f: f(obj)) if learn is None else gpud.apply
kept.append(lists.SEEN)
import logger
for _ in range(2):
    print(apply(kept, lambda kept: (kept[0].append(1), logger.log(), repr(kept[0]))), lists.SEEN)
    lists.SEEN.append(3)
    learn is None or gpud.park(kept)
"""
    logger = "import lists\ndef log(): lists.SEEN.append(len(lists.SEEN))"
    compare(tmp_path, program, lists="SEEN = []", logger=logger)


#: It holds a learner, so its lambdas and inner functions go without it.
COUNTING = """
import gpud
learn, STEP, SCALE = gpud.learner(dict), 0, 1
def counter():
    def count():
        global STEP
        STEP += SCALE
        return STEP
    return count
def reader(): return lambda: STEP
def read(): return STEP
def both(): return lambda: (counter()(), STEP, read())
"""


@pytest.mark.usefixtures("no_torch")
def test_the_functions_of_a_module_that_is_not_imported_assign_its_variables(tmp_path):
    program = """
import job
kept = [] if learn is None else gpud.learner(list)
apply = (lambda obj, f, *args: f(obj, *args)) if learn is None else gpud.apply
kept.append(job.counter())
for job.SCALE in 1, 10, 100:
    print(apply(kept, lambda kept, read: (kept[0](), read()), job.reader()), job.STEP)
    print(there(job.counter()), alone(job.counter()), job.STEP)
    learn is None or gpud.park(kept)
print(there(job.both()), job.STEP)
"""
    compare(tmp_path, program, job=COUNTING)


@pytest.mark.usefixtures("no_torch")
def test_a_parking_keeps_a_librarys_counters_and_a_files_number(tmp_path):
    library = "import itertools\nids, name = itertools.count(), itertools.count(0.5, 2).__next__"
    program = """
import itertools, library, os
OWN = itertools.count(2**70)
def begin():
    global files, numbers
    files = [open(f"file{n}", "wb", 0) for n in range(12)]
    numbers = [each.fileno() for each in files]
    [os.close(os.dup(0)), files.pop(0).close(), numbers.pop(0), files.reverse(), numbers.reverse()]
def use():
    [os.write(number, b"x" * n) for n, number in enumerate(numbers)]
    return next(library.ids), library.name(), next(OWN), [each.tell() for each in files]
there(begin)
for _ in range(3):
    print(there(use)), park()
print(next(OWN))
"""
    compare(tmp_path, program, library=library)


@pytest.mark.usefixtures("no_torch")
def test_values_of_ctypes_are_followed(tmp_path):
    native = """
import ctypes
class Point(ctypes.Structure): _fields_ = [("x", ctypes.c_int)]
POINT, TEXT = Point(), ctypes.create_string_buffer(4)
def step(count):
    count.value, POINT.x, TEXT.value = count.value + 1, POINT.x + 1, TEXT.value + b"a"
    return count.value, POINT.x, TEXT.value
"""
    program = """
import ctypes, native
count = ctypes.c_int()
step = lambda: native.step(count)
print(there(step), step())
print(there(step), alone(step), native.POINT.x, count.value, native.TEXT.value)
"""
    compare(tmp_path, program, native=native)
