"""The API: what `learner` makes of its argument, what a proxy forwards, and `isolated`."""

import functools
import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import gpud
import pytest
import torch
from support import ROOT, is_gone, script
from workloads import Box, announce, sleep_for_ever


def test_the_demo_is_accurate_and_every_receipt_is_verified():
    command = [sys.executable, ROOT / "examples/cross_validation.py"]
    last = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[
        -1
    ]
    assert float(last.split()[2].rstrip("%;")) >= 95
    assert last.endswith("5 of 5 receipts verified")


def test_functions_classes_and_partials_are_called_and_the_rest_is_copied():
    assert gpud.learner(lambda a, b: Box(total=a + b), 1, kwargs={"b": 2}).total == 3
    assert gpud.learner(Box, kwargs={"name": "inner"}, name="outer").name == "inner"
    assert gpud.learner(functools.partial(Box, size=4)).size == 4
    model = torch.nn.Linear(2, 1)
    learn = gpud.learner(model)
    assert torch.equal(learn(torch.ones(2)), model(torch.ones(2)))
    assert list(gpud.learner([3, 1, 2])) == [3, 1, 2]


def test_a_proxy_forwards_attributes_items_iteration_and_len():
    learn = gpud.learner(lambda: torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU()))
    assert (len(learn), learn[0].out_features, learn.training) == (2, 3, True)
    assert [repr(layer) for layer in learn][1] == "ReLU()"
    assert [tuple(each.shape) for each in learn.parameters()] == [(3, 2), (3,)]
    assert learn.eval() is learn
    assert learn[0] is learn[0]
    learn[1], learn.note = torch.nn.Tanh(), "set here"
    learn.first = learn[0]
    assert gpud.apply(learn, lambda net: (net.note, net.first is net[0])) == ("set here", True)
    del learn.note, learn.first
    assert not hasattr(learn, "note")
    assert isinstance(gpud.fetch(learn)[1], torch.nn.Tanh)
    assert torch.equal(learn[0].weight * 2, learn.state_dict()["0.weight"] * 2)
    with pytest.raises(IndexError):
        learn[5]


def test_a_proxy_can_do_only_what_its_object_can():
    plain, table = gpud.learner(Box), gpud.learner(dict, kwargs={"a": 1})
    assert not callable(plain)
    assert plain
    with pytest.raises(TypeError):
        len(plain)
    assert ("a" in table, table == {"a": 1}, dict(table.items())) == (True, True, {"a": 1})


def test_only_destroy_and_purge_are_reserved():
    names = ["id", "name", "pid", "state", "info", "fetch", "apply", "learner", "_state", "close"]
    learn = gpud.learner(Box, kwargs={**{name: name for name in names}, "part": Box(destroy=1)})
    assert [getattr(learn, name) for name in names] == names
    assert learn.part.destroy == 1
    assert [name for name in dir(type(learn)) if not name.startswith("_")] == ["destroy", "purge"]


def test_an_object_is_released_with_its_last_proxy():
    def make(box):
        made = Box()
        box.made = weakref.ref(made)
        return made

    learn = gpud.learner(Box)
    proxy = gpud.apply(learn, make)
    assert gpud.apply(learn, lambda box: box.made()) is proxy
    del proxy
    assert gpud.apply(learn, lambda box: box.made()) is None


def test_looking_at_a_busy_or_ended_learner_does_not_wait(fifo, background):
    learn = gpud.learner(lambda: Box(part=Box()), name="net")
    part = learn.part
    call = background(learn.run, sleep_for_ever, fifo)
    fifo.read_text()
    assert repr(learn) == "<gpud learner 'net': Box, on cpu>"
    assert repr(part) == "<gpud proxy of a Box in learner 'net'>"
    assert "destroy" in dir(learn)
    assert not hasattr(learn, "_repr_mimebundle_")
    learn.destroy()
    assert repr(learn) == "<gpud learner 'net': Box, ended>"
    assert isinstance(call.exception(), gpud.LearnerDestroyed)


def test_a_proxy_says_what_to_write_instead_of_pickling_it(tmp_path):
    learn, other = gpud.learner(torch.nn.Linear, 2, 2), gpud.learner(Box)
    with pytest.raises(gpud.TransferError, match=r"gpud\.fetch"):
        torch.save(learn, tmp_path / "m")
    with pytest.raises(gpud.TransferError, match=r"gpud\.share\(proxy\)"):
        other.echo(learn)


def test_threads_get_their_own_replies():
    learn = gpud.learner(Box)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(learn.echo, range(500))) == list(range(500))


def test_each_isolated_call_has_a_worker_that_is_gone_when_it_returns():
    @gpud.isolated
    def fold(number, *, scale=1):
        """Its own text."""
        return Box(pid=os.getpid(), score=number * scale)

    first, second = fold(1), fold(2, scale=5)
    assert (type(first), first.score, second.score) == (Box, 1, 10)
    assert first.pid != second.pid
    assert is_gone(first.pid)
    assert is_gone(second.pid)
    assert (fold.__name__, fold.__doc__, fold.last_receipt.verified) == (
        "fold",
        "Its own text.",
        True,
    )


def test_concurrent_isolated_calls_never_replace_each_other(fifo, background):
    named = gpud.learner(Box, name="same")

    @gpud.isolated(name="same", device="cpu")
    def meet(speaks):
        return announce(fifo) if speaks else fifo.read_text()

    listener, speaker = background(meet, False), background(meet, True)
    assert (listener.result().isdigit(), speaker.result()) == (True, None)
    assert named.echo(1) == 1


def test_isolated_works_on_imported_functions_methods_and_itself(tmp_path):
    (tmp_path / "folds.py").write_text(
        "import gpud\ncalls = []\n@gpud.isolated\n"
        "def count():\n    calls.append(1)\n    return len(calls)"
    )
    source = """
        import folds
        @gpud.isolated
        def depth(n): return n and 1 + depth(n - 1)
        class Study:
            base = 40
            @gpud.isolated
            def trial(self, n): return self.base + n
        print(folds.count(), folds.count(), depth(2), Study().trial(2))
    """
    assert script(source, cwd=tmp_path) == "1 2 2 42\n"


def test_the_readmes_example_runs_and_prints_a_verified_receipt():
    source = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert re.search(r"^freed .* verified$", script(source), re.MULTILINE)
