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
            "single": "del service.model",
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
