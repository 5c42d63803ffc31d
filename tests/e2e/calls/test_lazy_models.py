"""A model that a learner makes at first use is the one model, wherever the program keeps it."""

import pytest
from test_never_silent import run

#: Each of `WAYS` has a getter, a line that resets it, and an expression for its place.
LAZY = """
import threading, torch
_model, _by_name, _by_type, _pair, _UNSET = None, {}, {}, None, object()
_flagged, _is_ready, _words, _lock, _marked, START = None, False, None, None, _UNSET, [0.0]
def load():
    model = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(model.weight), torch.nn.init.constant_(model.bias, START[0])
    return model
def plain():
    global _model
    if _model is None: _model = load()
    return _model
def named():
    if "a" not in _by_name: _by_name["a"] = load()
    return _by_name["a"]
def typed():
    if torch.half not in _by_type: _by_type[torch.half] = load()
    return _by_type[torch.half]
def paired():
    global _pair
    if _pair is None: _pair = load(), "words"
    return _pair[0]
def marked():
    global _marked
    if _marked is _UNSET: _marked = load()
    return _marked
def flagged():
    global _flagged, _is_ready, _words, _lock
    if not _is_ready: _flagged, _is_ready, _words, _lock = load(), True, ["a"], threading.Lock()
    with _lock: return _words and _flagged
class Holder:
    model = None
    @classmethod
    def get(cls):
        if cls.model is None: cls.model = load()
        return cls.model
class Service:
    def get(self):
        if not hasattr(self, "model"): self.model = load()
        return self.model
service = Service()
def single(): return service.get()
def attribute():
    if not hasattr(attribute, "model"): attribute.model = load()
    return attribute.model
def once(f, model=None):
    def get():
        nonlocal model
        if model is None: model = f()
        return model
    return get
_once = once(load)
def enclosed(): return _once()
def bias(_, get): return get().bias.item()
def train(_, get):
    with torch.no_grad(): get().bias.add_(1)
"""
WAYS = """
        import warnings
        warnings.simplefilter("ignore")
        WAYS = {
            "plain": "_model = None", "Holder.get": "Holder.model = None", "paired": "_pair = None",
        }
        IN_MODULES = {
            "named": "_by_name.clear()", "typed": "_by_type.clear()", "marked": "_marked = _UNSET",
            "flagged": "_is_ready, _flagged, _words = False, None, None",
            "single": "del service.model", "attribute": "del attribute.model",
            "enclosed": "_once.__closure__[1].cell_contents = None",
        }
        import lazy
        exec(open(lazy.__file__).read())
        ways = [(vars(lazy), *each) for each in (WAYS | IN_MODULES).items()]
        ways += [(globals(), *each) for each in WAYS.items()]
        ways = [(eval(get, home), reset, home) for home, get, reset in ways]
"""


def test_the_caller_uses_and_resets_the_learners_model_as_local_code_would(tmp_path):
    source = """
        def program(there, get, reset, home):
            seen = [there(bias, get), there(train, get), bias(None, get), train(None, get)]
            seen += there(bias, get), isinstance(get(), torch.nn.Linear), get()(torch.ones(1))
            exec(reset, home)
            seen += there(bias, get), there(train, get), bias(None, get)
            exec(reset, home)
            return seen
        learn = gpud.learner(dict)
        for way in ways:
            local = program(lambda f, get: f(None, get), *way)
            found = program(lambda f, get: gpud.apply(learn, f, get), *way)
            assert found == local, (way[:2], found, local)

        def there(learn, f): return [gpud.apply(learn, f, get) for get, *_ in ways]
        def here(): return {bias(None, get) for get, *_ in ways}
        other = gpud.learner(dict)
        print(set(there(learn, bias) + there(other, bias)), here())
        there(other, train)
        for get, *_ in ways:
            assert "has trained" in refused(gpud.apply, learn, bias, get), get
        print(here())
        other.destroy()
        print(here(), set(there(learn, bias)))
        kept = lazy._model
        del learn
        print(lazy._model, lazy._by_name, lazy._is_ready, lazy._words, _model, Holder.model)
        print("gpud.fetch(lazy._model)" in refused(kept, 1, kind=gpud.LearnerDestroyed))
    """
    assert run(tmp_path, WAYS + source, lazy=LAZY) == [
        *("{0.0} {0.0}", "{1.0}", "{0.0} {0.0}", "None {} False None None None", "True")
    ]


@pytest.mark.slow
def test_other_workers_make_their_own_unless_it_would_differ(tmp_path):
    source = """
        learn = gpud.learner(dict)
        def alone(get): return gpud.isolated(bias)(None, get)
        for get, reset, home in ways:
            gpud.apply(learn, bias, get)
            gpud.apply(learn, lambda own, get: own.update(kept=get()), get)
            assert alone(get) == 0
            assert gpud.apply(learn, lambda own, get: own["kept"] is get(), get), reset
            home["START"][0] = 5.0
            assert "two differ" in refused(alone, get, kind=gpud.Conflict), reset
            with gpud.learner(dict) as other:
                assert "two differ" in refused(gpud.apply, other, bias, get, kind=gpud.Conflict)
                assert "other weights" in refused(gpud.apply, other, bias, get), reset
            home["START"][0] = 0.0
            assert bias(None, get) == gpud.apply(learn, bias, get) == 0
            train(None, get)
            assert "has trained" in refused(alone, get), reset
            assert bias(None, get) == 1
            exec(reset, home)

        gpud.apply(learn, bias, lazy.plain)
        sweep = gpud.isolated(lambda _: lazy.bias(None, lazy.plain))
        print(sweep.map(range(2), max_workers=2, progress=False))
        assert isinstance(lazy._model, gpud.Proxy)
        with gpud.Executor(1) as pool:
            print(pool.submit(lazy.bias, None, lazy.plain).result())
        lazy.train(None, lazy.plain)
        lazy._model = gpud.fetch(lazy._model)
        print(alone(lazy.plain))

        def replace(_):
            global _model
            _model = load()
        gpud.apply(learn, bias, plain), gpud.apply(learn, train, plain)
        with gpud.learner(dict) as other:
            gpud.apply(other, replace)
            print(bias(None, plain), bool(refused(gpud.apply, learn, bias, plain)))
        print(bias(None, plain), gpud.apply(learn, bias, plain))
        gpud.pull(learn, "_model")
        print(type(_model).__name__, _model.bias.item())
    """
    assert run(tmp_path, WAYS + source, lazy=LAZY) == [
        *("[0.0, 0.0]", "0.0", "1.0", "0.0 True", "1.0 1.0", "Linear 1.0")
    ]


@pytest.mark.slow
def test_the_model_outlasts_a_parking_and_a_client_and_not_a_crash(tmp_path):
    source = """
        import os, pickle, subprocess, sys
        learn = gpud.learner(dict, name="lazy", keep=True)
        def there(f): return {gpud.apply(learn, f, get) for get, *_ in ways}
        def here(): return {bias(None, get) for get, *_ in ways}
        there(bias), gpud.park(learn), there(train), gpud.park(learn)
        print(here(), there(bias), "has trained" in refused(gpud.isolated(bias), None, plain))

        old, lazy._model = lazy._model, None
        print(gpud.apply(learn, bias, lazy.plain))
        lazy._model = old
        is_back = gpud.apply(learn, lambda _, model: model is lazy._model, old)
        print(gpud.apply(learn, bias, lazy.plain), is_back)
        print("gpud.fetch" in refused(pickle.dumps, old), flush=True)
        if not os.fork():
            print("gpud.fetch" in refused(bias, None, lazy.plain, kind=gpud.Error), flush=True)
            os._exit(0)
        os.wait()

        del learn, old
        print(lazy._model, _model, Holder.model)
        attacher = (
            "import gpud; learn = gpud.attach('lazy'); import lazy;"
            "print(gpud.apply(learn, lazy.bias, lazy.flagged), lazy.bias(None, lazy.flagged))"
        )
        print(subprocess.check_output([sys.executable, "-c", attacher], text=True).strip())
        learn = gpud.attach("lazy")
        print(there(bias), here())
        refused(gpud.apply, learn, lambda _: os._exit(1), kind=gpud.WorkerDied)
        print(lazy._model, _model, Holder.model)

        learn = gpud.learner(dict)
        print([gpud.submit(train, learn, get).result() for get in (plain, lazy.plain)])
        print(bias(None, plain), bias(None, lazy.plain))
    """
    assert run(tmp_path, WAYS + source, lazy=LAZY) == [
        *("{1.0} {1.0} True", "0.0", "1.0 True", "True", "True", "None None None", "1.0 1.0"),
        *("{1.0} {1.0}", "None None None", "[None, None]", "1.0 1.0"),
    ]


@pytest.mark.slow
def test_a_reset_frees_the_model_and_a_recovered_learner_makes_it_again(tmp_path):
    more = """
        import torch, lazy
        _scale = _table = None
        def scale():
            global _scale
            if _scale is None: _scale = torch.nn.Parameter(torch.ones(2))
            return _scale
        def entry():
            if "a" not in _table: _table["a"] = lazy.load()
            return _table["a"]
        class Outer(torch.nn.Module):
            head = None
        outer = Outer()
        def grow(_): outer.head = lazy.load()
    """
    source = """
        import more, weakref
        def check_freed(learn, get, reset, home):
            gpud.apply(learn, lambda own, get: own.update(made=weakref.ref(get())), get)
            exec(reset, home)
            assert gpud.apply(learn, lambda own: own.pop("made")() is None), reset
        with gpud.learner(dict) as learn:
            [check_freed(learn, *way) for way in ways]
        check_freed(learn := gpud.learner(dict, recover="1h"), *ways[0])
        for get in lazy.plain, lazy.named, plain:
            gpud.apply(learn, bias, get)
            refused(gpud.apply, learn, lambda _: os._exit(1), kind=gpud.WorkerDied)
            assert gpud.apply(learn, bias, get) == bias(None, get) == 0

        gpud.apply(learn, lambda _: bool(more.scale().sum()))
        print((more.scale() * 2).tolist())
        more._table = {}
        gpud.apply(learn, bias, more.entry)
        print(gpud.apply(gpud.learner(dict), bias, more.entry), bias(None, more.entry))
        warnings.simplefilter("error")
        print("has changed the model" in refused(gpud.apply, learn, more.grow, kind=Warning))
    """
    found = run(tmp_path, WAYS + source, lazy=LAZY, more=more)
    assert found == ["[2.0, 2.0]", "0.0 0.0", "True"]


OUTRIGHT = """
import torch
model = optimizer = chosen = _name = _late = state = None
MODELS = {}
class Holder: net = None
def setup(_, width):
    global model, optimizer, state
    if model is not None: del model
    model = torch.nn.Linear(width, 1) if width else None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    Holder.net, state = torch.nn.Linear(width, 1), True
def store(_, width): MODELS["a"] = torch.nn.Linear(width, 1)
def step(_):
    if model is None or not state: raise RuntimeError("call setup")
    model(torch.ones(model.in_features)).backward(), optimizer.step()
    return model.in_features + Holder.net.in_features
def choose(_, width):
    global chosen, _name
    if chosen is None or _name != str(width): chosen, _name = torch.nn.Linear(width, 1), str(width)
    return chosen.in_features
def make_late():
    global _late
    _late = torch.nn.Linear(1, 1)
def is_made(): return _late is not None
def late(_):
    if not is_made(): make_late()
"""


def test_learners_that_assign_a_model_outright_each_have_their_own(tmp_path):
    source = """
        import own, sys, warnings
        warnings.simplefilter("ignore")
        exec(open(own.__file__).read())
        a, b = gpud.learner(dict), gpud.learner(dict)
        for home in sys.modules["__main__"], own:
            def steps(): return [gpud.apply(each, home.step) for each in (a, b, a)]
            gpud.apply(a, home.setup, 1), gpud.apply(b, home.setup, 2)
            print(steps(), home.model.in_features)
            gpud.apply(a, home.setup, 3)
            print(steps(), home.model.in_features)
            gpud.apply(a, home.late)
            assert "two differ" in refused(gpud.apply, b, home.late, kind=gpud.Conflict)
            home._late = None
        gpud.apply(a, own.store, 1), gpud.apply(b, own.store, 2)
        print([gpud.apply(each, lambda _: own.MODELS["a"].in_features) for each in (a, b)])
        for f in own.choose, choose:
            print([gpud.apply(*each) for each in [(a, f, 1), (b, f, 2)] * 2])
        assert "two differ" in refused(gpud.apply, a, choose, 2, kind=gpud.Conflict)
    """
    assert run(tmp_path, source, own=OUTRIGHT) == [
        *["[2, 4, 2] 2", "[6, 4, 6] 3"] * 2,
        *("[1, 2]", "[1, 2, 1, 2]", "[1, 2, 1, 2]"),
    ]


@pytest.mark.slow
def test_folds_assign_their_models_side_by_side(tmp_path):
    source = """
        import own, sys, warnings
        warnings.simplefilter("ignore")
        exec(open(own.__file__).read())
        for home in sys.modules["__main__"], own:
            setup_, step_, home.state = home.setup, home.step, True
            def fold(width): return setup_(None, width) or step_(None)
            with gpud.learner(dict) as a, gpud.learner(dict) as b:
                work = [gpud.submit(lambda _, n: fold(n), *each) for each in [(a, 1), (b, 2)]]
                print([each.result() for each in work], gpud.apply(a, step_), gpud.apply(b, step_))
                with gpud.Executor(1) as pool:
                    print(list(pool.map(fold, [3, 4])))
            print(home.model, gpud.isolated(fold).map([1, 2], max_workers=1, progress=False))
    """
    assert run(tmp_path, source, own=OUTRIGHT) == ["[2, 4] 2 4", "[6, 8]", "None [2, 4]"] * 2


@pytest.mark.slow
def test_other_buffers_a_pools_task_and_a_new_layer_are_refused(tmp_path):
    more = """
        import torch
        _model, _by_name, MEAN = None, {}, [0.0]
        def load():
            model = torch.nn.BatchNorm1d(1).eval()
            model.running_mean += MEAN[0]
            return model
        def plain(_=None):
            global _model
            if _model is None: _model = load()
            return _model.running_mean.item()
        def named(_=None):
            if "a" not in _by_name: _by_name["a"] = load()
            return _by_name["a"].running_mean.item()
        outer = torch.nn.Sequential(torch.nn.Linear(1, 1)).eval()
        def grow(_): outer.head = torch.nn.Linear(1, 1)
    """
    source = """
        import more, sys, torch, warnings
        warnings.simplefilter("ignore")
        exec(open(more.__file__).read())
        learn, main = gpud.learner(dict), sys.modules["__main__"]
        def task(get):
            with gpud.Executor(1) as pool: return pool.submit(get).result()
        for home, get in (more, more.plain), (more, more.named), (main, plain):
            assert gpud.apply(learn, get) == task(get) == 0
            home.MEAN[0] = 1.0
            assert "two differ" in refused(task, get, kind=gpud.Conflict), get
            assert "two differ" in refused(gpud.isolated(get), kind=gpud.Conflict), get
            home.MEAN[0] = 0.0
        for home in more, main:
            gpud.apply(learn, home.grow)
            with torch.no_grad():
                why = refused(home.outer, torch.ones(1), kind=gpud.Conflict)
            print(len(home.outer) == 2 or bool(why))
    """
    assert run(tmp_path, source, more=more) == ["True", "True"]


@pytest.mark.slow
def test_a_sweeps_calls_each_make_a_model(tmp_path):
    more = """
        import os, time, torch
        model = _model = None
        def meet(folder, n):
            os.makedirs(f"{folder}/{n}")
            while len(os.listdir(folder)) < 2: time.sleep(0.01)
        def outright(folder, n):
            global model
            model = torch.nn.Linear(n, 1)
            return meet(folder, n) or model.in_features
        def lazy(folder, is_seeded, n):
            global _model
            torch.manual_seed(0 if is_seeded else n)
            if _model is None: _model = torch.nn.Linear(1, 1)
            return meet(folder, n) or n
    """
    source = """
        import functools, more, sys, tempfile
        exec(open(more.__file__).read())
        def sweep(f, *args):
            f = functools.partial(f, tempfile.mkdtemp(dir="."), *args)
            return gpud.isolated(f).map([1, 2], max_workers=2, progress=False)
        for home in more, sys.modules["__main__"]:
            print(sweep(home.outright), "side by side" in refused(home.model, 1))
            assert refused(sweep, home.lazy, False, kind=gpud.Conflict)
            home._model = None
            print(sweep(home.lazy, True), type(home._model).__name__)
    """
    assert run(tmp_path, source, more=more) == ["[1, 2] True", "[1, 2] Linear"] * 2
