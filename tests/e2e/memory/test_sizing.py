"""What a batch needs, and which batch fits. Models are tiny, and their activations are not."""

import functools
import json
import os
import signal
import sys
import textwrap

import cloudpickle
import gpud
import numpy as np
import pytest
import torch
from administration import configure, reload
from gpud._sizing import workers
from support import cli
from torch import nn
from workloads import Box, take_gpu

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB, GIB = 1 << 20, 1 << 30


def convnet():
    first = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)
    return nn.Sequential(*first, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


class Wide(nn.Module):
    """Takes `mib` for each example, with little arithmetic."""

    def __init__(self, mib=1):
        super().__init__()
        self.scale, self.width = nn.Parameter(torch.ones(())), mib * MIB // 4

    def forward(self, x):
        return (x[:, :1].detach().repeat(1, self.width).sum(1) * self.scale).unsqueeze(1)


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def profiled_peak(factory, sample, size, optimizer=torch.optim.Adam):
    """By the allocator's own events."""
    with torch.profiler.profile(profile_memory=True) as profile:
        model = factory()
        optimizer = optimizer(model.parameters())
        for _ in range(2):
            batch = torch.stack([sample] * size)
            optimizer.zero_grad()
            outputs = model(batch)
            (outputs * outputs).mean().backward()
            optimizer.step()
            del batch, outputs
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda e: e.start_ns() if hasattr(e, "start_ns") else e.start_us())
    return np.cumsum([e.nbytes() for e in events]).max()


def heavy():
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))


def foreach_adam(parameters):
    return torch.optim.Adam(parameters, foreach=True)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("factory", "shape", "size", "optimizer"),
    [
        (convnet, (3, 32, 32), 32, torch.optim.Adam),
        # Its peak is in the optimiser, which works as it does by default on CUDA.
        (heavy, (512,), 2, foreach_adam),
    ],
)
def test_an_estimate_is_within_5_percent_of_the_measured_peak(factory, shape, size, optimizer):
    sample = torch.ones(shape)
    found = gpud.estimate(factory, sample, size, optimizer=optimizer)
    peak = gpud.isolated(profiled_peak)(factory, sample, size, optimizer)
    assert found.peak_bytes == pytest.approx(peak, rel=0.05)
    assert found.peak_bytes == found.fixed_bytes + size * found.per_sample_bytes
    # The oldest torch cannot trace a foreach optimiser.
    if optimizer is not foreach_adam or torch.__version__ >= "2.4":
        assert (found.method, found.reason, found.device) == ("traced", None, "cpu")
    assert 0 < found.context_bytes == found.total_bytes - found.peak_bytes


def test_a_model_larger_than_the_machine_is_estimated_and_refused():
    def huge():
        return nn.Linear(1 << 20, 1 << 20, bias=False).to(torch.bfloat16)

    found = gpud.estimate(huge, np.zeros(1 << 20), 8, train=False)
    assert (found.parameter_bytes, found.fixed_bytes) == (2 << 40, 2 << 40)
    assert found.per_sample_bytes == 4 * MIB
    with pytest.raises(gpud.InvalidRequest, match=r"no batch fits .* the weights are 2\.0 TiB"):
        gpud.max_batch_size(huge, np.zeros(1 << 20))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_model_that_cannot_be_traced_is_measured_and_says_so():
    # Small batches peak in the optimiser, and this one in the backward pass.
    def factory():
        return Branching(nn.Linear(8, 1024), nn.ReLU(), nn.Linear(1024, 64))

    found = gpud.estimate(factory, torch.ones(8), 2048)
    assert gpud.max_batch_size(factory, torch.ones(8), at_most=9, train=False) == 9
    peak = gpud.isolated(profiled_peak)(factory, torch.ones(8), 2048)
    assert found.peak_bytes == pytest.approx(peak, rel=0.05)
    assert found.method == "measured"
    assert "depends on a tensor's values" in repr(found)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask):
        return self.head(self.embed(ids) * mask.unsqueeze(-1))


def test_samples_may_be_tuples_dicts_arrays_or_handles_and_the_caller_is_untouched():
    ids, mask = torch.arange(16), torch.ones(16)
    state, before = torch.get_rng_state(), {each.id for each in gpud.status().learners}
    found = [
        gpud.estimate(Tagger, (ids.numpy(), np.ones(16), ids), optimizer="sgd"),
        gpud.estimate(Tagger, {"mask": mask, "ids": ids.tolist()}, target=ids, optimizer="sgd"),
        gpud.estimate(Tagger, gpud.share((ids, mask)), target=ids, optimizer="sgd"),
    ]
    assert torch.equal(state, torch.get_rng_state())
    assert len({each.peak_bytes for each in found}) == 1
    assert {(each.method, each.parameter_bytes) for each in found} == {("traced", 4 * 450)}
    assert {each.id for each in gpud.status().learners} <= before


def test_the_loss_optimiser_step_and_precision_all_count():
    def peak(size, model=heavy, **options):
        options = {"optimizer": "sgd" if options.get("train", True) else None} | options
        return gpud.estimate(model, torch.ones(512), size, **options).peak_bytes

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        for part in batch.chunk(4):
            model(part).sum().backward()
        optimizer.step()

    weights = 4 * 4 * 512 * 512
    assert peak(2) == pytest.approx(2 * weights, rel=0.01)
    assert peak(2, heavy(), train=False) == pytest.approx(weights, rel=0.01)
    plain = peak(1 << 16, loss=nn.CrossEntropyLoss())
    assert peak(1 << 16, step=step) < plain / 2
    assert peak(1 << 16, loss=lambda outputs: outputs.sum(), precision="bf16") < plain * 0.6


def private_peak(size):
    def figure(name):
        with open("/proc/self/status") as file:
            return int(file.read().split(f"{name}:")[1].split()[0]) << 10

    before = figure("RssAnon")
    Wide()(torch.ones(size, 4)).sum().backward()
    return figure("VmHWM") - figure("RssFile") - figure("RssShmem") - before


def test_the_batch_size_has_trained_within_the_budget_after_at_most_4_probes(tmp_path):
    def step(model, batch, optimizer):
        model(batch).sum().backward()
        optimizer.step()
        if type(batch) is torch.Tensor:
            (tmp_path / f"{os.getpid()}-{len(batch)}").touch()

    size = gpud.max_batch_size(Wide, torch.ones(4), "256MiB", step=step)
    probes = dict(each.name.split("-") for each in tmp_path.iterdir())
    assert type(size) is int
    assert str(size) in probes.values()
    assert len(probes) <= 4
    assert str(os.getpid()) not in probes
    # The budget also covers the probe's own process, with this module: up to 40 MiB.
    assert 200 * MIB < gpud.isolated(private_peak)(size) < 256 * MIB


def test_a_probe_that_takes_far_more_than_was_traced_fails_and_the_search_goes_on():
    def step(model, batch, optimizer):
        if type(batch) is torch.Tensor and len(batch) > 20:
            # Untouched, so this is harmless if the bound is missing. Then it succeeds.
            torch.empty(1 << 30, dtype=torch.uint8)
        model(batch).sum().backward()

    assert 18 <= gpud.max_batch_size(Wide, torch.ones(4), 96 * MIB, step=step) <= 20


def test_a_crash_means_too_large_only_if_a_smaller_batch_trains():
    def crashing_from(size):
        def step(model, batch):
            if type(batch) is torch.Tensor and len(batch) >= size:
                os.kill(os.getpid(), signal.SIGSEGV)

        return gpud.max_batch_size(Wide, torch.ones(4), at_most=size + 1, step=step)

    with pytest.warns(gpud.Warning, match="crashed its worker"):
        assert crashing_from(3) == 2
    with pytest.raises(gpud.WorkerDied):
        crashing_from(1)


def test_without_a_budget_a_probe_is_bounded_by_what_is_free():
    def step(model, batch):
        import resource

        with open("/proc/self/status") as file:
            mapped = int(file.read().split("VmData:")[1].split()[0]) << 10
        assert 0 < resource.getrlimit(resource.RLIMIT_DATA)[0] - mapped < total

    total = gpud.status().devices[-1].total_bytes
    assert gpud.max_batch_size(Wide, torch.ones(4), at_most=7, step=step) == 7
    assert gpud.max_batch_size(Wide, torch.ones(4), "100%", False, at_most=1) == 1
    with pytest.raises(gpud.InvalidRequest, match="can be used now"):
        gpud.max_batch_size(Wide, torch.ones(4), "100%")


def test_one_example_is_the_answer_only_if_it_trains():
    def normed():
        return nn.Sequential(Wide(64), nn.BatchNorm1d(1))

    largest = functools.partial(gpud.max_batch_size, sample=torch.ones(4), optimizer="sgd")
    assert largest(lambda: Wide(64), memory="120MiB") == 1
    with pytest.raises(gpud.InvalidRequest, match="batch norm needs 2 examples"):
        largest(normed, memory="120MiB")
    with pytest.raises(gpud.InvalidRequest, match=r"no batch fits in 76.0 MiB .* real steps took"):
        largest(lambda: Wide(64), memory="76MiB")


def test_a_fault_of_the_model_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gpud.max_batch_size(heavy, torch.ones(3), "256MiB")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"factory": "resnet"}, "not a function"),
        ({"factory": dict}, "gave dict, not an nn.Module"),
        ({"sample": (3, 32, 32)}, "looks like a shape"),
        ({"sample": None}, "no tensor"),
        ({"sample": object()}, "cannot be batched"),
        ({"memory": "8"}, "no unit"),
        ({"memory": 0.5}, "memory cannot be 0.5"),
        ({"at_most": 0}, "at_most cannot be 0"),
        ({"optimizer": "lion"}, "sgd, adam, adamw"),
        ({"loss": torch.relu}, "not a tensor with one number"),
        ({"loss": "mse", "step": print}, "takes the place of"),
        ({"device": "cuda"}, "cannot give"),
    ],
)
def test_bad_arguments_are_refused_with_a_hint(wrong, message):
    with pytest.raises(gpud.InvalidRequest, match=message) as caught:
        gpud.max_batch_size(**{"factory": heavy, "sample": torch.ones(512)} | wrong)
    assert caught.value.hint


def test_the_command_sizes_a_model_in_a_file(tmp_path):
    source = """
        import torch
        print("loading")
        def build():
            return torch.nn.Embedding(10, 1 << 12)
        def example():
            return torch.zeros(64, dtype=torch.int64)
        def total(outputs):
            return outputs.sum()
    """
    (tmp_path / "model.py").write_text(textwrap.dedent(source))

    def run(*flags, **options):
        flags = "--model", "model.py:build", "--python", sys.executable, *flags
        return cli("batch-size", *flags, cwd=tmp_path, **options)

    tokens = "--shape", "64", "--dtype", "int64"
    found = json.loads(run(*tokens, "--memory", "128M", "--inference", "--json").stdout)
    assert (
        96 < found["batch_size"] < found["peak_bytes"] / MIB <= found["budget_bytes"] / MIB == 128
    )
    assert run("--sample", "example", "--loss", "total", "--at-most", "3").stdout == "3\n"
    found = json.loads(run(*tokens, "--estimate", "9", "--inference", "--json").stdout)
    assert found["per_sample_bytes"] == MIB + 64 * 8
    for flags, message in [
        (("--shape", "64"), "hint: check the model's code, and that --shape and --dtype suit it"),
        ((*tokens, "--loss", "nope"), 'error: model.py has no function "nope"'),
        ((*tokens, "--memory", "8"), "it has no unit"),
        (("--shape", "3,0"), "give lengths of 1 or more"),
    ]:
        failed = run(*flags, check=False)
        assert (failed.returncode > 0, failed.stdout) == (True, "")
        assert message in failed.stderr
        assert "Traceback" not in failed.stderr


def test_a_budget_leaves_out_reservations_and_stays_within_a_workers_limit(gpus, folder):
    gpus.set("count", 1)
    daemon = gpus.serve("--config", configure(folder, ""))
    neighbour = gpud.learner(Box, memory="6GiB")
    neighbour.run(take_gpu, 2 * GIB)
    assert workers.Workers("cuda").locate() == (16 * GIB, 10 * GIB)
    configure(folder, '[admission]\ndefault_memory = "25%"')
    reload(daemon)
    assert workers.Workers("cuda").locate() == (16 * GIB, 4 * GIB)


def test_a_share_of_a_desktops_gpu_is_what_a_learner_would_get(gpus):
    gpus.set("count", 1)
    gpus.set("display", 2 * GIB)
    gpus.serve()
    assert workers.Workers("cuda").locate() == (14 * GIB, 14 * GIB)
    assert gpud.info(gpud.learner(Box, memory="50%")).limit_bytes == 7 * GIB


def test_a_probe_that_the_daemon_ends_for_its_memory_is_too_large(monkeypatch):
    def step(model, batch):
        if type(batch) is torch.Tensor and len(batch) > 2:
            model.ballast = torch.ones(300 * MIB, dtype=torch.uint8)
            signal.pause()

    # As a quota does, this limit ends a probe that stays within its own bound.
    monkeypatch.setattr(workers, "isolated", functools.partial(gpud.isolated, memory="256MiB"))
    assert gpud.max_batch_size(Wide, torch.ones(4), at_most=3, step=step) == 2


@pytest.mark.parametrize("train", [False, True])
def test_the_callers_inference_mode_changes_no_answer(train):
    outside = gpud.estimate(heavy(), torch.ones(512), train=train)
    with torch.inference_mode():
        inside = gpud.estimate(heavy(), torch.ones(512), train=train)
        assert gpud.max_batch_size(heavy(), torch.ones(512), train=train, at_most=3) == 3
    assert (inside.method, inside.peak_bytes) == ("traced", outside.peak_bytes)
