"""Values keep their device between a learner and a client that has no CUDA context."""

import copy
import subprocess
import sys

import gpud
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn


@pytest.fixture(autouse=True)
def no_context():
    yield
    assert not torch.cuda.is_initialized()


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)).cuda().eval()


def hidden_of(model):
    return gpud.apply(model, lambda m: m[0](torch.ones(2, 4, device="cuda")).detach())


def where(model, value):
    """The devices at which the tensors in this value arrive."""
    leaves = torch.utils._pytree.tree_leaves
    return gpud.apply(model, lambda _, value: [str(each.device) for each in leaves(value)], value)


def devices(model):
    return gpud.apply(model, lambda m: {each.device.type for each in m.state_dict().values()})


def test_a_result_and_what_is_computed_from_it_go_back_to_the_gpu():
    model = gpud.learner(net)
    h = hidden_of(model)
    whole = gpud.apply(model, lambda m: m(torch.ones(2, 4, device="cuda")))
    assert torch.equal(model[2](model[1](h)), whole)
    on_gpu = {
        "sum": h + 1,
        "reflected": torch.ones(2, 3) * h,
        "list": [torch.cat([h, h]), *h.max(1), *h],
        "views": (h.T, h[:1], h.data, h.detach(), h.half(), h.to(torch.float64)),
        "like": (torch.ones_like(h), h.new_zeros(2), torch.ones(2).to(h), torch.ones(2).type_as(h)),
        "by device": (torch.ones(2, device=h.device), torch.ones(2).to(h.device)),
        "module": list(nn.Linear(2, 2).to(h.device).parameters()),
        "copies": (copy.copy(h), copy.deepcopy(h), nn.Parameter(h), h.to_sparse()),
    }
    assert {name: set(where(model, each)) for name, each in on_gpu.items()} == {
        name: {"cuda:0"} for name in on_gpu
    }
    assert gpud.apply(model, lambda _, device: str(device), h.device) == "cuda:0"


def test_a_tensor_of_the_host_stays_there():
    model = gpud.learner(net)
    h = hidden_of(model)
    on_host = [
        *(torch.ones(2), h.cpu(), h.to("cpu"), h.type(torch.LongTensor), h.to(torch.ones(1))),
        *(torch.zeros(2, 3).copy_(h), torch.zeros(6).view_as(h), torch.from_numpy(h.numpy())),
        *(torch.ones_like(h, device="cpu"), gpud.apply(model, lambda _: torch.ones(2))),
    ]
    assert where(model, on_host) == ["cpu"] * len(on_host)
    assert where(model, h) == ["cuda:0"]


def test_lengths_stay_on_the_host_beside_a_batch_from_the_gpu():
    layer = gpud.learner(lambda: nn.RNN(3, 2).cuda())
    batch, lengths = gpud.apply(layer, lambda _: (torch.ones(4, 2, 3).cuda(), torch.tensor([4, 2])))
    there = gpud.apply(layer, lambda m, *a: m(rnn.pack_padded_sequence(*a))[0], batch, lengths)
    here = layer(rnn.pack_padded_sequence(batch, lengths))[0]
    assert torch.equal(here.data, there.data)
    assert where(layer, rnn.pad_packed_sequence(here)) == ["cuda:0", "cpu"]


def test_each_tensor_returns_to_its_own_gpu_or_to_what_the_learner_has(two_gpus):
    both = gpud.learner(dict, device=["cuda:0", "cuda:1"])
    pair = gpud.apply(both, lambda _: [torch.ones(2, device=f"cuda:{n}") for n in (0, 1)])
    assert where(both, [each * 2 for each in pair]) == ["cuda:0", "cuda:1"]
    assert where(gpud.learner(dict), pair) == ["cuda:0", "cuda:0"]
    on_cpu = gpud.learner(dict, device="cpu")
    assert gpud.apply(on_cpu, lambda _, t: (type(t), t.is_cpu), pair[1]) == (torch.Tensor, True)


def test_a_result_is_an_ordinary_tensor_to_its_user_and_in_files(tmp_path):
    model = gpud.learner(net)
    h, local = hidden_of(model), gpud.fetch(model)
    assert (h.device.type, h.numpy().shape, repr(h)) == ("cpu", (2, 3), repr(h.cpu()))
    assert f"{h[0, 0]:.3f}" == f"{h[0, 0].item():.3f}"
    assert repr(local[0].bias).startswith("Parameter containing:\ntensor([")
    assert local(torch.ones(2, 4)).shape == (2, 2)
    torch.save({"h": h, "weights": model.state_dict(), "bias": local[0].bias}, tmp_path / "data.pt")
    torch.save(local, tmp_path / "model.pt")
    source = """if True:
        import sys, torch
        sys.modules["gpud"] = None
        data, model = torch.load("data.pt"), torch.load("model.pt", weights_only=False)
        print(*(type(each).__name__ for each in (data["h"], data["bias"], model[0].bias)))
        print(vars(model[0].bias), data["h"].tolist())
    """
    out = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, text=True)
    assert out == f"Tensor Parameter Parameter\n{{}} {h.tolist()}\n"


def test_assigning_keeps_the_targets_device():
    def build():
        model = net()
        model[2].more = nn.ParameterList([torch.ones(2)]).cuda()
        model[2].named = nn.ParameterDict({"a": torch.ones(2)}).cuda()
        return model

    model = gpud.learner(build)
    before = model[0].weight.data.clone()
    model[0].weight.data = model[0].weight.data * 2
    model[1].running_var += 1
    model[0].bias.data = torch.zeros(3)
    model[0].bias.grad = torch.ones(3)
    model[1].running_mean = torch.ones(3)
    model[2].bias = nn.Parameter(torch.ones(2))
    model[2].more[0] = model[2].named["a"] = nn.Parameter(torch.zeros(2))
    assert devices(model) == {"cuda"}
    assert gpud.apply(model, lambda m: (m[0].bias.grad.is_cuda, type(m[2].bias))) == (
        True,
        nn.Parameter,
    )
    assert torch.equal(model[0].weight.data, before * 2)
    assert (model[1].running_var.tolist(), model[2].bias.tolist()) == ([2] * 3, [1] * 2)

    on_host = gpud.learner(lambda: nn.Linear(4, 3))
    on_host.weight.data = before
    assert devices(on_host) == {"cpu"}


@pytest.mark.parametrize("keep", [gpud.share, gpud.fetch])
def test_a_model_comes_back_on_a_gpu_and_still_takes_host_tensors(keep):
    def build():
        model = net()
        model[2].tied, model[2].on_host = model[0].weight, torch.ones(2)
        model[2].register_buffer("row", model[0].weight.data[1])
        return model

    def look(m):
        is_view = m[2].row.data_ptr() == m[0].weight[1].data_ptr()
        return m[2].tied is m[0].weight, is_view, m[2].on_host.is_cpu, type(m[0].weight)

    def train(m):
        nn.functional.cross_entropy(m(torch.ones(2, 4)), torch.tensor([0, 1])).backward()
        return m[0].weight.grad.is_cuda, m(torch.ones(2, 4)).detach().numpy().shape

    with gpud.learner(build) as first:
        expected, saved = gpud.apply(first, lambda m: m(torch.ones(2, 4).cuda())), keep(first)
    model = gpud.learner(saved)
    assert (devices(model), gpud.apply(model, look)) == ({"cuda"}, (True, True, True, nn.Parameter))
    assert gpud.apply(model, train) == (True, (2, 2))
    gpud.park(model)
    assert gpud.apply(model, lambda m, x: (x @ m[0].weight.T).is_cuda, torch.ones(2, 4))
    assert torch.equal(model(torch.ones(2, 4)), expected)
    assert torch.allclose(gpud.learner(saved, device="cpu")(torch.ones(2, 4)), expected)


def test_a_shared_model_loses_no_write_to_the_host_and_compiles():
    def compiled(m):
        return torch.compile(m[0], backend="eager", fullgraph=True)(x.cuda()).is_cuda

    x = torch.arange(8.0).view(2, 4)
    with gpud.learner(lambda: nn.Sequential(nn.Linear(4, 2)).cuda()) as first:
        saved, local = gpud.share(first), gpud.fetch(first)
    assert gpud.isolated(lambda m: (x @ m[0].weight.T).is_cuda)(saved)
    model = gpud.learner(saved)
    for each in model, local:
        each.append(nn.BatchNorm1d(2))(x)
    assert local[1].running_mean.any()
    assert torch.allclose(model[1].running_mean, local[1].running_mean)
    with pytest.raises(ValueError, match="read-only"):
        gpud.apply(model, lambda m: m[0].bias.data.numpy().fill(0))
    assert gpud.apply(model, compiled)


def test_what_torch_places_beside_a_result_goes_to_the_gpu_too(client):
    source = """
        import gpud, torch
        from torch.nn.utils import rnn
        layer = gpud.learner(lambda: torch.nn.GRU(3, 2).cuda())
        h = gpud.apply(layer, lambda _: torch.ones(4, 2, 3).cuda())
        packed = rnn.pack_padded_sequence(h, [2, 4], enforce_sorted=False)
        batch = next(iter(torch.utils.data.DataLoader(h, num_workers=1)))
        print(gpud.apply(layer, lambda _, *all: [t.is_cuda for t in all], *packed, batch))
    """
    assert client(source) == "[True, False, True, True, True]"


def test_a_shared_model_is_sized_as_its_factory_is():
    def build():
        return nn.Linear(1024, 1024).cuda()

    with gpud.learner(build) as model:
        saved, sample = gpud.share(model), model.bias.data
    shared, built = gpud.estimate(saved, sample), gpud.estimate(build, sample.cpu())
    assert (shared.method, shared.peak_bytes) == ("traced", built.peak_bytes)
    assert abs(shared.context_bytes - built.context_bytes) < 4 << 20


def test_a_model_that_is_moved_from_the_cpu_still_takes_host_tensors():
    model = gpud.learner(lambda: nn.Linear(4, 2), device="cpu")
    before = model(torch.ones(4))
    gpud.move(model, "cuda")
    assert devices(model) == {"cuda"}
    assert torch.allclose(model(torch.ones(4)), before)


def test_a_model_that_its_code_put_on_the_gpu_refuses_host_tensors_as_it_does_locally():
    with pytest.raises(RuntimeError, match="same device"):
        gpud.learner(net)(torch.ones(2, 4))


def test_a_fastai_model_takes_its_own_batch():
    core = pytest.importorskip("fastai.torch_core")
    from fastai.test_utils import synth_learner

    learn = gpud.learner(lambda: synth_learner(cuda=True))
    learn.model.cuda()
    x, y = learn.dls.one_batch()
    assert learn.model(x).shape == y.shape
    image = gpud.apply(learn, lambda _: core.TensorImage(torch.ones(3, 2, 2).cuda(), note="kept"))
    assert gpud.apply(learn, lambda _, t: (type(t), t.note, t.is_cuda), image * 2) == (
        core.TensorImage,
        "kept",
        True,
    )
    assert where(learn, [core.TensorBase(x), core.to_cpu(image), core.to_cpu(x)]) == [
        "cuda:0",
        "cpu",
        "cpu",
    ]
