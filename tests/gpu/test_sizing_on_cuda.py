"""Estimates and batch sizes, against what the CUDA allocator and the driver report."""

import sys

import cloudpickle
import gpud
import pytest
import torch
from torch import nn

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB, GIB = 1 << 20, 1 << 30


def perceptron(width=32):
    return nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(width, width), nn.ReLU())))


def wide():
    return perceptron(1024)


def convnet():
    layers = [nn.Conv2d(3, 8, 3, padding=1)]
    for _ in range(3):
        layers += [nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1)]
    # As many factories do, it moves the model itself.
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)).cuda()


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    return nn.Sequential(nn.Embedding(256, 32), encoder, nn.Linear(32, 256))


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


IMAGE, ROW, TOKENS = torch.ones(3, 64, 64), torch.ones(32), torch.arange(32)


@pytest.fixture
def scale(is_simulated):
    """A real GPU gets larger batches, beside which its libraries' own memory is small."""
    return 1 if is_simulated else 32


@pytest.fixture
def budget(scale):
    """A context, and a little more."""
    return gpud.estimate(perceptron, ROW, device="cuda").context_bytes + 192 * MIB * scale


def train(factory, sample, size):
    model = factory().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        batch = sample.cuda().expand(size, *sample.shape).contiguous()
        optimizer.zero_grad()
        outputs = model(batch)
        (outputs * outputs).mean().backward()
        optimizer.step()
        del batch, outputs
    torch.cuda.synchronize()


@gpud.isolated(device="cuda")
def tensor_peak(factory, sample, size):
    train(lambda: nn.Linear(8, 8), torch.ones(8), 8)
    workspaces = torch.cuda.memory_allocated()
    train(factory, sample, size)
    return torch.cuda.max_memory_allocated() - workspaces


def trains_within(factory, sample, size, memory):
    try:
        gpud.isolated(train, device="cuda", memory=memory)(factory, sample, size)
    except torch.OutOfMemoryError:
        return False
    return True


@pytest.mark.parametrize(
    ("factory", "sample", "size"),
    [
        # Its peak is in the optimiser, which on CUDA updates all the weights at once.
        (wide, torch.ones(1024), 2),
        (perceptron, ROW, 65536),
        (convnet, IMAGE, 32),
        (transformer, TOKENS, 128),
    ],
)
def test_an_estimate_is_within_5_percent_of_the_allocators_peak(factory, sample, size, scale):
    size *= scale
    found = gpud.estimate(factory, sample, size, device="cuda")
    assert (found.method, found.device) == ("traced", "cuda:0")
    assert found.peak_bytes == pytest.approx(tensor_peak(factory, sample, size), rel=0.05)
    assert 100 * MIB < found.context_bytes < 2 * GIB


def test_a_loss_with_class_weights_goes_to_the_gpu_with_the_model():
    plan = {"target": 3, "loss": nn.CrossEntropyLoss(torch.ones(32)), "device": "cuda"}
    assert gpud.estimate(perceptron, ROW, **plan).method == "traced"
    assert gpud.max_batch_size(perceptron, ROW, at_most=8, **plan) == 8


@pytest.mark.parametrize("withheld", ["hide_pids", "no_memory"])
def test_a_batch_is_sized_where_the_driver_withholds_figures(simulator, withheld):
    simulator.set(withheld)
    assert gpud.estimate(perceptron, ROW, device="cuda").context_bytes == 400 * MIB
    size = gpud.max_batch_size(perceptron, ROW, "740MiB", at_most=1000, device="cuda")
    assert size == 1000
    with pytest.raises(gpud.InvalidRequest, match=r"no batch fits in 200(\.0)? MiB"):
        gpud.max_batch_size(perceptron, ROW, "200MiB", device="cuda")


def test_a_model_larger_than_the_gpu_is_estimated_and_refused():
    def huge():
        return nn.Linear(1 << 20, 1 << 20, bias=False)

    assert gpud.estimate(huge, torch.ones(1 << 20), device="cuda").parameter_bytes == 4 << 40
    with pytest.raises(gpud.InvalidRequest, match="no batch fits"):
        gpud.max_batch_size(huge, torch.ones(1 << 20), device="cuda")


def test_a_model_that_cannot_be_traced_is_measured_on_the_gpu(scale):
    def factory():
        return Branching(*perceptron())

    found = gpud.estimate(factory, ROW, 65536 * scale, device="cuda")
    assert found.method == "measured"
    assert found.peak_bytes == pytest.approx(tensor_peak(factory, ROW, 65536 * scale), rel=0.05)


@pytest.mark.parametrize(("factory", "sample"), [(convnet, IMAGE), (transformer, TOKENS)])
def test_the_batch_size_trains_in_a_worker_with_that_memory(factory, sample, budget):
    size = gpud.max_batch_size(factory, sample, budget, device="cuda")
    assert trains_within(factory, sample, size, budget)
    # After four probes, the search is content with nine tenths.
    assert not trains_within(factory, sample, int(size / 0.9) + 2, budget)


def test_without_a_budget_the_batch_fills_what_is_free_and_leaves_nothing(budget, used_mib):
    def all_but(nbytes):
        size = max(0, torch.cuda.mem_get_info()[0] - nbytes)
        return [torch.empty(size, dtype=torch.uint8, device="cuda")]

    with gpud.learner(all_but, budget):
        before = used_mib()
        size = gpud.max_batch_size(perceptron, ROW, device="cuda")
        assert used_mib() <= before + 32
        assert not torch.cuda.is_initialized()
        assert trains_within(perceptron, ROW, size, None)
        assert not trains_within(perceptron, ROW, int(size * 1.05) + 2, budget)
