"""A proxy acts as its object does, or raises."""

import abc
import collections.abc
import copy
import functools
import inspect
import io
import pickle
import types
import weakref

import gpud
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw
from support import eventually, script
from torch import nn
from workloads import Box


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def same_state(proxy, local):
    there, here = proxy.state_dict(), local.state_dict()
    return all(torch.equal(there[key], here[key]) for key in here)


def test_isinstance_sees_the_object_and_misleads_neither_torch_nor_pickle():
    class Base(nn.Module, abc.ABC):
        registered = []  # noqa: RUF012

        def __init_subclass__(cls):
            Base.registered.append(cls)

    def make():
        class Inner(Base, collections.abc.Sized):
            def __len__(self):
                return 1

        return Box(net=network(), inner=Inner(), random=torch.Generator(), call=lambda: 0)

    learn = gpud.learner(make)
    for _ in range(2):
        net, inner = learn.net, learn.inner
        assert [each.__class__ for each in net] == [type(each) for each in network()]
        assert all(isinstance(inner, each) for each in (Base, nn.Module, collections.abc.Sized))
        assert [each.__name__ for each in (inner.__class__, *Base.registered)] == ["Inner"] * 2
        assert not isinstance(inner, nn.Linear | dict | collections.abc.Mapping)
        assert isinstance(net.parameters(), types.GeneratorType)
        assert isinstance(net[0].weight, nn.Parameter)
        assert isinstance(learn.random, torch.Generator)
        assert isinstance(net[0].weight.untyped_storage(), torch.UntypedStorage)
        # Native code would read the proxy as a generator.
        with pytest.raises(TypeError, match="generator"):
            isinstance(torch.rand(1, generator=learn.random), torch.Generator)
        learn.purge()
        assert isinstance(learn, Box)
        assert isinstance(learn, gpud.Proxy)
        assert gpud.info(learn).state == "parked"
    assert inspect.signature(learn.call)
    with pytest.raises(TypeError):
        torch.rand(1, generator=learn.random)
    with pytest.raises(gpud.TransferError):
        torch.as_tensor(net[0].weight, dtype=torch.float64)
    for dump in (pickle.dumps, lambda value: torch.save(value, io.BytesIO())):
        for proxy in (net, net[0].weight):
            with pytest.raises(gpud.TransferError, match=r"gpud\.fetch"):
                dump(proxy)


def test_torch_functions_take_a_parameters_proxy():
    def initialise(model):
        torch.manual_seed(1)
        for each in model.modules():
            if isinstance(each, nn.Linear):
                nn.init.xavier_uniform_(each.weight)
                nn.init.uniform_(each.bias)
        total = torch.zeros(3)
        total += model[0].bias
        line = nn.functional.linear(torch.ones(2), model[0].weight)
        return torch.cat([total, line, torch.cat([model[0].bias, model[1].bias])])

    model, local = gpud.learner(network), network()
    assert torch.equal(initialise(model), initialise(local))
    assert same_state(model, local)
    assert torch.equal(model[0].weight, gpud.learner(local)[0].weight)
    assert (model[0].weight.shape, len(model[0].weight)) == ((3, 2), 3)


def test_print_shows_the_object_while_there_is_one():
    model = gpud.learner(network, name="net", keep=True)
    assert str(model) == f"{model}" == str(network())
    assert repr(model).startswith("<gpud learner 'net'")
    model.purge()
    source = "import torch; m = gpud.attach('net'); print(isinstance(m, torch.nn.Module), m)"
    assert script(source) == f"True {network()}\n"
    model.destroy()
    assert str(model) == repr(model)


def test_copies_are_independent_and_keep_what_they_share():
    model = gpud.learner(network)
    optimiser = gpud.apply(model, lambda net: torch.optim.SGD(net.parameters(), 0.1))
    best, shallow = copy.deepcopy(model.state_dict()), copy.copy(model)
    twin, its_optimiser = copy.deepcopy((model, optimiser))
    assert its_optimiser.param_groups[0]["params"][0] is twin[0].weight
    assert shallow is not model
    assert shallow[0] is model[0]
    model[0].weight.data.zero_()
    assert same_state(twin, network())
    best["2.bias"] += 1
    assert torch.equal(model[2].bias, network()[2].bias)
    model.load_state_dict(best)
    assert torch.equal(model[0].weight, network()[0].weight)


def average(model):
    for own, other in zip(model[0].parameters(), model[0].parameters(), strict=True):
        own.data.mul_(0.5).add_(other.data.numel())


def write_later(write):
    def run(model):
        state = model.state_dict()
        array, row = state["0.bias"].numpy(), model[2].weight.detach()[0]
        for _ in range(3):
            model.eval()
        write(state, array, row)

    return run


WRITES = [
    lambda model: model.state_dict()["0.bias"].zero_(),
    lambda model: model.state_dict()["0.weight"].data.mul_(2),
    lambda model: model[0].bias.detach().add_(1),
    lambda model: model[0].weight.detach().numpy().__setitem__((0, 0), 7),
    lambda model: model[0].weight.detach().T[1].fill_(3),
    lambda model: [each.add_(1) for each in model.buffers()],
    lambda model: model[1].running_mean.data.add_(1),
    lambda model: model[2].bias.requires_grad_(False).numpy().fill(4),
    lambda model: model.eval()(torch.ones(1, 2)).detach().zero_(),
    average,
    write_later(lambda state, array, row: state["1.weight"].data.add_(1)),
    write_later(lambda state, array, row: array.fill(5)),
    write_later(lambda state, array, row: row.neg_()),
]


@pytest.mark.parametrize("held", [0, 100])
def test_a_write_to_a_view_of_the_learners_memory_arrives(held):
    model, local = gpud.learner(network), network()
    model.rows = [[n] for n in range(held)]
    rows = model.rows
    for number, write in enumerate(WRITES):
        write(model), write(local)
        assert same_state(model, local), number
    assert len(rows) == held


def test_large_and_tied_weights_are_read_only_after_a_write(monkeypatch):
    from gpud._adapters.torch import views

    def make():
        model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(2)))
        model[1].weight = model[0].weight
        return model

    model, read, checksum = gpud.learner(make), [], views.checksum
    state = model.state_dict()
    monkeypatch.setattr(views, "checksum", lambda each: read.append(1) or checksum(each))
    model.eval()
    assert not read
    state["0.weight"].data[300, 7] = 9
    assert model[0].weight[300, 7].item() == state["1.weight"][300, 7] == 9
    read.clear()
    model.eval()
    assert not read


@pytest.mark.parametrize("calls", [1, 10])
def test_a_very_large_result_is_neither_copied_nor_read_until_it_is_written(monkeypatch, calls):
    from gpud._adapters.torch import views

    learn = gpud.learner(lambda: Box(table=torch.zeros(3, 3 << 20).T))
    read, checksum = [], views.checksum
    monkeypatch.setattr(views, "checksum", lambda each: read.append(1) or checksum(each))
    table, stale = learn.table, learn.table
    assert (table.sum(), table.untyped_storage().resizable()) == (0, False)
    for _ in range(calls):
        learn.echo(0)
    assert not read
    for total, target in enumerate([table.numpy(), table.data, table], 1):
        target[total << 19, 1] = 1
        assert gpud.apply(learn, lambda box: box.table.sum().item()) == total
    stale[0, 0] = 1
    with pytest.raises(gpud.Error, match="changed there since you read it"):
        learn.echo(0)


def test_a_write_that_cannot_arrive_raises():
    model = gpud.learner(network)
    state = model.state_dict()
    gpud.apply(model, lambda net: net[0].bias.data.fill_(2).sum())
    state["0.bias"].add_(1)
    with pytest.raises(gpud.Error, match="changed there since you read it"):
        model.eval()
    state["1.bias"].unsqueeze_(0)
    with pytest.raises(gpud.Error, match="another shape"):
        model.eval()
    mean = model[1].running_mean
    model.purge()
    state["2.bias"].zero_()
    mean += 1
    assert not model[2].bias.any()
    assert model[1].running_mean.tolist() == [1] * 3
    assert model[0].bias.tolist() == [2] * 3


def test_a_copy_keeps_nothing_alive_and_a_log_of_losses_is_not_watched():
    def step(box):
        box.loss = torch.ones(1)
        box.storages.append(weakref.ref(box.loss.untyped_storage()))

    learn, log = gpud.learner(lambda: Box(storages=[])), []
    for _ in range(100):
        gpud.apply(learn, step)
        log.append(learn.loss)
    log[50] += 1
    assert gpud.apply(learn, lambda box: sum(each() is not None for each in box.storages)) == 1
    assert learn.loss.item() == 1
    assert len(learn._gpud_state.peer._context.copies._copies) < 5


def test_changes_to_large_values_tables_and_images_arrive():
    def make():
        tables = {"small": pd.DataFrame({"a": [1]}), "large": pd.DataFrame(np.zeros((600_000, 2)))}
        return Box(rows=[[n] for n in range(3000)], image=Image.new("L", (4, 4)), **tables)

    learn = gpud.learner(make)
    learn.rows[-1].append("last")
    learn.small["b"] = 2
    learn.large.iloc[300_000, 1] = 3
    ImageDraw.Draw(learn.image).point((1, 1), 4)
    found = learn.rows[-1], learn.small.b[0], learn.large[1].sum(), learn.image.getpixel((1, 1))
    assert found == ([2999, "last"], 2, 3, 4)
    image = learn.image
    learn.echo(0)
    image.putpixel((0, 0), 1)
    with pytest.raises(gpud.Error, match=r"you changed a copy of \.image"):
        learn.echo(0)


def test_a_backward_pass_across_a_call_raises_and_no_graph_stays_behind():
    model, frozen = gpud.learner(nn.Linear, 2, 2), gpud.learner(nn.Tanh)
    x, head = torch.ones(2, requires_grad=True), nn.Linear(2, 1)
    passes = [
        lambda: head(model(torch.ones(2))).backward(),
        lambda: (frozen(x * 2).sum() + x.sum()).backward(),
        lambda: torch.autograd.grad(frozen(x * 2).sum() + x.sum(), x),
        lambda: torch.autograd.grad(x.sum(), [x, model.weight], allow_unused=True),
        lambda: (gpud.isolated(torch.tanh)(x * 2).sum() + x.sum()).backward(),
        lambda: (model.weight.square().sum() + x.sum()).backward(),
        lambda: gpud.apply(model, lambda net, hidden: net(hidden).sum().backward(), x * 2),
    ]
    for each in passes:
        with pytest.raises(gpud.Error, match="gradients do not flow"):
            each()
    head(model(x).detach()).backward()
    with torch.no_grad():
        assert not model(x).requires_grad

    def forward(net):
        net.hidden = weakref.ref(hidden := net(torch.ones(2)).exp())
        return hidden * hidden

    output = gpud.apply(model, forward)
    assert output.requires_grad
    assert gpud.apply(model, lambda net: net.hidden() is None)


def test_a_keyword_that_the_model_takes_too_reaches_it_or_is_refused(no_torch):
    class Net:
        def __init__(self, size=1, seed=0, gpus=0, device="cuda"):
            self.given = size, seed, gpus, device

    class Child(Net):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    for factory in (Net, Child, functools.partial(Net)):
        for keyword in ({"seed": 7}, {"gpus": 1}, {"device": "cuda:1"}):
            with pytest.raises(gpud.InvalidRequest, match="ambiguous"):
                gpud.learner(factory, 2, **keyword)
    for keyword in ({"seed": 7}, {"size": 7}):
        with pytest.raises(TypeError) as caught:
            gpud.learner(Net, name="net", **keyword)
        line = caught.value.hint.partition("write ")[2].partition(";")[0]
        assert 7 in eval(line).given
    with pytest.raises(TypeError, match=r"kwargs=dict\(model=\.\.\.\)"):
        gpud.learner(Box, model=Net)
    assert gpud.learner(Child, 2, 3, seed=7, device="cpu").given == (2, 3, 0, "cpu")
    learn = gpud.learner(Box)
    own = {"fn": 1, "proxy": 2, "seed": 3, "self": 4}
    assert gpud.apply(learn, lambda _, **given: given, **own) == own
    assert gpud.isolated(lambda **given: given)(**own) == own


def test_destroy_takes_a_name_or_an_id_and_destroy_all_spares_what_is_not_the_sessions(no_torch):
    named, by_id, first, parked = (gpud.learner(Box, name=name) for name in ("a", None, None, "p"))
    kept = gpud.learner(Box, name="kept", keep=True)
    source = """
        mine = gpud.learner(dict)
        try: gpud.destroy("a")
        except gpud.NoSuchLearner: print(len(gpud.destroy_all()))
    """
    assert script(source) == "1\n"
    assert gpud.destroy("a") == gpud.destroy("a") == named.destroy()
    assert gpud.destroy(gpud.info(by_id).id).verified
    parked.purge()
    assert len(gpud.destroy_all()) == 2
    assert {gpud.info(each).state for each in (named, by_id, first, parked)} == {"ended"}
    assert kept.echo(1) == 1
    assert gpud.destroy("kept").verified
    eventually(lambda: gpud.info(kept).state == "ended")
