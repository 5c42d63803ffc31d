"""A parked learner has no worker, and comes back as it was."""

import array
import gc
import json
import os
import resource
import signal
import socket
import sys
import threading

import gpud
import pytest
from support import blank_bytes, cli, eventually, finish, is_gone, script, start_script
from workloads import MIB, Box, SavedItsOwnWay, fork_child, take_host

TYPED_MODEL = """
import torch
calls = 0
class Net(torch.nn.Linear):
    def forward(self, inputs):
        global calls
        calls += 1
        return super().forward(torch.nn.functional.dropout(inputs, 0.2, self.training))
def build():
    return Net(4, 1)
def scaled(outputs, targets):
    return (outputs - targets).square().mean() * calls
"""


@pytest.fixture
def models():
    import parked_models

    return parked_models


def state(learn):
    return gpud.info(learn).state


def what_would_be_lost(learn):
    """Parks it as the idle timer would, unless that loses something."""
    try:
        learn._gpud_state.peer.ask("park", lossless=True)
    except gpud.DaemonError as error:
        return str(error).splitlines()[0]


def test_training_after_parking_matches_an_unbroken_run(models):
    import torch

    unbroken, learn = (gpud.learner(models.Trainer, "cpu", 1, seed=1) for _ in range(2))
    optimizer = learn.optimizer
    for _ in range(2):
        assert learn.fit() == unbroken.fit()
        pid = gpud.info(learn).pid
        assert gpud.park(learn).verified
        assert (state(learn), is_gone(pid)) == ("parked", True)
    assert learn.fit() == unbroken.fit()
    torch.testing.assert_close(
        learn.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )
    assert learn.optimizer is optimizer
    assert gpud.apply(learn, lambda own: own.model[4].weight is own.model[0].weight)


def test_tensors_come_back_as_they_were(models, tmp_path):
    import torch

    learn = gpud.learner(models.oddities, tmp_path)
    gpud.apply(learn, lambda own: own.update(result=own["half"] * 2))
    gpud.park(learn)
    assert gpud.info(learn).parking.snapshot_bytes < blank_bytes() + 41_000_000, (
        "the mapped file was copied"
    )

    def check(own):
        own["base"].zero_()
        own["window"][:] = 7
        assert not own["column"].any() and not own["bits"].any()
        assert own["column"].stride() == (6,)
        assert torch.equal(own["sparse"].to_dense(), torch.eye(3)) and own["sparse"].is_sparse
        assert own["half"].is_leaf and own["half"].requires_grad
        assert own["half"].dtype == torch.bfloat16
        assert own["conjugate"].item() == 1 - 2j
        assert own["empty"].shape == (0, 3) and own["meta"].is_meta
        assert own["lazy"](torch.ones(1, 3, dtype=torch.float64)).shape == (1, 2)
        assert own["lstm"](torch.ones(1, 2))[0].requires_grad
        assert torch.equal(own["slices"], torch.arange(10_000_000, dtype=torch.float32))
        assert not own["result"].is_leaf

    gpud.apply(learn, check)
    assert models.np.load(tmp_path / "big.npy", mmap_mode="r")[4:6].tolist() == [0, 7]
    assert not gpud.apply(learn, models.holds_a_snapshot)
    with pytest.raises(RuntimeError, match="before the learner was parked"):
        gpud.apply(learn, lambda own: own["result"].sum().backward())


def test_a_purged_fastai_learner_trains_on_exactly(models):
    import torch

    learn = gpud.learner(models.fastai_learner, seed=0)
    learn.fit_one_cycle(1, 0.01)
    history = learn.recorder.lrs
    assert what_would_be_lost(learn) is None
    assert learn.recorder.lrs == history
    learn.fit_one_cycle(2, 0.01)
    values = gpud.apply(learn, lambda own: [list(row) for row in own.recorder.values])
    weights, expected = gpud.apply(learn, models.unbroken_fastai_run)
    assert values == expected
    torch.testing.assert_close(learn.model.state_dict(), weights, rtol=0, atol=0)


def test_a_typed_learner_is_parked_from_the_cli_and_trains_on_exactly(models, tmp_path):
    (tmp_path / "model.py").write_text(TYPED_MODEL)
    inputs = models.np.random.default_rng(0).normal(size=(40, 4))
    models.np.savez(tmp_path / "data.npz", x=inputs, y=inputs[:, :1])
    model = ("--model", "model.py", "--loss", "scaled", "--seed", 0, "--python", sys.executable)

    def train(name):
        steps = cli("train", name, "--data", "data.npz", "--json", cwd=tmp_path).stdout
        return [json.loads(line)["loss"] for line in steps.splitlines()]

    try:
        for name in ("unbroken", "typed"):
            cli("create", name, *model, cwd=tmp_path)
        for _ in range(2):
            assert train("typed") == train("unbroken")
            cli("park", "typed")
        assert train("typed") == train("unbroken")
    finally:
        cli("destroy", "unbroken", "typed", check=False)
    for name in ("typed", "unbroken"):
        cli("destroy", name)


def test_a_lossless_snapshot_says_what_it_would_lose(models):
    def start_helpers(own):
        import concurrent.futures

        import tqdm

        tqdm.tqdm(range(1), file=sys.stdout).close()
        sys.pool = concurrent.futures.ThreadPoolExecutor()
        sys.pool.submit(int).result()

    def start_company(own):
        threading.Thread(target=threading.Event().wait, name="saver", daemon=True).start()
        return fork_child()

    learn = gpud.learner(models.Trainer)
    gpud.apply(learn, start_helpers)
    learn.fit()
    assert what_would_be_lost(learn) is None
    gpud.apply(learn, lambda own: setattr(sys, "stray", own.loss.detach().repeat(1024)))
    gpud.apply(learn, lambda own: setattr(own, "pending", own.model[0].weight.square()))
    assert what_would_be_lost(learn) == (
        "parking would lose an autograd graph that has not been through a backward pass, "
        "4.0 KiB in 1 tensor that the learner does not reach, the largest of shape (1024,)"
    )
    child = gpud.apply(learn, start_company)
    assert f"thread 'saver', the child process {child} " in what_would_be_lost(learn)


def test_what_the_learner_does_not_reach_is_gone(no_torch):
    data = gpud.share(b"shared" * 1000)
    learn = gpud.learner(lambda data: Box(data=data), data)
    learn.run(take_host, 100 * MIB)
    data.release()
    assert learn.purge().freed_bytes > 100 * MIB
    assert gpud.info(learn).parking.snapshot_bytes < blank_bytes() + MIB
    assert learn.data == b"shared" * 1000
    assert not learn.run(lambda: hasattr(sys, "parked"))


def test_proxies_copies_and_refs_go_on_working(no_torch):
    seen = []
    learn = gpud.learner(Box, kwargs={"log": [], "tell": gpud.ref(seen.append)})
    kept, dropped = learn.run(Box), learn.run(Box)
    kept.value = 1
    gpud.apply(dropped, lambda own: setattr(own, "value", b"x" * 8 * MIB))
    log = learn.log
    log.append("before")
    for _ in range(2):
        gpud.park(kept)
        dropped = None
        log.append("while parked")
        fresh = [learn.run(Box) for _ in range(20)]
        assert kept.value == 1
        assert learn.echo(kept) is kept
        assert [learn.echo(each) for each in fresh] == fresh
    assert gpud.info(learn).parking.snapshot_bytes < blank_bytes() + MIB, (
        "the dropped proxy's object was kept"
    )
    assert learn.log == ["before", "while parked", "while parked"]
    learn.tell("called back")
    assert seen == ["called back"]


def test_only_a_use_wakes_a_parked_learner(no_torch, capsys):
    learn = gpud.learner(Box, kwargs={"part": Box()}, name="sleepy")
    part = learn.part
    receipt = gpud.park(learn)
    assert repr(learn) == "<gpud learner 'sleepy': Box, parked>"
    assert "Box" in repr(part)
    assert "purge" in dir(learn)
    assert gpud.park(learn) == receipt
    del part
    assert "parked" in repr(gpud.status())
    assert (state(learn), gpud.info(learn).parkings) == ("parked", 1)
    assert learn.echo(1) == 1
    assert capsys.readouterr().err == ""

    cli("park", "sleepy")
    eventually(lambda: "parked" in repr(learn))
    assert learn.echo(2) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line == f"gpud: learner 'sleepy' is back on cpu; {gpud.info(learn).parking.message}"

    gpud.park(learn)
    learn.destroy()
    for use in (learn.purge, lambda: learn.echo(3)):
        with pytest.raises(gpud.LearnerDestroyed):
            use()


def test_the_notebooks_definitions_and_surroundings_come_back(no_torch, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "hidden.py").write_text("class Part:\n    size = 4\n")
    script(
        """
        import fractions, importlib.util, os, pickle, random, warnings
        warnings.simplefilter("ignore", gpud.Warning)
        rate, history, table = 2, [], {"a": 1}
        fractions.Fraction.twice = lambda self: self * rate

        class Model:
            def __init__(self):
                file = os.path.abspath("hidden.py")
                spec = importlib.util.spec_from_file_location("hidden", file)
                sys.modules["hidden"] = module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
                self.part = module.Part()
                os.chdir("inner")
                os.environ["THERE"] = "yes"
            def step(self):
                history.append(rate)
                return list(history)
            def draw(self):
                return random.random()

        def look_up(model):
            return table["a"]

        learn = gpud.learner(Model)
        os.environ["HERE"] = "too"
        assert (learn.step(), gpud.apply(learn, look_up)) == ([2], 1)
        gpud.park(learn)
        rate = 3
        Model.added = lambda self: "added"
        assert learn.step() == [2, 3]
        assert (gpud.apply(learn, look_up), learn.added(), learn.part.size) == (1, "added", 4)
        assert gpud.apply(learn, lambda _: fractions.Fraction(1).twice()) == 3
        assert gpud.apply(learn, lambda model: type(pickle.loads(pickle.dumps(model))) is Model)
        bare = gpud.apply(learn, lambda _: object.__new__(Model))
        assert type(gpud.fetch(bare)) is Model
        assert gpud.apply(learn, lambda _: os.getcwd()).endswith("inner")
        assert gpud.apply(learn, lambda _: os.getenv("THERE") + os.getenv("HERE")) == "yestoo"

        random.seed(5)
        expected = [random.random() for _ in range(3)]
        random.seed(5)
        first = learn.draw()
        gpud.park(learn)
        assert [first, learn.draw(), random.random()] == expected
        """,
        cwd=tmp_path,
    )


def test_the_cells_namespace_comes_back(no_torch):
    out = script(
        """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance(user_module=sys.modules["__main__"])
        shell.run_line_magic("load_ext", "gpud")
        given = 20
        cell = "import math\\nwith open('/dev/null') as f: pass\\ndef add(n): return n + given"
        for _ in range(2):
            shell.run_cell_magic("gpud", "lab -i given --memory 1GiB", cell)
        assert gpud.info(gpud.attach("lab")).limit_bytes == 1 << 30
        assert shell.run_line_magic("gpud", "park lab").verified
        shell.run_cell_magic("gpud", "lab", "print(add(math.floor(1.5)), f.closed)")
        try:
            shell.run_cell_magic("gpud", "lab --memory 2GiB", "pass")
        except Exception as error:
            print(error)
        """
    )
    assert out == "21 True\n--memory cannot change 'lab', which exists; %gpud destroy lab first\n"


def test_something_unpicklable_is_named_and_the_learner_stays(no_torch):
    learn = gpud.learner(lambda: Box(parts=[1, Box(server=socket.socket(socket.AF_UNIX))]))
    pid = gpud.info(learn).pid
    with pytest.raises(gpud.TransferError, match=r"learner\.parts\[1\]\.server cannot be saved"):
        gpud.park(learn)
    numbers = learn.run(lambda: (n for n in range(3)))
    learn.parts.pop()
    assert next(numbers) == 0
    with pytest.raises(gpud.TransferError, match="your proxy of a generator"):
        gpud.park(learn)
    assert (next(numbers), learn.run(os.getpid)) == (1, pid)
    del numbers
    gc.collect()
    assert gpud.park(learn).verified


@pytest.mark.parametrize(
    "items", [(b"x", "x"), pytest.param((1, array.array("B", b"x")), marks=pytest.mark.slow)]
)
def test_too_little_host_memory_leaves_the_learner_as_it_was(small_cgroup, no_torch, items):
    def join():
        (small_cgroup / "cgroup.procs").write_text("0")
        return {}

    def fill(own, item):
        own.clear()
        own["data"] = item << 770 * MIB if item == 1 else item * (110 * MIB)
        return resource.getrlimit(resource.RLIMIT_DATA)

    with gpud.learner(join) as learn:
        limits = set()
        # All but `bytes` are copied in one step as they are pickled.
        for item in items:
            limits.add(gpud.apply(learn, fill, item))
            with pytest.raises(gpud.HostMemoryError, match="not enough host memory"):
                gpud.park(learn)
            assert gpud.apply(learn, lambda own: sys.getsizeof(own["data"])) > 100 * MIB
        assert len(limits) == 1


def test_a_failed_restore_keeps_the_snapshot(no_torch, tmp_path):
    class Needy(SavedItsOwnWay):
        def __getstate__(self):
            return {"value": 5}

        def __setstate__(self, state):
            vars(self).update(state, text=(tmp_path / "needed").read_text())

    learn = gpud.learner(lambda: Box(needy=Needy(), log=[]))
    log = learn.log
    (tmp_path / "needed").write_text("gone soon")
    gpud.park(learn)
    (tmp_path / "needed").unlink()
    log.append("not lost")
    with pytest.raises(gpud.DaemonError, match=r"FileNotFoundError.*needed"):
        learn.echo(1)
    assert state(learn) == "parked"
    (tmp_path / "needed").write_text("here")
    assert (learn.needy.value, learn.needy.text, learn.log) == (5, "here", ["not lost"])


def test_an_interrupted_park_leaves_the_learner_as_it_was(no_torch, fifo):
    client = start_script(
        """
        import os
        from workloads import SavedItsOwnWay
        class Slow(SavedItsOwnWay):
            def __getstate__(self):
                with open(sys.argv[1], "w"): pass
                with open(sys.argv[1]) as file: file.read()
                return {}
        learn = gpud.learner(Slow)
        pid = gpud.info(learn).pid
        try:
            gpud.park(learn)
        except KeyboardInterrupt:
            while gpud.info(learn).state == "parking": pass
            with open(sys.argv[1], "w"): pass
        print(gpud.apply(learn, lambda _: os.getpid()) == pid, gpud.info(learn).parkings)
        """,
        fifo,
    )
    fifo.read_text()
    client.send_signal(signal.SIGINT)
    assert finish(client) == "True 0\n"


def test_calls_that_race_with_parking_each_run_once(no_torch, background):
    learn = gpud.learner(lambda: Box(count=0), name="raced")

    def count(own):
        own.count += 1
        return own.count

    parker = background(lambda: [cli("park", "raced", check=False) for _ in range(8)])
    counts = []
    while not parker.done():
        counts.append(gpud.apply(learn, count))
    assert counts == list(range(1, len(counts) + 1))
    assert gpud.info(learn).parkings > 1


def test_a_kept_learner_stays_parked_through_its_clients_exit_and_a_restart(serve):
    daemon = serve()
    script(
        """
        unit = "kg"
        class Scale:
            def __init__(self): self.weights = [1, 2]
            def __len__(self): return len(self.weights)
            def read(self): return f"{sum(self.weights)} {unit}"
        learn = gpud.learner(Scale, name="scale", keep=True)
        ballast = gpud.apply(learn, lambda _: type("Big", (), {"data": b"x" * 9_000_000})())
        learn.purge()
        """
    )
    own = gpud.learner(Box, kwargs={"part": Box(value=3)})
    part = own.part
    gpud.park(own)
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert part.value == 3

    scale = gpud.attach("scale")
    assert (state(scale), repr(scale)) == ("parked", "<gpud learner 'scale': Scale, parked>")
    assert (len(scale), scale.read(), callable(scale)) == (2, "3 kg", False)
    gpud.park(scale)
    assert gpud.info(scale).parking.snapshot_bytes < blank_bytes() + MIB, (
        "it holds the exited client's objects"
    )
    scale.destroy()


def test_an_idle_park_keeps_the_globals_that_only_the_worker_has(serve, folder):
    (folder / "config").write_text('[idle]\ntimeout = "300ms"')
    serve("--config", folder / "config")
    out = script(
        """
        import time
        from workloads import Box
        calls, seen, table = 0, [], bytearray(5_000_000)
        def count(_):
            global calls
            calls += 1
            seen.append(len(table))
            return calls, len(seen)
        learn = gpud.learner(Box)
        gpud.apply(learn, count)
        while gpud.info(learn).state != "parked": time.sleep(0.02)
        print(gpud.info(learn).parking.snapshot_bytes < 1_000_000, gpud.apply(learn, count))
        """
    )
    assert out == "True (2, 2)\n"
