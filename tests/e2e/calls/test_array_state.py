"""All that can be changed in an array or a tensor besides its values travels both ways."""

import importlib
import os
import sys
import threading

import gpud
import numpy as np
import pytest
import torch
from workloads import Box

pytestmark = pytest.mark.filterwarnings("ignore:Named tensors")


class Tagged(torch.Tensor):
    pass


class Labelled(np.ndarray):
    pass


def state(x):
    if isinstance(x, np.ndarray):
        own = type(x).__name__, getattr(x, "__dict__", None), x.flags.writeable, x.flags.aligned
        return *own, x.dtype, x.tolist()
    tables = x._backward_hooks, x._post_accumulate_grad_hooks
    grad = x.grad if x.is_leaf or x.retains_grad else None
    return (
        *(type(x).__name__, vars(x), x.dtype, x.tolist(), x.requires_grad, x.is_leaf),
        *(x.retains_grad, [len(each or ()) for each in tables], x.is_shared()),
        *(getattr(x, "names", None), getattr(x, "grad_dtype", None) if x.is_leaf else None),
        None if grad is None else grad.tolist(),
    )


def ramp():
    return torch.arange(4.0).reshape(2, 2).clone()


def leaf():
    return ramp().requires_grad_()


def locked():
    x = np.arange(3.0)
    x.flags.writeable = False
    return x


def noted():
    x = ramp()
    x.note = 1
    return x


CHANGES = {
    "hook": (leaf, lambda x: x.register_hook(lambda grad: grad * 2)),
    "late hook": (leaf, lambda x: x.register_post_accumulate_grad_hook(lambda x: None)),
    "hook on data": (ramp, lambda x: x.requires_grad_().register_hook(torch.neg)),
    "hook on a result": (lambda: leaf() * 2, lambda x: x.register_hook(torch.neg)),
    "retain": (lambda: leaf() * 2, lambda x: x.retain_grad()),
    "detach": (lambda: leaf() * 2, lambda x: x.detach_()),
    "join a graph": (ramp, lambda x: x.mul_(leaf())),
    "share": (ramp, lambda x: x.share_memory_()),
    "class": (ramp, lambda x: setattr(x, "__class__", Tagged)),
    "attribute": (noted, lambda x: delattr(x, "note")),
    "gradient": (ramp, lambda x: setattr(x, "grad", ramp())),
    "transpose": (ramp, lambda x: setattr(x, "data", x.data.t())),
    "dtype": (ramp, lambda x: setattr(x, "data", x.data.double())),
    "grow": (ramp, lambda x: x.resize_(6).fill_(1)),
    "lock": (lambda: np.arange(3.0), lambda x: x.setflags(write=False)),
    "write, lock": (lambda: np.arange(3.0), lambda x: (x.fill(1), x.setflags(write=False))),
    "unlock, write": (locked, lambda x: (x.setflags(write=True), x.fill(1))),
    "align": (lambda: np.arange(3.0), lambda x: x.setflags(align=False)),
    "shape": (lambda: np.arange(4.0), lambda x: x.resize((2, 2))),
    "fields": (lambda: np.zeros(2, "i4,i4"), lambda x: setattr(x.dtype, "names", ("a", "b"))),
    "label": (lambda: np.arange(3.0).view(Labelled), lambda x: setattr(x, "unit", "m")),
}
if hasattr(torch.Tensor, "rename_"):
    CHANGES["names"] = ramp, lambda x: x.rename_("a", None).add_(1)
    CHANGES["no names"] = lambda: ramp().rename_("a", "b"), lambda x: x.rename_(None)
if hasattr(torch.Tensor, "grad_dtype"):
    CHANGES["grad_dtype"] = leaf, lambda x: setattr(x, "grad_dtype", torch.float64)


def weight(x):
    """A weight's changes travel only with a call that passes it."""
    return x if torch.is_tensor(x) and x.requires_grad and x.is_leaf else None


def test_each_change_travels_both_ways():
    learn = gpud.learner(Box)
    keep = gpud.apply(learn, lambda box: lambda x: setattr(box, "x", x))
    for name, (make, change) in CHANGES.items():
        change(local := make())
        expected = state(local)
        # As a plain argument, if it can be one.
        learn.run(lambda change=change: lambda x: change(x) is None)(x := make())
        assert state(x) == expected, name
        keep(x := make())
        gpud.apply(learn, lambda box, change, _: change(box.x) is None, change, weight(x))
        assert state(x) == expected, name
        keep(x := make())
        again = weight(x)
        change(x)
        assert gpud.apply(learn, lambda box, _: repr(state(box.x)), again) == repr(expected), name
        if name != "align":
            assert gpud.apply(learn, lambda _, x: repr(state(x)), local) == repr(expected), name


@pytest.mark.slow
def test_a_change_to_one_of_many_small_arrays_shows():
    learn = gpud.learner(Box)
    cases = [each for each in CHANGES.values() if weight(each[0]()) is None]
    ours, local = ([make() for make, _ in cases] for _ in range(2))
    learn.xs = [*ours, *(ramp() for _ in range(40)), *(np.zeros(2) for _ in range(40))]
    for at, (_, change) in enumerate(cases):
        gpud.apply(learn, lambda box, at, change: change(box.xs[at]) is None, at, change)
        change(local[at])
        assert state(ours[at]) == state(local[at]), at


def test_a_hook_runs_here_until_its_handle_removes_it():
    def gradient(x):
        return torch.autograd.grad(x.sum(), x)[0][0, 0].item()

    def double(x):
        return x.register_hook(lambda grad: grad * 2)

    learn = gpud.learner(Box)
    for run in learn.run, lambda *args: gpud.isolated(args[0])(args[1]):
        handle = run(double, x := leaf())
        own = x.register_hook(lambda grad: grad * 3)
        assert gradient(x) == 6
        learn.run(tuple)
        handle.remove()
        assert gradient(x) == learn.run(gradient, x) == 3
        own.remove()
    y = leaf() * 1
    learn.run(lambda y: (double(y), y.retain_grad())[1], y)
    y.sum().backward()
    assert y.grad[0, 0] == 2


def test_a_hook_that_cannot_travel_raises_when_it_is_due():
    def watch(x):
        x.register_hook(lambda grad, local=threading.local(), pipe=os.scandir(): grad)  # noqa: B008

    gpud.learner(Box).run(watch, x := leaf())
    with pytest.raises(gpud.TransferError, match="cannot be sent"):
        x.sum().backward()


def test_a_gradient_does_not_skip_what_a_call_did_in_place():
    learn, x = gpud.learner(Box), leaf()
    for change in lambda y: y.mul_(3), lambda y: y.grad_fn.register_hook(print):
        learn.run(lambda y, change=change: change(y) is None, y := x * 1)
        with pytest.raises(gpud.Error, match="gradients do not flow"):
            y.sum().backward()


def test_other_views_of_its_memory_end_as_they_would_locally():
    learn = gpud.learner(Box)
    for view, change in [
        (lambda whole: whole[1], lambda x: x.t_()),
        (lambda whole: whole[1], lambda x: x.unsqueeze_(0).add_(1)),
        (lambda whole: whole[1], lambda x: setattr(x, "data", x + 1)),
        (lambda whole: whole.detach().requires_grad_(), lambda x: setattr(x, "data", x.data + 1)),
    ]:
        seen = []
        for run in learn.run, lambda function, x: function(x):
            x = view(whole := torch.arange(8.0).reshape(2, 2, 2))
            run(lambda x, change=change: change(x) is None, x)
            whole += 10
            seen.append((x.tolist(), whole.tolist()))
        assert seen[0] == seen[1]
    for x, change in [
        (torch.arange(8.0)[2:6], lambda x: x.add_(1).resize_(2)),
        (np.arange(4.0).reshape(2, 2), lambda x: setattr(x, "dtype", np.int64)),
    ]:
        with pytest.raises(gpud.TransferError, match="cannot be changed in place"):
            learn.run(change, x)


def test_a_view_that_one_side_keeps_stays_as_it_was_when_the_other_assigns_data():
    learn, x = gpud.learner(Box), torch.zeros(3)
    gpud.apply(learn, lambda box, x: setattr(box, "view", x[:2]), x)
    x.data = torch.ones(3)
    assert gpud.apply(learn, lambda box: box.view.tolist()) == [0, 0]
    view = x[:2]
    gpud.apply(learn, lambda _, x: setattr(x, "data", x + 1), x)
    assert (view.tolist(), x.tolist()) == ([1, 1], [2, 2, 2])


def test_a_process_that_a_call_forks_writes_to_a_shared_tensor():
    def fork(x):
        if not (child := os.fork()):
            x[0, 0] = 9
            os._exit(0)
        os.waitpid(child, 0)

    gpud.learner(Box).run(fork, x := ramp().share_memory_())
    assert x[0, 0] == 9


def test_a_modules_variables(tmp_path, monkeypatch):
    (tmp_path / "consts.py").write_text(
        "import numpy, torch\n"
        "table, scale = numpy.zeros(2), torch.ones(2)\n"
        "def change():\n"
        "    table.flags.writeable = False\n"
        "    scale.unit = ['m']\n"
        "    scale.share_memory_()\n"
        "def look():\n"
        "    return table.flags.writeable, vars(scale)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    learn, consts = gpud.learner(Box), importlib.import_module("consts")
    try:
        learn.run(consts.change)
        assert consts.look() == (False, {"unit": ["m"]})
        assert consts.scale.is_shared()
        consts.table.flags.writeable = True
        del consts.scale.unit
        assert learn.run(consts.look) == (True, {})
    finally:
        del sys.modules["consts"]
