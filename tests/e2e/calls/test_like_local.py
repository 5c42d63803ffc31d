"""The same result as local code, or a message that says why not."""

import collections
import random
from concurrent.futures import ThreadPoolExecutor

import gpud
import numpy as np
import pytest
import torch
from support import cli, finish, script, start_script, status
from workloads import Box, announce


def draw():
    return torch.rand(1).item(), np.random.rand(), random.random()


def seed(value):
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def test_serial_calls_draw_the_numbers_that_local_code_would():
    seed(0)
    expected = [draw() for _ in range(5)]
    learn = gpud.learner(Box)
    seed(0)
    assert [learn.run(draw), draw(), gpud.isolated(draw)(), learn.run(draw), draw()] == expected


def test_randomness_and_settings_wait_for_a_library_that_the_worker_imports_late(serve):
    def late():
        import torch

        return torch.rand(1).item(), torch.is_grad_enabled()

    serve()
    seed(0)
    expected = [torch.rand(1).item() for _ in range(2)]
    learn = gpud.learner(Box)
    seed(0)
    assert learn.run(lambda: "torch" in __import__("sys").modules) is False
    with torch.no_grad():
        assert learn.run(late) == (expected[0], False)
    assert torch.rand(1).item() == expected[1]


def test_parallel_calls_draw_different_numbers(fifo):
    learners = [gpud.learner(Box) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(learners[0].run, lambda: (fifo.read_text(), draw())[1])
        second = pool.submit(learners[1].run, lambda: (announce(fifo), draw())[1])
    assert not set(first.result()) & set(second.result())


def test_a_seed_gives_a_private_stream():
    seed(7)
    expected = [draw(), draw()]
    seed(1)
    mine = draw()
    seed(1)
    learn = gpud.learner(Box, seed=7)
    assert [learn.run(draw), learn.run(draw)] == expected
    assert gpud.isolated(draw, seed=7)() == expected[0]
    assert draw() == mine


def test_cudas_seed_follows_without_the_client_initialising_it():
    def pending_seed():
        seeding, _ = [call for call in torch.cuda._lazy_seed_tracker.get_calls() if call][-1]
        return [cell.cell_contents for cell in seeding.__closure__]

    learn = gpud.learner(Box)
    for value in (5, 6):
        torch.manual_seed(value)
        assert learn.run(pending_seed) == [value]
    assert not torch.cuda.is_initialized()


def test_settings_follow_the_caller():
    source = """
        import decimal, matplotlib, numpy as np, torch, warnings
        def look(_):
            product = torch.ones(2, 2, requires_grad=True).float() @ torch.ones(2, 2).float()
            return (
                torch.get_float32_matmul_precision(), torch.ones(1).dtype, product.dtype,
                product.requires_grad, product.is_inference(), torch.get_num_threads(),
                torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark,
                matplotlib.rcParams["font.size"], np.geterr()["divide"], warnings.filters[0][0],
                str(np.array([1 / 3])), decimal.Decimal(1) / 3,
            )
        learn, seen = gpud.learner(dict), set()
        def check():
            seen.add(look(None))
            assert gpud.apply(learn, look) == gpud.isolated(look)(None) == look(None)
        check()
        torch.set_float32_matmul_precision("high"), torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True), torch.set_num_threads(1), np.seterr("raise")
        torch.backends.cudnn.benchmark, matplotlib.rcParams["font.size"] = True, 20
        warnings.simplefilter("always"), np.set_printoptions(precision=2)
        decimal.getcontext().prec = 3
        check()
        for block in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
            with block:
                check()
            check()
        print(len(seen))
    """
    assert script(source) == "5\n"


def make_optimiser():
    part = Box(hypers=[{"lr": 0.1}, {"lr": 0.2}])
    arrays = {"scale": torch.ones(3), "table": np.ones(3), "big": np.ones(1 << 20)}
    return Box(opt=part, cbs=[Box(n=0), Box(n=1)], tags={"a"}, recent=collections.deque(), **arrays)


def test_writes_through_attributes_and_items_reach_the_worker():
    learn = gpud.learner(make_optimiser)
    learn.opt.hypers[0]["lr"] = 0.5
    del learn.opt.hypers[1]["lr"]
    learn.cbs.append(Box(n=2))
    learn.cbs.reverse()
    learn.tags.add("b")
    learn.recent.append(1)
    learn.scale[1:].zero_()
    learn.table[0] = 9
    with pytest.raises(ValueError, match="read-only"):
        learn.big[0] = 9
    copy = gpud.fetch(learn)
    assert (copy.opt.hypers, [cb.n for cb in copy.cbs]) == ([{"lr": 0.5}, {}], [2, 1, 0])
    assert (copy.tags, list(copy.recent), type(learn.cbs)) == ({"a", "b"}, [1], list)
    assert (copy.scale.tolist(), copy.table.tolist()) == ([1, 0, 0], [9, 1, 1])


def test_a_write_to_a_parameters_data_reaches_the_worker():
    learn = gpud.learner(torch.nn.Linear, 2, 1)
    learn.weight.data.fill_(2)
    learn.bias.data[0] = 1
    assert learn(torch.ones(2)).item() == 5


def test_a_write_to_an_older_copy_is_made_if_it_is_safe_and_refused_if_not():
    learn = gpud.learner(make_optimiser)
    hypers, cbs, scale = learn.opt.hypers[1], learn.cbs, learn.scale
    gpud.apply(learn, lambda box: box.cbs.append(Box(n=2)) or box.scale.add_(1).sum())
    hypers["lr"] = 0.7
    assert learn.opt.hypers[1] == {"lr": 0.7}
    cbs.pop(0)
    with pytest.raises(gpud.Error, match=r"change to \.cbs could not be made.*length has changed"):
        learn.echo(1)
    scale *= 2
    with pytest.raises(gpud.Error, match=r"change to \.scale.*changed there since"):
        learn.echo(1)
    assert (len(learn.cbs), learn.scale.tolist()) == (3, [2, 2, 2])


def test_a_change_to_a_calls_result_reaches_the_learner_if_it_holds_that():
    learn = gpud.learner(make_optimiser)
    gpud.apply(learn, lambda box: list(box.opt.hypers)).clear()
    assert len(learn.opt.hypers) == 2
    gpud.apply(learn, lambda box: box.opt.hypers).clear()
    assert learn.opt.hypers == []


def test_a_list_of_proxies_that_was_read_does_not_keep_its_learner(watch):
    events, learn = watch(), gpud.learner(make_optimiser)
    assert len(learn.cbs) == 2
    del learn
    assert events.learner("ended")["end"]["cause"] == "destroyed"


def test_a_ref_stays_in_the_client_and_takes_the_workers_calls():
    def train(log, state):
        log.append(torch.ones(1))
        state.part.best = len(log)
        try:
            log[5]
        except IndexError:
            return log

    log, state = [], Box(part=Box())
    assert gpud.isolated(train)(gpud.ref(log), gpud.ref(state)) is log
    assert (log, state.part.best) == ([torch.ones(1)], 1)


def test_the_notebooks_globals_and_definitions_are_current():
    source = """
        import warnings
        warnings.simplefilter("ignore")
        lr, settings, steps = 1, {"scale": 1}, []
        def helper(): return "old"
        class Trainer:
            best = 0
            def fit(self):
                steps.append(1)
                Trainer.best += 1
                return lr, settings["scale"], helper(), len(steps), Trainer.best
        learn = gpud.learner(Trainer)
        print(*learn.fit())
        lr, settings["scale"] = 2, 3
        def helper(): return "new"
        print(*learn.fit())
        print(*gpud.apply(learn, lambda trainer: Trainer.fit(trainer)))
        Trainer.extra = lambda self: lr
        print(learn.extra())
    """
    assert script(source) == "1 1 old 1 1\n2 3 new 2 2\n2 3 new 3 3\n2\n"


def test_patches_on_libraries_apply_in_the_worker(tmp_path):
    (tmp_path / "tweaks.py").write_text(
        "import fractions\nfractions.Fraction.half = lambda f: f / 2"
    )
    (tmp_path / "shapes.py").write_text(
        "import functools\n@functools.singledispatch\ndef kind(value): return 'other'"
    )
    source = """
        import functools, fractions, json, tweaks
        from shapes import kind
        learn = gpud.learner(fractions.Fraction, 3)
        original = json.dumps
        @functools.wraps(original)
        def shout(value): return original(value).upper()
        json.dumps = shout
        fractions.Fraction.twice = property(lambda self: 2 * self)
        @kind.register
        def _(value: int): return "whole"
        print(learn.twice, learn.half(), *gpud.apply(learn, lambda _: (json.dumps("a"), kind(1))))
    """
    assert script(source, cwd=tmp_path) == '6 3/2 "A" whole\n'


def test_plain_pickle_in_the_worker_saves_what_the_notebook_defined(tmp_path):
    source = """
        import torch
        def activation(x): return x
        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(2, 1)
                self.activation, self.tuned = activation, torch.backends.cudnn.benchmark
        learn = gpud.learner(Net)
        gpud.apply(learn, lambda net: activation(isinstance(net, Net)))
        gpud.apply(learn, torch.save, "net.pt")
        loaded = torch.load("net.pt", weights_only=False)
        print(type(loaded) is Net, loaded.activation is activation)
    """
    assert script(source, cwd=tmp_path) == "True True\n"


def test_a_client_that_has_a_context_is_warned_once():
    source = """
        import torch, warnings
        from gpud._adapters.torch.adapter import Torch
        warnings.simplefilter("always", gpud.Warning)
        Torch.holds_a_context = lambda self: True
        gpud.learner(dict), gpud.learner(dict)
    """
    assert start_script(source).communicate()[1].count("has initialised CUDA itself") == 1


def test_hidden_gpus_still_go_to_workers(gpus, monkeypatch):
    gpus.serve()
    source = """
        import os
        gpud.hide_gpus(), gpud.hide_gpus()
        look = lambda: os.environ["CUDA_VISIBLE_DEVICES"]
        print(repr(look()), gpud.isolated(look)())
    """
    assert script(source) == "'' 0\n"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert script(source) == "'' 2\n"


def test_a_kept_learner_outlives_its_session_and_is_found_again(serve, capsys):
    serve()
    source = """
        class Counter:
            count = 0
            def step(self):
                self.count += 1
                print("step", self.count)
        gpud.learner(Counter, name="counter", keep=True).step()
    """
    assert finish(start_script(source)) == "step 1\n"
    learn = gpud.attach("counter")
    learn.step()
    assert (capsys.readouterr().out, gpud.fetch(learn).count) == ("step 2\n", 2)
    with pytest.raises(gpud.Error, match="replace=True"):
        gpud.learner(Box, name="counter", keep=True)
    del learn
    assert script("gpud.attach('counter').step()") == "step 3\n"
    gpud.learner(Box, name="counter", keep=True, replace=True)
    assert len(status()["learners"]) == 1
    cli("destroy", "counter")
    with pytest.raises(gpud.NoSuchLearner):
        gpud.attach("counter")


def test_a_global_that_cannot_follow_does_not_stop_later_calls(no_torch):
    source = """
        import contextlib, gc, sqlite3, workloads
        class Unloadable:
            def __reduce__(self): return int, ("x",)
        data = 1
        learn = gpud.learner(workloads.Box)
        learn.run(lambda: data)
        for data in (sqlite3.connect(":memory:"), gpud.share(2), Unloadable()):
            getattr(data, "id", None) and data.release()
            with contextlib.suppress(ValueError):
                learn.echo(0)
            try:
                learn.run(lambda: data.cursor())
            except gpud.TransferError as error:
                print(str(error).startswith("`data` stayed"), learn.echo("alive"))
            data = 1
            assert learn.run(lambda: data) == 1

        gc.disable()
        pid = learn.run(lambda: learn.run(__import__("os").getpid))
        del learn
        import support
        support.wait_for_exit(pid)
    """
    assert script(source) == "True alive\n" * 3


def test_the_latest_cuda_seed_or_state_applies_when_cuda_is_initialised():
    """With a stand-in for the GPU's generator."""
    source = """
        import types, torch
        from gpud._adapters.torch.settings import GENERATOR
        cuda, applied = torch.cuda, []
        cuda.random.device_count = lambda: 1
        set_state = lambda state: applied.append(bytes(state.tolist()))
        cuda.default_generators = [
            types.SimpleNamespace(manual_seed=applied.append, set_state=set_state)
        ]
        queued = len(cuda._queued_calls)
        for steps in ([b"a", b"b"], [1, b"c"], [b"d", 2], [3, b"e", 4, b"f", b"g"]):
            for step in steps:
                if isinstance(step, int):
                    torch.manual_seed(step)
                else:
                    GENERATOR.set((GENERATOR.get()[0], step))
            # In the order of torch.cuda._lazy_init.
            pending = cuda._queued_calls[queued:] + cuda._lazy_seed_tracker.get_calls()
            for call, _ in filter(None, pending):
                call()
            assert applied[-1] == GENERATOR.get()[1] == steps[-1], (steps, applied)
        assert len(cuda._queued_calls) == queued
    """
    script(source)
