"""Memory reports, the warning on growth, out-of-memory errors and gpud.predict, on CUDA."""

import json
import subprocess
import sys
import time

import cloudpickle
import gpud
import pytest
import torch

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB = 1 << 20


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


class Trainer:
    def __init__(self, width=4096):
        layers = torch.nn.Linear(1024, width), torch.nn.ReLU(), torch.nn.Linear(width, 1024)
        self.model = torch.nn.Sequential(*layers).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.history = []

    def loss(self, rows=64):
        return self.model(torch.randn(rows, 1024, device="cuda")).square().mean()

    def step(self, rows=64):
        self.optimizer.zero_grad()
        self.loss(rows).backward()
        self.optimizer.step()

    def keep(self, mib):
        self.history.append(block(mib))

    def replace(self, mib):
        self.a = block(mib)


def test_the_report_agrees_with_the_allocator_and_the_driver(used_mib):
    def prepare(trainer):
        trainer.step()
        trainer.keep(256)
        trainer.view, trainer.on_host = trainer.history[0][:10], torch.ones(MIB)
        trainer.last = trainer.loss(rows=1024)
        block(512)
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    idle = used_mib()
    with gpud.learner(Trainer, name="net") as learn:
        allocated, reserved = gpud.apply(learn, prepare)
        report = gpud.memory(learn)
        largest, weights = report.tensors[0], 4 * (1025 * 4096 + 4097 * 1024)
        assert (largest.nbytes, largest.device) == (256 * MIB, "cuda:0")
        assert sorted(largest.paths) == ["learner.history[0]", "learner.view"]
        assert report.groups["parameters"] == report.groups["gradients"] == weights
        assert report.groups["optimizer state"] == pytest.approx(2 * weights, abs=64)
        assert report.groups["graphs"] == pytest.approx(24 * MIB, abs=MIB)
        assert report.uncharged_bytes >= 4 * MIB
        assert report.tensor_bytes + report.rest_bytes == allocated
        assert 0 <= report.rest_bytes < 256 * MIB
        assert report.cache_bytes == reserved - allocated >= 256 * MIB
        command = [sys.executable, "-m", "gpud", "memory", "net", "--json"]
        assert json.loads(subprocess.check_output(command))["groups"] == report.groups
        assert not torch.cuda.is_initialized()
        if report.used_bytes is None:
            pytest.skip("the driver gives no figure for each process here")
        assert report.context_bytes == report.used_bytes - reserved > 100 * MIB
        assert report.used_bytes / MIB == pytest.approx(used_mib() - idle, abs=64)


def test_the_peak_is_the_last_calls_and_torchs_own_is_undisturbed():
    def highest(_):
        return torch.cuda.max_memory_allocated()

    with gpud.learner(Trainer) as learn:
        gpud.apply(learn, lambda _: len(block(2048)))
        learn.replace(256)
        learn.replace(256)
        last = gpud.memory(learn, libraries=False).last_call
        assert last.peak_bytes - last.before_bytes == pytest.approx(256 * MIB, abs=2 * MIB)
        assert last.after_bytes == pytest.approx(last.before_bytes, abs=2 * MIB)
        assert gpud.apply(learn, highest) >= 2048 * MIB
        assert gpud.apply(learn, lambda _: torch.accelerator.max_memory_allocated()) >= 2048 * MIB
        gpud.apply(learn, lambda _: torch.cuda.reset_peak_memory_stats())
        assert gpud.apply(learn, highest) == last.after_bytes


def test_watching_and_reporting_do_not_initialise_cuda():
    with gpud.learner(lambda: [torch.ones(5)]) as learn:
        assert gpud.memory(learn, libraries=False).tensor_bytes == 0
        assert not gpud.apply(learn, lambda _: torch.cuda.is_initialized())


def test_only_a_leak_is_warned_of(capfd):
    def leak(trainer):
        trainer.keep(8)
        # Shorter calls are measured several at a time.
        time.sleep(0.05)

    with gpud.learner(Trainer, 16) as learn:
        for number in range(40):
            learn.step(rows=64 * (number + 1))
        assert "grows from call to call" not in capfd.readouterr().err
        for _ in range(60):
            gpud.apply(learn, leak)
    err = capfd.readouterr().err
    assert err.count("GPU memory grows from call to call: `learner.history` gains 8.0 MiB") == 1


def test_an_out_of_memory_error_names_holders_and_neighbours():
    def step(trainer):
        trainer.keep(1024)
        activations = block(2048)
        return len(activations) + len(block(1 << 20))

    with gpud.learner(Trainer, name="neighbour"), gpud.learner(Trainer) as learn:
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory") as caught:
            gpud.apply(learn, step)
        assert "2.0 GiB  <step()>.activations" in str(caught.value)
        assert "1.0 GiB  learner.history" in str(caught.value)
        assert "learner neighbour (Trainer)" in str(caught.value)
        assert gpud.memory(learn, libraries=False).tensors[0].nbytes == 1024 * MIB


def test_predict_needs_no_more_device_memory_for_more_batches():
    data = torch.randn(64 * 256, 1024)
    with gpud.learner(Trainer, 16) as learn:
        expected = gpud.apply(learn, lambda it, x: it.model(x.cuda()).detach(), data[:256].clone())
        peaks = []
        for batches in (1, 2, 64):
            outputs = gpud.predict(learn, gpud.share(data[: batches * 256]), batch_size=256)
            peaks.append(gpud.memory(learn, libraries=False).peak_bytes)
            assert (outputs.shape, outputs.device.type) == ((batches * 256, 1024), "cpu")
            torch.testing.assert_close(outputs[:256], expected, atol=1e-3, rtol=1e-3)
        # Keeping the outputs would take 64 MiB.
        assert max(peaks) - min(peaks) <= 2 * MIB
        assert learn.model.training
