"""Each global has one owner, and a change on both sides is refused."""

import importlib.metadata
import subprocess
import sys

import pytest
from support import HERE, PATIENCE, script

REFUSED = """
        def refused(call):
            try:
                call()
            except gpud.Conflict as error:
                return str(error)
"""


def random_programs(*options):
    command = [sys.executable, HERE / "random_programs.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE)
    return done.stdout, done.stderr


def test_random_programs_do_in_workers_what_they_do_here(no_torch):
    assert random_programs("8") == ("alike\n", "")


@pytest.mark.slow
def test_random_programs_with_tensors_do_too():
    assert random_programs("20", "--tensors") == ("alike\n", "")


def test_a_trained_model_is_the_learners_until_you_choose():
    source = """
        import copy, torch, warnings
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        start, x = copy.deepcopy(model.state_dict()), torch.randn(4, 2)
        def loss(_=None): return model(x)[:, 0].exp().sum()
        def step(_=None):
            optimizer.zero_grad(), (found := loss()).backward(), optimizer.step()
            return found.item()
        def program(run):
            losses = [run(lambda _: loss().item()), run(step), run(step)]
            optimizer.param_groups[0]["lr"] = 0.3
            model[0].bias.requires_grad_(False)
            return [*losses, run(step), run(step)]

        learn = gpud.learner(dict)
        def there(function): return gpud.apply(learn, function)
        with warnings.catch_warnings(record=True) as seen:
            remote = program(there)
        assert "has changed `model` and `optimizer`" in str(seen[0].message), seen
        assert torch.equal(model[0].weight, start["0.weight"])
        warnings.simplefilter("ignore")
        gpud.park(learn)
        after = there(step)

        weight = model[0].weight
        model.load_state_dict(start)
        assert 'gpud.push(learn, "model", "optimizer")' in refused(lambda: there(step))
        assert refused(lambda: there(step)) and len(learn) == 0 and gpud.fetch(learn) == {}
        gpud.pull(learn, "model", "optimizer")
        assert model[0].weight is weight and len(optimizer.state) == 4
        assert there(step) == step() != after

        model.load_state_dict(start), optimizer.state.clear()
        optimizer.param_groups[0]["lr"] = 0.1
        model[0].bias.requires_grad_()
        gpud.push(learn, "model", "optimizer")
        assert program(there) == remote
        model.load_state_dict(start)
        optimizer.param_groups[0]["lr"] = 0.1
        model[0].bias.requires_grad_()
        assert program(lambda function: function(None)) == remote

        model = torch.nn.Linear(2, 1)
        assert "`model`" in refused(lambda: there(step))
    """
    script(REFUSED + source)


def test_a_reset_of_a_trained_models_stale_copy_arrives_or_is_refused():
    source = """
        import copy, torch, warnings
        warnings.simplefilter("ignore")
        def step(_=None):
            (loss := model(torch.ones(2)).pow(2).sum()).backward(), optimizer.step()
            model.hidden = loss.detach() + (0 if model.hidden is None else model.hidden)
            model.steps += 1
            model.cell = torch.ones(1) + (0 if model.cell is None else model.cell)
            return model.hidden.item(), model.steps, model.cell.item()
        def decay(_): optimizer.param_groups[0]["lr"] /= 2
        def program(run, park):
            global model, optimizer
            torch.manual_seed(0)
            model, seen = torch.nn.Linear(2, 1), []
            model.hidden, model.steps = None, 0
            model.register_buffer("cell", None)
            optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5, foreach=True)
            for reset in (
                *["pass", "optimizer.zero_grad()", "pass", "model.zero_grad()"],
                *["optimizer.zero_grad(False)", "model.zero_grad(False)"],
                *["model.bias.grad.data.zero_()", "model.cpu(), model.zero_grad()"],
                *["model.weight.grad = None", "model.zero_grad(), park()", "model.zero_grad()"],
                *["model.hidden = None", "model.cell = None", "model.steps = 0"] * 3,
            ):
                exec(reset)
                seen.append(run(step))
            return seen
        RATE = 0.1
        local, learn = program(lambda f: f(None), dict), gpud.learner(dict)
        def there(function): return gpud.apply(learn, function)
        assert program(there, lambda: gpud.park(learn)) == local

        assert "gpud.pull" in refused(optimizer.step)
        assert refused(lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
        assert copy.deepcopy(model).bias.grad is None
        assert gpud.isolated(lambda: model.bias.grad)() is None
        for _ in range(2):
            there(step), there(decay)
            optimizer.param_groups[0]["lr"] = RATE
            assert there(lambda _: optimizer.param_groups[0]["lr"]) == RATE
        optimizer.state.clear()
        assert refused(lambda: there(step))
        gpud.pull(learn, "model", "optimizer")
        assert model.bias.grad == there(lambda _: model.bias.grad)
        there(step), learn.destroy(), step()
    """
    script(REFUSED + source)


def test_any_write_to_a_global_arrives_and_a_finished_factory_disputes_nothing():
    source = """
        import numpy as np, torch, warnings
        warnings.simplefilter("ignore")
        table, array, big = dict.fromkeys(range(50_000), 0), np.zeros(1 << 21), torch.zeros(1 << 21)
        net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout(0.5))
        def look(_=None):
            sums = sum(table.values()), array.sum(), big.sum().item(), net[0].bias.item()
            return sums, net[1].p, net.training
        learn = gpud.learner(dict)
        for write in (
            "pass", "table[49_999] = 1", "array[1 << 20] = 2", "big.data[77_777] = 3",
            "big.numpy()[5] = 4", "array[-1] = 5", "net[0].bias.data.fill_(6)", "net[1].p = 0.25",
            "net.eval()", "array[1 << 20] = 7", "open('/dev/zero', 'rb', 0).readinto(array[9:-9])",
        ):
            exec(write)
            assert gpud.apply(learn, look) == look(), write

        def build():
            model.bias.data.zero_(), model.bias.detach().add_(1)
            return [model]
        learners = []
        for _ in range(2):
            model = torch.nn.Linear(1, 1)
            learners.append(gpud.learner(build))
        assert [gpud.apply(each, lambda held: held[0].bias.item()) for each in learners] == [1, 1]
        assert refused(lambda: gpud.apply(learners[0], lambda _: model.bias.item()))
    """
    script(REFUSED + source)


def test_a_global_model_is_shared_until_it_is_trained_and_its_mode_even_then():
    source = """
        import torch, warnings
        model, x = torch.nn.Linear(1, 1), torch.ones(1, requires_grad=True)
        class Counter:
            _calls, spare = 0, 1
        def backward(_):
            Counter._calls += 1
            model.eval()(x).backward()
            return model.bias.grad.item(), hasattr(Counter, "spare")
        learn = gpud.learner(dict)
        assert gpud.apply(learn, backward) == (1, True)
        assert (x.grad, model.training, Counter._calls) == (model.weight[0], False, 1)
        model.zero_grad()
        del Counter.spare
        assert gpud.apply(learn, backward) == (1, False)

        warnings.simplefilter("ignore")
        model.train()
        gpud.apply(learn, lambda _: torch.optim.SGD(model.parameters(), 1).step())
        for _ in range(2):
            gpud.apply(learn, backward)
            model.train()
            assert gpud.apply(learn, lambda _: model.training)
        model.load_state_dict(gpud.apply(learn, lambda _: model.state_dict()))
        assert gpud.apply(learn, lambda _: model.bias.item()) == model.bias.item()

        def assign(_):
            global rate
            rate = 3
        gpud.apply(learn, assign)
        rate = 5
        assert refused(lambda: gpud.apply(learn, lambda _: rate))
        big, named = [0], 7
        assert gpud.apply(learn, lambda _: globals().get("named")) == 7
        gpud.apply(learn, lambda _: len(big))
        del big
        assert not gpud.apply(learn, lambda _: "big" in globals())
    """
    script(REFUSED + source)


def test_a_global_generator_never_repeats():
    if importlib.metadata.version("torch").startswith("2.3."):
        pytest.skip("torch 2.3 cannot pickle a generator, so sending one is refused")
    source = """
        import numpy as np, random, torch
        from concurrent.futures import ThreadPoolExecutor
        def seed():
            global generators
            generators = (
                np.random.default_rng(0), np.random.RandomState(0), random.Random(0),
                torch.Generator().manual_seed(0),
            )
        def draw(_=None):
            *plain, torchs = generators
            return *(each.random() for each in plain), torch.rand(1, generator=torchs).item()
        seed()
        local = [draw() for _ in range(6)]
        seed()
        fold, learn = gpud.isolated(draw), gpud.learner(dict)
        in_turn = fold.map(range(2), max_workers=1, progress=False)
        assert [*in_turn, fold(), draw(), gpud.apply(learn, draw), fold()] == local
        with gpud.Executor(2) as pool:
            drawn = [*pool.map(draw, range(2)), *fold.map(range(3), max_workers=2, progress=False)]
        with ThreadPoolExecutor(2) as pool:
            drawn += pool.map(fold, range(2))
        assert len({number for each in drawn for number in each}) == 4 * len(drawn)
    """
    script(source)


def test_a_second_client_has_globals_of_its_own(no_torch):
    first = """
        RATE, calls = 1, []
        class Model:
            def rate(self):
                calls.append(1)
                return RATE, len(calls)
        gpud.learner(Model, name="rates", keep=True).rate()
        RATE = 2
        print(*gpud.attach("rates").rate())
    """
    second = """
        RATE, calls = 50, []
        def rate(_):
            calls.append(0)
            return RATE
        learn = gpud.attach("rates")
        gpud.apply(learn, lambda model: setattr(model, "other", rate))
        gpud.park(learn)
        RATE = 60
        print(learn.other(None), *learn.rate(), calls)
        learn.destroy()
    """
    assert script(first) == "2 2\n"
    assert script(second) == "60 2 3 [0]\n"


def test_cells_own_what_they_assign(no_torch):
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in (
            "%load_ext gpud\\nmodel, rates = {'steps': 0}, [1]",
            "%%gpud net -i rates\\nmodel = {'steps': 100}\\nrates.append(2)",
            "def report(): return model['steps']\\nrates.append(3)",
            "%%gpud net\\nprint('=', report(), rates)",
            "model['steps'] = 5",
            "%%gpud net\\nprint('=', report())",
            "%%gpud net -i model\\nprint('=', report())\\nrates = [0]",
            "%%gpud net -i rates -o model\\nprint('=', rates)\\nmodel = {'steps': 7}",
            "model['steps'] += 1",
            "%%gpud net\\nprint('=', report())",
        ):
            if error := shell.run_cell(cell).error_in_exec:
                print("=", type(error).__name__, "-i model" in str(error))
    """
    shown = [line[2:] for line in script(source).splitlines() if line.startswith("= ")]
    assert shown == ["100 [1, 2, 3]", "Conflict True", "5", "[1, 2, 3]", "8"]


def test_a_function_in_a_handle_has_the_present_globals(no_torch):
    source = """
        RATE, SEEN, GONE = 1, [], 5
        def scaler(by):
            def scale(x): return SEEN.append(x) or x * by * RATE
            return scale
        inner = gpud.share([scaler(10), lambda: GONE])
        outer, learn = gpud.share({"inner": inner}), gpud.learner(list)
        del GONE
        RATE = 2
        learn.append(inner)
        assert gpud.isolated(lambda got: got["inner"][0](1))(outer) == 20
        RATE = 3
        gpud.park(learn)
        assert gpud.apply(learn, lambda kept: (kept[0][0](2), kept[0][1]())) == (60, 5)
        assert inner.get()[0](3) == 90 and SEEN == [1, 2, 3], SEEN
    """
    script(source)


def test_a_loop_on_another_threads_flag_is_refused_and_other_threads_are_not(no_torch, tmp_path):
    (tmp_path / "control.py").write_text("STOP = False")
    source = f"""
        import sys, threading, time
        sys.path.append({str(tmp_path)!r})
        import control
        class State:
            def __init__(self): self.stop, self.is_loading, self.log = False, False, []
            def has_ended(self): return self.stop
        def on_argument(_, begun, state):
            begun.set()
            while not state.has_ended(): time.sleep(0.01)
        def on_global(begun, state):
            begun.set()
            while not DONE: print(end=" ", flush=True), time.sleep(0.01)
        def on_module(_, begun, state):
            control.STOP, begun.set()
            while not control.STOP: pass
        def harmless(_, begun, state):
            begun.set()
            for _ in range(20): state.log, time.sleep(0.1)
        def meanwhile(change, call):
            begun, state = threading.Event(), State()
            def later(): begun.wait(), exec(change, globals(), dict(state=state))
            threading.Thread(target=later).start()
            return refused(lambda: call(begun, state))
        def there(f): return lambda *args: gpud.apply(learn, f, *args)
        learn, DONE = gpud.learner(dict), False
        said = meanwhile("state.stop = True", there(on_argument))
        assert "`stop` of a State" in said and "threading.Event" in said, said
        assert "`DONE`" in meanwhile("global DONE; DONE = True", gpud.isolated(on_global))
        assert "`STOP` of control" in meanwhile("control.STOP = True", there(on_module))
        assert not meanwhile("state.log.append(1); state.is_loading = True", there(harmless))
    """
    script(REFUSED + source)
